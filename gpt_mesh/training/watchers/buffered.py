"""Writing a file every few seconds, since a step may take less time than a write."""

import time
from typing import Any

from gpt_mesh import files
from gpt_mesh.hook import Hook
from gpt_mesh.text.progress import note

_SECONDS, _SECONDS_IN_A_BUCKET = 3, 60


class Buffered(Hook):
    """Also writes at each checkpoint, since a resumed run would not take the earlier steps again."""

    def __init__(self, path: str, steps_per_checkpoint: int) -> None:
        self.path, self._every = path, steps_per_checkpoint
        self._seconds = _SECONDS_IN_A_BUCKET if files.is_url(path) else _SECONDS
        self._waiting: list[tuple[float, dict[str, Any]]] = []
        self._due, self._has_failed = time.monotonic() + self._seconds, False

    def write(self, steps: list[tuple[float, dict[str, Any]]]) -> None:
        """Takes the time and the metrics of each step since the last call."""
        raise NotImplementedError

    def after_step(self, metrics: dict[str, Any]) -> None:
        self._waiting.append((time.time(), metrics))
        if time.monotonic() > self._due or (self._every and metrics["step"] % self._every == 0):
            self.end()

    def end(self) -> None:
        steps, self._waiting = self._waiting, []
        try:
            if steps:
                self.write(steps)
        except OSError as error:
            if not self._has_failed:
                note(f"{self.path}: could not be written ({error.strerror or error}). The run goes on.")
            self._has_failed = True
        self._due = time.monotonic() + self._seconds
