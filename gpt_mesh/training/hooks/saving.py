"""The hook that saves, and that removes the checkpoints which are no longer wanted."""

from typing import Any

from gpt_mesh.checkpoint.native.retention import Retention
from gpt_mesh.checkpoint.native.writing import Saver
from gpt_mesh.hook import Observer
from gpt_mesh.session import Session
from gpt_mesh.training.hooks.health import Health
from gpt_mesh.training.hooks.metrics_log import MetricsLog


class Save(Observer):
    """Saves at its interval, at each new best evaluation and at the end."""

    def __init__(
        self, session: Session, saver: Saver, last_step: int, health: Health, log: MetricsLog | None
    ) -> None:
        config = session.config
        self._mesh, self._progress, self._saved = session.model.mesh, session.progress, session.step
        self._saver, self._health, self._log = saver, health, log
        self._every, self._last_step = config.run.steps_per_checkpoint, last_step
        self._retention, self._has_new = None, False
        if self._mesh.devices.is_chief:
            self._retention = Retention(
                config.model_path, config.run.keep_checkpoints, self._progress.best_step
            )
        self._saved_best = self._progress.best_step

    def after_step(self, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        self._saver.wait(only_if_done=True)
        self._prune()  # Only the next step's loss shows whether a checkpoint can replace older ones.
        is_due = bool(self._every) and step % self._every == 0
        if is_due or self._progress.best_step == step:
            self._save(only_best=not is_due and step != self._last_step)

    def end(self) -> None:
        if self._saved != self._progress.step:
            self._save(only_best=False)
        self._prune()
        self._saver.wait()
        self._mesh.sum_over_processes(0)  # No process goes on before the marker is written.

    def _save(self, only_best: bool) -> None:
        self._saver.save(self._progress, self._log.flush(sync=True) if self._log else None, only_best)
        self._saved, self._saved_best, self._has_new = self._progress.step, self._progress.best_step, True
        if self._retention:
            self._retention.add(self._saved, only_best)

    def _prune(self) -> None:
        retention, best = self._retention, self._saved_best
        if retention and self._has_new and self._health.is_sound:
            self._saver.then(lambda: retention.prune(best))
            self._has_new = False
