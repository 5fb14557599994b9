"""What an optimizer is given on each device, and how it writes its results."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt_mesh import ops
from gpt_mesh.config import OptimizerSettings
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import fused
from gpt_mesh.mesh.programs import Ref
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.variables import Sharding


class Step(NamedTuple):
    number: tf.Tensor  # From 1.
    lr: tf.Tensor
    scale: tf.Tensor  # Multiplies every gradient: clipping, and undoing float16's loss scale.
    is_finite: tf.Tensor  # If not, nothing may change.


@dataclass(frozen=True)
class Update:
    """One device's slices of one parameter."""

    parameter: ops.Parameter
    sharding: Sharding
    gradient: tf.Tensor
    weight: tf.Variable | Ref
    slots: dict[str, tf.Variable | Ref]


class Optimizer(abc.ABC):
    is_elementwise = False  # If so, it is given a stack of layers whole; otherwise one layer at a time.

    def __init__(self, settings: OptimizerSettings, dtype: tf.DType) -> None:
        """`dtype` is that of the run's matmuls."""
        self.settings, self.dtype = settings, dtype

    @abc.abstractmethod
    def slots(self, parameter: ops.Parameter, sharding: Sharding) -> dict[str, Sharding]:
        """The state kept for a parameter. It starts as zeros, and checkpoints store it under these names."""

    @abc.abstractmethod
    def apply(self, device: Device, updates: Sequence[Update], step: Step) -> None: ...

    def lr_factor(self, parameter: ops.Parameter) -> float:
        is_table = parameter.name.endswith(("token_embedding", "gram_embedding"))
        return self.settings.embedding_lr_factor if is_table else 1.0

    def decay(self, parameter: ops.Parameter) -> float:
        return self.settings.weight_decay if parameter.is_matrix else 0.0


def in_place(rule: Callable[..., Sequence[tf.Tensor]], guard: bool = True) -> Callable[..., None]:
    """Turns `rule(values, step, ...) -> new values` into one kernel that overwrites its variables.

    Without `guard`, the rule itself must return the old values for a step that is not finite.
    """

    @fused
    def kernel(stores: list[Any], step: Step, *args: Any, **kwargs: Any) -> list[tf.Tensor]:
        old = [store.read_value() if isinstance(store, tf.Variable) else store for store in stores]
        new = rule(old, step, *args, **kwargs)
        if guard:
            new = [tf.where(step.is_finite, *pair) for pair in zip(new, old, strict=True)]
        returned = []
        for store, value in zip(stores, new, strict=True):
            if isinstance(store, tf.Variable):
                store.assign(value)
            else:
                returned.append(value)
        return returned

    def apply(stores: Sequence[Any], step: Step, *args: Any, **kwargs: Any) -> None:
        results = kernel(
            [store.read_value() if isinstance(store, Ref) else store for store in stores],
            step,
            *args,
            **kwargs,
        )
        for ref, value in zip([store for store in stores if isinstance(store, Ref)], results, strict=True):
            ref.assign(value)

    return apply
