"""A trace of chosen steps, for TensorBoard's profile tab."""

import contextlib
from collections.abc import Callable
from typing import Any

from gpt_mesh import files
from gpt_mesh.console import note
from gpt_mesh.host import runtime
from gpt_mesh.mesh.shim import tf
from gpt_mesh.training.hooks.observer import Observer


class Profile(Observer):
    def __init__(self, folder: str, step: int, first: int, last: int, uses_pjrt: bool) -> None:
        self._start = _start_in_pjrt if uses_pjrt else _start_in_tensorflow
        self._folder, self._step, self._first, self._last = folder, step, first, last
        self._since: int | None = None
        if self._step >= self._last:
            note(f"profile_steps: step {self._last} is past, so nothing is recorded. Choose a later one.")
        self.after_step({"step": self._step})

    def after_step(self, metrics: dict[str, Any]) -> None:
        self._step = metrics["step"]
        if self._since is None and self._first <= self._step + 1 <= self._last:
            with runtime.muted_stderr():
                self._finish = self._start(self._folder)
            self._since = self._step + 1
        elif self._step >= self._last:
            self._stop()

    def end(self) -> None:
        if self._step < self._first:
            note(f"profile_steps: the run ended before step {self._first}, so nothing was recorded.")
        self._stop()

    def _stop(self) -> None:
        if self._since is None:
            return
        has_steps = self._step >= self._since
        with runtime.muted_stderr():
            self._finish(has_steps)
        if has_steps:
            where = files.join(self._folder, "plugins", "profile")
            note(f"The profile of steps {self._since} to {self._step} is in {where}.")
        self._since = None


def _start_in_tensorflow(folder: str) -> Callable[[bool], object]:
    """Returns what stops the trace, and saves it if told to."""
    with contextlib.suppress(tf.errors.UnavailableError):
        tf.profiler.experimental.stop(save=False)  # That of a run which failed in this process.
    tf.profiler.experimental.start(folder)
    return tf.profiler.experimental.stop


def _start_in_pjrt(folder: str) -> Callable[[bool], object]:
    from gpt_mesh.mesh import pjrt

    session = pjrt.profiler()
    return lambda saves: session.stop_and_export(folder) if saves else session.stop()
