"""Whether preferences, rewards and a teacher teach a small model, judged on held-out data."""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

from gpt_mesh import Config, Estimator

_REWARDS = {"reward": "exact", "train_batch_size": 32, "train_epochs": 4, "lr": 2e-4}
_STUDENT = {"n_embd": 64, "n_inner": 128, "train_steps": 600, "steps_per_eval": 120}


def write_sums(folder: Path) -> None:
    """All sums of two numbers below 100. A pair's rejected answer is another sum's."""
    rng = random.Random(0)
    sums = [(f"{a}+{b}=", str(a + b)) for a in range(100) for b in range(100)]
    rng.shuffle(sums)
    for name, some in {"test": sums[:500], "sums": sums[500:]}.items():
        answers = [{"prompt": prompt, "completion": total} for prompt, total in some]
        pairs = [
            {"prompt": prompt, "chosen": total, "rejected": other}
            for prompt, total in some
            if (other := rng.choice(sums)[1]) != total
        ]
        for file, records in {f"{name}.jsonl": answers, f"{name}-pairs.jsonl": pairs}.items():
            (folder / file).write_text("".join(json.dumps(record) + "\n" for record in records))


def run(path: Path, config: str, metric: str, **keys: Any) -> Estimator:
    """Trains, and prints the curve of `metric`."""
    started = time.perf_counter()
    estimator = Estimator(Config.load(config, model_path=path, steps_per_sample=0, **keys)).train()
    lines = map(json.loads, (path / "metrics.jsonl").read_text().splitlines())
    curve = "  ".join(f"{line['step']}: {line[metric]:.3f}" for line in lines if metric in line)
    print(f"{path.name}, {time.perf_counter() - started:.0f} s, {metric}  {curve}", flush=True)
    return estimator


def print_exact(estimator: Estimator) -> None:
    print(
        f"  exact answers to all held-out sums: {estimator.evaluate(task='reward')['reward']:.3f}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data and the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    write_sums(folder := args.folder)
    sums, pairs = (
        {"datasets": folder / f"sums{end}", "eval_datasets": folder / f"test{end}"}
        for end in (".jsonl", "-pairs.jsonl")
    )
    print_exact(run(folder / "base", "tiny_modern", "eval_loss", **sums, train_steps=100))
    run(folder / "teacher", "tiny_modern", "eval_loss", train_steps=1500)
    for seed in args.seeds:
        start = {"init_from": folder / "base", "seed": seed}
        run(folder / f"preference-{seed}", "finetune", "eval_reward_accuracy", **start, **pairs)
        student = _STUDENT | {"seed": seed}
        run(folder / f"text-{seed}", "tiny_modern", "eval_loss", **student)
        run(
            folder / f"distill-{seed}",
            "tiny_modern",
            "eval_cross_entropy",
            **student,
            teacher=folder / "teacher",
        )
        print_exact(run(folder / f"reward-{seed}", "finetune", "eval_reward", **start, **sums, **_REWARDS))


if __name__ == "__main__":
    main()
