"""What a save and a resume cost after a long history, against one a hundredth as long."""

import argparse
import contextlib
import io
import json
import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from gpt_mesh import Config, Estimator, Hook
from gpt_mesh.checkpoint import native

SAVES = 40


class Times(Hook):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_step(self, metrics: dict[str, Any]) -> None:
        self.ends.append(time.perf_counter())


def with_history(original: Path, folder: Path, checkpoints: int, steps: int) -> None:
    """Makes a run of one step look as if it had taken `steps`, and kept a checkpoint of each of the last ones."""
    manifest = json.loads(Path(native.folder_of(str(original), 1), native.MARKER).read_text())
    for step in range(steps - checkpoints + 1, steps + 1):
        copy = native.folder_of(str(folder), step)
        without_marker = shutil.ignore_patterns(native.MARKER)
        shutil.copytree(
            native.folder_of(str(original), 1), copy, ignore=without_marker, copy_function=os.link
        )
        manifest["progress"]["step"] = step
        Path(copy, native.MARKER).write_text(json.dumps(manifest | {"checksum": native.checksum(manifest)}))
    rest = (original / "metrics.jsonl").read_text().partition(",")[2]
    with (folder / "metrics.jsonl").open("w") as log:
        log.writelines(
            f'{{"step": {step},{rest}' for step in range(1, steps + 2)
        )  # The last was never saved.
    os.sync()


def measure(config: Config, checkpoints: int, steps: int) -> tuple[float, float]:
    """The seconds of a step with its save, and those of a call that resumes for one step."""
    with tempfile.TemporaryDirectory() as folder:
        with_history(Path(config.model_path), Path(folder), checkpoints, steps)
        config = config.replace(model_path=folder, keep_checkpoints=checkpoints)
        started, times = time.perf_counter(), Times()
        estimator = Estimator(config).train(max_steps=steps + 1)
        resume = time.perf_counter() - started
        estimator.train(max_steps=steps + 1 + SAVES, hooks=[times])
    return (times.ends[-1] - times.ends[0]) / (SAVES - 1), resume


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    histories: dict[tuple[int, int], list] = {(20, 10**4): [], (2000, 10**6): []}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        small = {"n_layer": 1, "n_embd": 32, "n_ctx": 16, "eval_steps": 0, "steps_per_sample": 0}
        config = Config.load("tiny", **small, steps_per_checkpoint=1, model_path=folder)
        Estimator(config).train(max_steps=1)
        for _ in range(rounds):
            for history, results in histories.items():
                results.append(measure(config, *history))
    print(f"{'checkpoints':>12}{'lines':>12}{'step and save':>16}{'resume':>10}")
    for (checkpoints, steps), results in histories.items():
        save, resume = map(statistics.median, zip(*results, strict=True))
        print(f"{checkpoints:12,}{steps:12,}{save:14.3f} s{resume:8.2f} s")


if __name__ == "__main__":
    main()
