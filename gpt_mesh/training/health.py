"""Telling a run that has diverged from one that had a bad step."""

import math
from dataclasses import dataclass
from typing import Any

from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.config import ModelSettings
from gpt_mesh.config.objective import PROMPTS

MOST_BAD_STEPS = 10
_HIGHEST_LOSS = 1000.0  # Even for a run that began above it.
_HELD_OUT_FACTOR = 5  # Overfitting raises the held-out loss too, though never this far.


@dataclass(frozen=True)
class Health:
    """A step is bad if it is not finite, or if its loss is far above that of guessing and that of the first step."""

    step: int = 0
    bad_steps: int = 0  # In a row, up to this one.
    symptom: str = ""  # Empty if the step, and its evaluation if it had one, looked well.
    was_skipped: bool = False  # Its only fault was not to be finite, so that it changed nothing.
    lr: float = 0.0

    @classmethod
    def of(cls, progress: Progress, metrics: dict[str, Any], model: ModelSettings) -> "Health":
        loss, norm, symptom = metrics["loss"], metrics["grad_norm"], ""
        was_skipped, first = not math.isfinite(loss + norm), progress.first_loss or 0
        limit = 2 * max(math.log(model.vocab_size), first) + 10
        limit = (
            limit if model.declaration.has_groups else min(limit, _HIGHEST_LOSS)
        )  # IPO's may start far above.
        bad_steps = progress.bad_steps + 1 if was_skipped or loss > limit else 0
        # A reward has any scale, and says nothing of the weights' health.
        is_judged = model.declaration.records != PROMPTS
        if (
            is_judged
            and progress.eval_loss is not None
            and not progress.eval_loss <= _HELD_OUT_FACTOR * limit
        ):
            was_skipped, symptom = False, f"the held-out loss is {progress.eval_loss:.4g}"
        if bad_steps:
            symptom = f"the loss is {loss:.4g} and the gradient norm {norm:.4g}"
        return cls(progress.step, bad_steps, symptom, was_skipped, metrics["lr"])

    def has_diverged(self, is_last: bool = False) -> bool:
        """A run that is over has no time left to recover, though one skipped step may be its batch's fault."""
        is_excused = self.was_skipped and self.bad_steps == 1
        return self.bad_steps >= MOST_BAD_STEPS or (is_last and bool(self.symptom) and not is_excused)
