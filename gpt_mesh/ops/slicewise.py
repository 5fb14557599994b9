"""Any TensorFlow function of a device's slices, with a gradient that runs the function again."""

from collections.abc import Callable, Sequence

from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import barrier
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.operation import Cost, Operation, Spec, spec_of

_SliceFunction = Callable[..., Sequence[tf.Tensor]]


class Slicewise(Operation):
    """Applies a function to slices. It must treat a splittable dimension's indices alike, or sum over them."""

    def __init__(
        self, function: _SliceFunction, inputs: Sequence[mtf.Tensor], outputs: Sequence[Spec]
    ) -> None:
        super().__init__(inputs, outputs)
        self.function = function

    def compute(self, device: Device, *slices: tf.Tensor) -> Sequence[tf.Tensor]:
        return self.function(*slices)

    def gradient(self, grad_ys: list[mtf.Tensor | None]) -> list[mtf.Tensor | None]:
        gradients = iter(_Gradient(self, {i: dy for i, dy in enumerate(grad_ys) if dy is not None}).outputs)
        return [next(gradients) if x.dtype.is_floating else None for x in self.inputs]


class _Gradient(Operation):
    def __init__(self, forward: Slicewise, dys: dict[int, mtf.Tensor]) -> None:
        specs = [spec_of(x) for x in forward.inputs if x.dtype.is_floating]
        super().__init__([*dys.values(), *forward.inputs], specs)
        self._forward, self._used = forward, list(dys)

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        slices = tuple(barrier(slices))  # Or XLA would keep the forward pass's temporaries instead.
        dys, xs = slices[: len(self._used)], [tf.identity(x) for x in slices[len(self._used) :]]
        ys = self._forward.function(*xs)
        floats = [x for x in xs if x.dtype.is_floating]
        return tf.gradients([ys[i] for i in self._used], floats, list(dys), unconnected_gradients="zero")

    def cost(self, layout: Layout) -> Cost:
        once = self._forward.cost(layout)
        return Cost(flops=3 * once.flops, workspace=2 * once.workspace, touched=3 * once.touched)
