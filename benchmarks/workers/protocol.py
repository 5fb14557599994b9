"""How a contender talks to compare.py: it warms up, then runs one timed round each time that it is told to."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

CASE = SimpleNamespace(**json.loads(sys.argv[1]))


_device_peaks: list[Callable[[], int]] = []


def training_settings() -> dict[str, Any]:
    """The overrides that make gpt-mesh train the case without end, and do nothing else."""
    shape = {"train_batch_size": CASE.batch, "n_ctx": CASE.n_ctx, "precision": CASE.precision}
    endless = {"train_steps": 10**6, "steps_per_checkpoint": 0, "steps_per_sample": 0, "eval_steps": 0}
    return endless | shape | CASE.overrides


def watch_device(peak: Callable[[], int]) -> None:
    """`peak` gives the most bytes that the worker's allocator has had in use on its GPU."""
    _device_peaks.append(peak)


def jax_peak() -> int:
    import jax

    return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]


def report(**values: float) -> None:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    memory = {"peak_bytes": host, "device_bytes": sum(peak() for peak in _device_peaks)}
    print(json.dumps(memory | values), flush=True)


def wait_for_round() -> None:
    if not sys.stdin.readline():
        os._exit(0)  # Without saving anything.


def serve(work: Callable[[], object], amount: float, warm_up: Callable[[], object] | None = None) -> None:
    """`work` must finish what it starts. Reports `amount` per second."""
    (warm_up or work)()
    report()
    while True:
        wait_for_round()
        started = time.perf_counter()
        work()
        report(rate=amount / (time.perf_counter() - started))
