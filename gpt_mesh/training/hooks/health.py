"""Telling a run that has diverged from one that had a bad step."""

import math
from typing import Any

from gpt_mesh.hook import Observer
from gpt_mesh.session import Session

MOST_BAD_STEPS = 10
_HIGHEST_LOSS = 1000.0  # Even for a run that began above it.
_HELD_OUT_FACTOR = 5  # Overfitting raises the held-out loss too, though never this far.


class Health(Observer):
    """A step is bad if it is not finite, or if its loss is far above that of guessing and that of the first step."""

    def __init__(self, session: Session) -> None:
        self._session, self._progress = session, session.progress
        self._was_skipped = False
        self.symptom = ""
        self.bad_since: int | None = (
            None  # Once it has diverged, the first step whose weights gave a bad loss.
        )
        self.lr = 0.0

    @property
    def has_diverged(self) -> bool:
        return self.bad_since is not None

    @property
    def is_sound(self) -> bool:
        """Whether the latest step, and its evaluation if it had one, looked well."""
        return not self.symptom and not self.has_diverged

    def after_step(self, metrics: dict[str, Any]) -> None:
        if self.has_diverged:  # This step was queued already.
            return
        progress, loss, norm = self._progress, metrics["loss"], metrics["grad_norm"]
        self._was_skipped, self.lr, self.symptom = not math.isfinite(loss + norm), metrics["lr"], ""
        if progress.first_loss is None and not self._was_skipped:
            progress.first_loss = loss
        guessing = math.log(self._session.config.model.vocab_size)
        limit = min(2 * max(guessing, progress.first_loss or 0) + 10, _HIGHEST_LOSS)
        progress.bad_steps = progress.bad_steps + 1 if self._was_skipped or loss > limit else 0
        if progress.eval_loss is not None and not progress.eval_loss <= _HELD_OUT_FACTOR * limit:
            self._was_skipped, self.symptom = False, f"the held-out loss is {progress.eval_loss:.4g}"
        if progress.bad_steps:
            self.symptom = f"the loss is {loss:.4g} and the gradient norm {norm:.4g}"
        if progress.bad_steps >= MOST_BAD_STEPS:
            self._give_up()
        elif not math.isfinite(loss + norm):
            self._session.say(f"Step {progress.step} changed nothing: {self.symptom}.")

    def judge_last_step(self) -> None:
        """A run that is over has no time left to recover. One skipped step may be its batch's fault."""
        is_excused = self._was_skipped and self._progress.bad_steps == 1
        if self.symptom and not is_excused and not self.has_diverged:
            self._give_up()

    def _give_up(self) -> None:
        step, count = self._progress.step, self._progress.bad_steps
        self.bad_since = step - count
        self.symptom = f"Step {step}: {self.symptom}" + f", after {count - 1} more bad steps" * (count > 1)
