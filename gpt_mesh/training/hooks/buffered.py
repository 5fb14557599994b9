"""Writing a file every few seconds, since a step may take less time than a write."""

import time
from typing import Any

from gpt_mesh.console import note
from gpt_mesh.training.hooks.observer import Observer
from gpt_mesh.training.hooks.writer import Writer

_SECONDS = 3


class Buffered(Observer):
    """Writes every few seconds, and at each checkpoint, since a resumed run would not take the earlier steps again."""

    def __init__(self, path: str, steps_per_checkpoint: int) -> None:
        self.path, self._every = path, steps_per_checkpoint
        self._waiting: list[tuple[float, dict[str, Any]]] = []
        self._writer, self._has_failed = Writer(path, _SECONDS), False

    def write(self, steps: list[tuple[float, dict[str, Any]]]) -> None:
        """Takes the time and the metrics of each step since the last call."""
        raise NotImplementedError

    def after_step(self, metrics: dict[str, Any]) -> None:
        self._waiting.append((time.time(), metrics))
        may_save = "eval_loss" in metrics or (self._every and metrics["step"] % self._every == 0)
        if self._writer.is_due or may_save:
            self._flush()

    def recall(self, steps: list[dict[str, Any]]) -> None:
        """Adds the metrics of steps from before this run resumed to the next write."""
        self._waiting += [(time.time(), metrics) for metrics in steps]

    def end(self) -> None:
        self._flush()
        self._writer.wait()

    def _flush(self) -> None:
        steps, self._waiting = self._waiting, []
        if steps:
            self._writer.submit(lambda: self._try(steps))

    def _try(self, steps: list[tuple[float, dict[str, Any]]]) -> None:
        try:
            self.write(steps)
        except OSError as error:
            if not self._has_failed:
                note(f"{self.path}: could not be written ({error.strerror or error}). The run goes on.")
            self._has_failed = True
