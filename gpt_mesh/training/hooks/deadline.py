"""`max_hours`: asking to stop while there is still time for the steps under way and for a save."""

import math
import time
from typing import Any

from gpt_mesh.training.hooks.observer import Observer
from gpt_mesh.training.state import TrainState

_SLOW_BYTES_PER_SECOND = 50e6  # Of a disk or a bucket. A save in the background shows no time to go by.
_EXIT_SECONDS = 3.0
_SPARE_FRACTION, _MOST_SPARE_SECONDS = 0.02, 300.0  # For what has not been timed, such as compiling.


class Deadline(Observer):
    def __init__(self, state: TrainState, started: float) -> None:
        config, mesh = state.config, state.mesh
        seconds = 3600 * (config.run.max_hours or math.inf)
        stored = sum(
            v.sharding.slice_bytes * len(v.slices) // v.sharding.copies for v in state.variables.values()
        )
        spare = _EXIT_SECONDS + min(_SPARE_FRACTION * seconds, _MOST_SPARE_SECONDS)
        self._latest = started + seconds - spare - stored / _SLOW_BYTES_PER_SECOND
        # After a request to stop, a queued call still runs, and other processes hear of it through one more.
        calls = mesh.has_queue + (mesh.devices.processes > 1)
        self._late_tokens = calls * config.batch_size * config.model.n_ctx
        self._ahead, self._eval_interval = calls + 1, config.run.eval_interval
        # Until an evaluation has been timed, each of its tokens counts as half of one in training.
        rows = config.run.eval_steps * config.run.eval_batch_size
        self._eval_tokens = rows * config.model.n_ctx // 2 if self._eval_interval else 0
        self._last_at = self._longest = 0.0
        self._needed = -math.inf  # Seconds for one more step. A run always takes its first.

    def after_step(self, metrics: dict[str, Any]) -> None:
        now, needed = time.monotonic(), 0.0
        if self._last_at:  # The first step's time includes compiling.
            # The next step may be as slow as the slowest so far, with its evaluation, save and sample.
            self._longest = max(self._longest, now - self._last_at)
            if "eval_loss" in metrics:
                self._eval_tokens = 0
            evaluates = self._eval_tokens and 0 < -metrics["step"] % self._eval_interval <= self._ahead
            tokens = self._late_tokens + (self._eval_tokens if evaluates else 0)
            needed = self._longest + tokens / metrics["tokens_per_second"]
        self._last_at, self._needed = now, needed

    def asks_to_stop(self) -> bool:
        return time.monotonic() + self._needed >= self._latest
