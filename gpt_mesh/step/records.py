"""The small records that pass between the host and a step. Each travels as one vector, which is one copy."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.mesh.shim import tf


class Scalars(NamedTuple):
    """What the host tells a step."""

    number: Any  # From 1.
    lr: Any
    loss_scale: Any
    stop: Any  # This process wants to stop.
    is_early: Any  # The step was queued before the result of the one before it was known.

    def pack(self) -> np.ndarray:
        return np.array(self, np.float32)

    @classmethod
    def unpack(cls, vector: tf.Tensor) -> "Scalars":
        return cls(*tf.unstack(vector))


class Metrics(NamedTuple):
    """What a step tells the host."""

    loss: Any
    stop: Any  # Some process wants to stop.
    grad_norm: Any
    more: Any  # The objective's metrics, and those of `log_grads`: a vector in the step, by name on the host.

    def pack(self) -> tf.Tensor:
        return tf.concat([[self.loss, self.stop, self.grad_norm], self.more], 0)

    @classmethod
    def unpack(cls, vector: np.ndarray, names: Sequence[str]) -> "Metrics":
        loss, stop, norm, *more = vector.tolist()
        return cls(loss, bool(stop), norm, dict(zip(names, more, strict=True)))

    @property
    def is_finite(self) -> bool:
        """If not, the step changed nothing."""
        return math.isfinite(self.loss + self.grad_norm)
