"""The hook that logs and saves, and that removes the checkpoints which are no longer wanted."""

from typing import Any

from gpt_mesh.checkpoint.native.retention import Retention
from gpt_mesh.checkpoint.native.writing import Saver
from gpt_mesh.training.hooks.metrics_log import MetricsLog
from gpt_mesh.training.hooks.observer import Observer
from gpt_mesh.training.state import TrainState


class Save(Observer):
    """Saves at its interval, at each new best evaluation and at the end. No checkpoint gets ahead of the log."""

    def __init__(self, state: TrainState, saver: Saver, last_step: int) -> None:
        self._state, self._saver, self._last_step = state, saver, last_step
        self._saved, self._log, self._retention, self._has_new = state.progress, None, None, False
        if state.mesh.devices.is_chief:
            folder = state.config.model_path
            self._log = MetricsLog(folder, self._saved.step)
            self._retention = Retention(folder, state.config.run.keep_checkpoints, self._saved.best_step)

    def after_step(self, metrics: dict[str, Any]) -> None:
        step, every = metrics["step"], self._state.config.run.steps_per_checkpoint
        if self._log:
            self._log.after_step(metrics)
        self._saver.wait(only_if_done=True)
        self._prune()  # Only the next step's loss shows whether a checkpoint can replace older ones.
        is_due = bool(every) and step % every == 0
        if is_due or self._state.progress.best_step == step:
            self._save(only_best=not is_due and step != self._last_step)

    def end(self) -> None:
        if self._saved.step != self._state.progress.step:
            self._save(only_best=False)
        self._prune()
        self._saver.wait()
        self._state.mesh.sum_over_processes(0)  # No process goes on before the marker is written.

    def _save(self, only_best: bool) -> None:
        self._saved, self._has_new = self._state.progress, True
        self._saver.save(self._saved, self._log.flush(sync=True) if self._log else None, only_best)
        if self._retention:
            self._retention.add(self._saved.step, only_best)

    def _prune(self) -> None:
        retention, best = self._retention, self._saved.best_step
        if retention and self._has_new and not self._state.health.symptom:
            self._saver.then(lambda: retention.prune(best))
            self._has_new = False
