"""Memory and step time over 20,000 steps, with evaluation, sampling and saving on. For Linux.

Takes a config and overrides, as `gpt-mesh train` does.
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from gpt_mesh import Config, Estimator, Hook
from gpt_mesh.config.reading import parse_overrides
from gpt_mesh.planning.cores import dedicate_process

INTERVALS = {"steps_per_checkpoint": 500, "steps_per_eval": 500, "steps_per_sample": 500}


class Watch(Hook):
    def __init__(self, every: int) -> None:
        self._every, self._last = every, _clocks()
        self._seconds: list[np.ndarray] = []
        print(f"{'step':>8}{'median ms':>11}{'CPU ms':>9}{'memory MB':>11}{'threads':>9}{'files':>7}")

    def after_step(self, metrics: dict[str, Any]) -> None:
        self._seconds.append(_clocks() - self._last)
        if metrics["step"] % self._every == 0:
            memory = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            threads, files = (len(os.listdir(f"/proc/self/{name}")) for name in ("task", "fd"))
            times = "{:11.1f}{:9.1f}".format(*1e3 * np.median(self._seconds, 0))
            print(f"{metrics['step']:8}{times}{memory / 1e6:11.0f}{threads:9}{files:7}", flush=True)
            self._seconds.clear()
        self._last = _clocks()


def _clocks() -> np.ndarray:
    """Processor time too, which other work on the machine disturbs less."""
    return np.array([time.perf_counter(), time.process_time()])


def main(name: str = "tiny", *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = Config.load(name, train_steps=20_000, model_path=folder, **INTERVALS)
        config = config.replace(**parse_overrides(overrides))
        dedicate_process(config)
        Estimator(config).train(hooks=[Watch(max(1, config.train_steps // 10))])


if __name__ == "__main__":
    main(*sys.argv[1:])
