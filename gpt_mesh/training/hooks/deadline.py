"""`max_hours`: asking to stop while there is still time for the steps under way and for a save."""

import time
from typing import Any

from gpt_mesh.hook import Observer
from gpt_mesh.session import Session

_SLOW_BYTES_PER_SECOND = 50e6  # Of a disk or a bucket. A save in the background shows no time to go by.
_EXIT_SECONDS = 3.0
_SPARE_FRACTION, _MOST_SPARE_SECONDS = 0.02, 300.0  # For what has not been timed, such as compiling.


class Deadline(Observer):
    def __init__(self, session: Session, started: float, steps_per_call: int) -> None:
        self.is_near = False
        config, mesh = session.config, session.model.mesh
        seconds = 3600 * (config.run.max_hours or float("inf"))
        stored = sum(
            v.sharding.slice_bytes * len(v.slices) // v.sharding.copies for v in session.state.values()
        )
        spare = _EXIT_SECONDS + min(_SPARE_FRACTION * seconds, _MOST_SPARE_SECONDS)
        self._latest = started + seconds - spare - stored / _SLOW_BYTES_PER_SECOND
        # After a request to stop, a queued call still runs, and other processes hear of it through one more.
        calls = mesh.has_queue + (mesh.devices.processes > 1)
        self._late_tokens = calls * steps_per_call * config.batch_size * config.model.n_ctx
        self._ahead, self._eval_interval = (calls + 1) * steps_per_call, config.run.eval_interval
        # Until an evaluation has been timed, each of its tokens counts as half of one in training.
        rows = config.run.eval_steps * config.run.eval_batch_size
        self._eval_tokens = rows * config.model.n_ctx // 2 if self._eval_interval else 0
        self._untimed_steps = steps_per_call  # Those of the first call include compiling.
        self._last_at = self._longest = 0.0

    def after_step(self, metrics: dict[str, Any]) -> None:
        now, needed = time.monotonic(), 0.0
        if self._untimed_steps:
            self._untimed_steps -= 1
        else:
            # The next step may be as slow as the slowest so far, with its evaluation, save and sample.
            self._longest = max(self._longest, now - self._last_at)
            if "eval_loss" in metrics:
                self._eval_tokens = 0
            evaluates = self._eval_tokens and 0 < -metrics["step"] % self._eval_interval <= self._ahead
            tokens = self._late_tokens + (self._eval_tokens if evaluates else 0)
            needed = self._longest + tokens / metrics["tokens_per_second"]
        self._last_at = now
        self.is_near |= now + needed >= self._latest
