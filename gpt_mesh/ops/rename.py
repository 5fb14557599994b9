"""Renaming a dimension, which moves data wherever the layout splits the two names differently."""

from collections.abc import Hashable

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.spmd import Slice
from gpt_mesh.ops.operation import Cost, DeviceContext, Operation, slice_bytes


def rename(x: mtf.Tensor, old: str, new: str) -> mtf.Tensor:
    return Rename(x, old, new).outputs[0]


class Rename(Operation):
    """Like `mtf.rename_dimension`, but it leaves partial sums unsummed, or sums and splits them in one step."""

    def __init__(self, x: mtf.Tensor, old: str, new: str) -> None:
        super().__init__([x], [(x.shape.rename_dimension(old, new).dims, x.dtype)])
        self._old, self._new = old, new

    @property
    def fusion_key(self) -> Hashable:
        return ()

    @property
    def again(self) -> mtf.Tensor:
        return rename(self.inputs[0], self._old, self._new)

    def moves_data(self, layout: Layout) -> bool:
        return layout.axes_of(self._old) != layout.axes_of(self._new)

    def summed_over(self, layout: Layout, output: mtf.Tensor) -> Axes:
        return ()

    def cost(self, layout: Layout) -> Cost:
        parts = layout.parts(self._old) if self.moves_data(layout) else 1
        return Cost(traffic=slice_bytes(layout, self.inputs[0]) * (parts - 1), collectives=parts > 1)

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor]:
        return [rename(grad_ys[0], self._new, self._old)]

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self)
        device, result = run.device, lowering.tensors[self.inputs[0]]
        if self.moves_data(device.layout):
            old, new = device.layout.axes_of(self._old), device.layout.axes_of(self._new)
            along = self.inputs[0].shape.dimension_names.index(self._old)
            x, unsummed = run.unsummed(result)
            with run.in_order():
                x = device.sum(tf.convert_to_tensor(x), tuple(axis for axis in unsummed if axis not in new))
                x = device.gather(x, old, along)
                result = Slice((device.scatter if set(new) & set(unsummed) else device.split)(x, new, along))
        lowering.set_tensor_lowering(self.outputs[0], result)
