"""Whether preferences, rewards and a teacher teach a small model sums, with the defaults of `finetune`."""

import argparse
import json
import random
import time
from pathlib import Path
from typing import Any

from gpt_mesh import Config, Estimator

_STUDENT = {"n_layer": 2, "n_embd": 64, "n_inner": 192}


def write_sums(folder: Path) -> None:
    """All sums of two numbers below 100: some for each stage, and others held out from all."""
    rng = random.Random(0)
    sums = [(f"{a}+{b}=", a + b) for a in range(100) for b in range(100)]
    rng.shuffle(sums)
    parts = {"test": sums[:500], "sums": sums[500:], "few": sums[500:800]}
    for name, some in parts.items():
        near = ((prompt, total, total + rng.choice([-10, -2, -1, 1, 2, 10])) for prompt, total in some)
        pairs = [
            {"prompt": prompt, "chosen": str(total), "rejected": str(wrong)} for prompt, total, wrong in near
        ]
        answers = [{"prompt": one["prompt"], "completion": one["chosen"]} for one in pairs]
        for file, records in {f"{name}.jsonl": answers, f"{name}-pairs.jsonl": pairs}.items():
            (folder / file).write_text("".join(json.dumps(record) + "\n" for record in records))


def run(folder: Path, name: str, config: str, data: str, **keys: Any) -> Estimator:
    test = "test-pairs.jsonl" if "pairs" in data else "test.jsonl"
    paths = {"datasets": folder / data, "eval_datasets": folder / test, "model_path": folder / name}
    started = time.perf_counter()
    estimator = Estimator(Config.load(config, **paths, steps_per_sample=0, **keys)).train()
    print(f"{name}: {time.perf_counter() - started:.0f} s", flush=True)
    return estimator


def curve(estimator: Estimator, key: str) -> str:
    lines = map(json.loads, Path(estimator.config.model_path, "metrics.jsonl").read_text().splitlines())
    return "  ".join(f"{line['step']}: {line[key]:.3f}" for line in lines if key in line)


def exact(estimator: Estimator) -> float:
    return estimator.evaluate(task="reward")["reward"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the data and the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--base-steps", type=int, default=300)
    args = parser.parse_args()
    args.folder.mkdir(exist_ok=True)
    write_sums(folder := args.folder)
    base = run(folder, "base", "tiny_modern", "sums.jsonl", train_steps=args.base_steps)
    print(f"base: exact {exact(base):.3f}", flush=True)
    for seed in args.seeds:
        start = {"init_from": folder / "base", "seed": seed}
        preferred = run(folder, f"preference-{seed}", "finetune", "sums-pairs.jsonl", **start)
        print(curve(preferred, "eval_reward_accuracy"), flush=True)
        rewarded = run(folder, f"reward-{seed}", "finetune", "sums.jsonl", **start, reward="exact")
        print(curve(rewarded, "eval_reward"), f"\nall held-out prompts: {exact(rewarded):.3f}", flush=True)


if __name__ == "__main__":
    main()
