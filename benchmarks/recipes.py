"""The held-out loss of a short run after each change to its recipe, over several seeds."""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

import gpt_mesh
from gpt_mesh import Config, Hook
from gpt_mesh.config.reading import parse_overrides
from gpt_mesh.host import runtime
from gpt_mesh.planning.cores import dedicate_process
from gpt_mesh.tokenizer import load_tokenizer


class Clock(Hook):
    """Notes when each step ends."""

    needs_weights = False

    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_step(self, metrics: dict[str, Any]) -> None:
        self.ends.append(time.perf_counter())


def write_tokens(text: str, tokenizer: str, folder: Path) -> dict[str, Any]:
    """Holds out the last tenth. Ids that the text lacks are left out of the vocabulary, which makes the head cheap."""
    used, ids = np.unique(load_tokenizer(tokenizer).encode(text), return_inverse=True)
    for name, part in zip(("train", "val"), np.split(ids, [len(ids) * 9 // 10]), strict=True):
        part.astype(np.uint16).tofile(folder / f"{name}.bin")
    paths = {"datasets": folder / "train.bin", "eval_datasets": folder / "val.bin"}
    return paths | {"n_vocab": len(used), "tokenizer": None}


def trial(config: Config) -> tuple[float, float]:
    """The loss on all held-out text, and the seconds from the end of the first step to the end of the last."""
    dedicate_process(config)
    clock = Clock()
    with contextlib.redirect_stderr(io.StringIO()):
        loss = gpt_mesh.Estimator(config).train(hooks=[clock]).evaluate()["loss"]
    return loss, clock.ends[-1] - clock.ends[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="such as Tiny Shakespeare")
    parser.add_argument("changes", nargs="+", help='each one "key=value ...", or "" for none')
    parser.add_argument("--config", default="tiny_modern")
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="for all rows")
    parser.add_argument("--tokenizer", help="when absent, the text is read as `gpt-mesh train` would")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    args = parser.parse_args()
    runtime.own_process()
    with tempfile.TemporaryDirectory() as folder:
        common = {"datasets": args.text, "eval_steps": 0, "steps_per_sample": 0, **parse_overrides(args.set)}
        if args.tokenizer:
            common |= write_tokens(args.text.read_text(), args.tokenizer, Path(folder))
        for row, change in enumerate(args.changes):
            settings = common | parse_overrides(change.split())
            runs = (
                Config.load(args.config, **settings, seed=seed, model_path=f"{folder}/{row}-{seed}")
                for seed in args.seeds
            )
            losses, seconds = zip(*map(trial, runs), strict=True)
            each = " ".join(f"{loss:.3f}" for loss in losses)
            print(
                f"{statistics.mean(losses):.3f} ({each}) {statistics.median(seconds):6.1f} s  {change}",
                flush=True,
            )


if __name__ == "__main__":
    main()
