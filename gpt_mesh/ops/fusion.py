"""Compiling runs of operations into one kernel each, for a CPU that reads one token a row.

There TensorFlow takes about as long to start the small ops as to read the weights. The cache is written between the
kernels, which would copy it; so would a compiled loop over layers copy each layer's weights out of their stacks.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh import jit, traces
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.spmd import Slice
from gpt_mesh.ops.operation import DeviceContext, Operation, slice_size, value_of
from gpt_mesh.ops.scan import LayerLoop, last_uses, lower_all, outside_inputs


def fuse(items: Sequence[Any], outputs: Iterable[mtf.Tensor], layout: Layout) -> list[Any]:
    """Operations and loops, with a `Fusion` in place of each run of operations that have a `fusion_key`."""
    last_use = last_uses(items, outputs)
    result: list[Any] = []
    run: list[Operation] = []

    def close(index: int) -> None:
        inputs = outside_inputs(run)
        used = [y for op in run for y in op.outputs if last_use.get(y, -1) >= index]
        # A small model would wait longer for the compiler than it gains.
        is_large = any(jit.is_worth_compiling(slice_size(layout, x.shape.dims)) for x in inputs)
        result.extend([Fusion.of(run, inputs, used, layout)] if is_large else run)
        run.clear()

    for index, item in enumerate(items):
        if isinstance(item, LayerLoop):
            item = replace(item, body=fuse(item.body, [item.exit.inputs[1], *item.saved], layout))
        elif _is_fusible(item, layout):
            run.append(item)
            continue
        # Whatever needs nothing of the run, such as reading a weight, goes before it.
        if any(x.operation in run for x in item.inputs):
            close(index)
        result.append(item)
    close(len(items))
    return result


def _is_fusible(op: mtf.Operation, layout: Layout) -> bool:
    return (
        isinstance(op, Operation)
        and op.fusion_key is not None
        and not op.cost(layout).collectives
        and not any(op.summed_over(layout, y) for y in op.outputs)
    )


@dataclass(frozen=True)
class Fusion:
    """Equal ones share a trace and a compilation, whichever layer or program they are from."""

    layout: Layout
    description: Hashable
    operations: list[Operation] = field(compare=False)
    inputs: list[mtf.Tensor] = field(compare=False)
    outputs: list[mtf.Tensor] = field(compare=False)
    name = "fusion"

    @classmethod
    def of(
        cls, run: Sequence[Operation], inputs: list[mtf.Tensor], outputs: list[mtf.Tensor], layout: Layout
    ) -> "Fusion":
        tensors = [*inputs, *(y for op in run for y in op.outputs)]
        description = (
            tuple((tuple(x.shape.dims), x.dtype, x in outputs) for x in tensors),
            tuple((type(op), op.fusion_key, *map(tensors.index, op.inputs)) for op in run),
        )
        return cls(layout, description, list(run), inputs, outputs)

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self.operations[0])
        with run.in_order():
            slices = [value_of(lowering, x) for x in self.inputs]
            run.previous = traces.shared(self, jit_compile=True)(run.device.number, *slices)
        lowering.tensors.update(zip(self.outputs, map(Slice, run.previous), strict=True))

    def __call__(self, number: tf.Tensor, *slices: tf.Tensor) -> list[tf.Tensor]:
        absent: Any = None  # Its operations neither meet other devices nor read parameters.
        run = DeviceContext(Device(self.layout, number, absent), {}, absent, {})
        given = dict(zip(self.inputs, map(Slice, slices), strict=True))
        lowering = lower_all(self.operations[0].mesh, self.operations, run, given)
        return [value_of(lowering, y) for y in self.outputs]
