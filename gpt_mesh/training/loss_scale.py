"""Dynamic loss scaling for float16."""

import math
from dataclasses import dataclass

from gpt_mesh.step.records import Metrics

_STEPS_TO_DOUBLE = 1000
_LARGEST = 2.0**24


@dataclass
class LossScale:
    value: float
    steps: int  # Since it last changed.

    def back_off(self, metrics: Metrics) -> bool:
        """Halves the scale if the gradients overflowed and that can help. Returns whether it did."""
        if not math.isfinite(metrics.loss) or math.isfinite(metrics.grad_norm) or self.value <= 1:
            return False
        self.value, self.steps = self.value / 2, 0
        return True

    @property
    def doubles_next(self) -> bool:
        return self.steps + 1 == _STEPS_TO_DOUBLE

    def count_step(self) -> None:
        self.value, self.steps = (
            (min(2 * self.value, _LARGEST), 0) if self.doubles_next else (self.value, self.steps + 1)
        )
