"""Trading time for memory: a function's gradient runs the function again."""

from collections.abc import Callable

from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import barrier, current_gpu
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.graph import Graph
from gpt_mesh.ops.operation import PassThrough, spec_of
from gpt_mesh.ops.weights import Weight

_Layer = Callable[[mtf.Tensor], list[mtf.Tensor]]


def recompute(graph: Graph, function: _Layer, x: mtf.Tensor) -> list[mtf.Tensor]:
    """`function(x)`, keeping only `x` for the backward pass. It may use no other differentiable tensor."""
    return _Recompute(function, x, graph.anchor).outputs


class _Recompute(PassThrough):
    def __init__(self, function: _Layer, x: mtf.Tensor, anchor: mtf.Tensor) -> None:
        ys = function(x)
        super().__init__([x, anchor, *ys], [spec_of(y) for y in ys])
        self._function = function

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        x, anchor = self.inputs[:2]
        x, dy = _Barrier([x, grad_ys[0]], [spec_of(x), spec_of(grad_ys[0])]).outputs
        first = len(self.graph.operations)
        ys = self._function(x)
        for operation in self.graph.operations[first:]:
            if isinstance(operation, Weight):
                operation.is_recent = True
        dx, _ = mtf.gradients(ys, [x, anchor], [dy, *grad_ys[1:]], operations=self.graph.operations[first:])
        # With no gradient for its results, the first run of the function is left out of the backward pass.
        return [dx] + [None] * (len(self.inputs) - 1)


class _Barrier(PassThrough):
    def lower(self, lowering: mtf.Lowering) -> None:
        self._weights = lowering.mesh_impl(self).weights
        super().lower(lowering)

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        values = super().compute(device, *slices)
        # On a GPU it also waits for the later layer's gradients, which XLA would put off, holding their inputs.
        return self._weights.after_gradients(values) if current_gpu() else barrier(values)
