"""Keeping track of the lowest held-out loss, and stopping once it no longer falls."""

import math
from typing import Any

from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.config import Config
from gpt_mesh.hook import Observer
from gpt_mesh.session import Session

_MOST_EVALUATIONS = 200


class Best(Observer):
    def __init__(self, session: Session) -> None:
        self._mesh, self._progress = session.model.mesh, session.progress

    def after_step(self, metrics: dict[str, Any]) -> None:
        progress, loss = self._progress, self._progress.eval_loss
        if loss is None:
            return
        is_best = loss < (math.inf if progress.best_loss is None else progress.best_loss)
        # All processes must save and stop together, so the first one decides.
        if self._mesh.sum_over_processes(is_best and self._mesh.devices.is_chief)[0]:
            progress.best_step, progress.best_loss, progress.evals_since_best = progress.step, loss, 0
        else:
            progress.evals_since_best += 1
        if math.isfinite(loss):
            progress.evaluations = _thinned((*progress.evaluations, (progress.step, loss)))


def stops_early(config: Config, progress: Progress) -> bool:
    return progress.evals_since_best >= (config.run.early_stopping or math.inf)


def _thinned(points: tuple[tuple[int, float], ...]) -> tuple[tuple[int, float], ...]:
    """If there are too many, leaves out the one whose neighbours are closest."""
    if len(points) <= _MOST_EVALUATIONS:
        return points
    index = min(range(1, len(points) - 1), key=lambda i: points[i + 1][0] - points[i - 1][0])
    return points[:index] + points[index + 1 :]
