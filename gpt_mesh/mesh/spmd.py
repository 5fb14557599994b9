"""Mesh TensorFlow's back-end interface, implemented as one program for all devices."""

from collections.abc import Callable, Sequence
from typing import Any

from gpt_mesh.config.layout import DIMENSIONS, Axes
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf


class Slice:
    """What Mesh TensorFlow calls a laid-out tensor: here, the slice of whichever device runs the program."""

    def __init__(self, tensor: tf.Tensor | tf.IndexedSlices) -> None:
        self.tensor = tensor
        self.tensor_list = [tensor]
        self.slice_shape = tensor.shape.as_list()

    def to_laid_out_tensor(self) -> "Slice":
        return self


class SpmdMeshImpl(mtf.MeshImpl):
    """The part of `mtf.MeshImpl` that slice-wise operations, reductions and einsums need."""

    def __init__(self, device: Device) -> None:
        layout = device.layout
        rules = [(dimension, axis) for dimension in DIMENSIONS for axis in layout.axes_of(dimension)]
        super().__init__(mtf.Shape([mtf.Dimension(*axis) for axis in layout.axes]), mtf.LayoutRules(rules))
        self.device = device

    def slicewise(self, fn: Callable[..., Any], *inputs: Any) -> Any:
        result = fn(
            *(x.to_laid_out_tensor().tensor if hasattr(x, "to_laid_out_tensor") else x for x in inputs)
        )
        return tf.nest.map_structure(Slice, result)

    def allreduce(self, x: Any, mesh_axes: Sequence[int], reduction_fn_string: str) -> Slice:
        reduce = {"SUM": self.device.sum, "MAX": self.device.max}[reduction_fn_string]
        return Slice(reduce(x.to_laid_out_tensor().tensor, self._names(mesh_axes)))

    def laid_out_pnum(self) -> Slice:
        return Slice(self.device.number)

    def partial(self, tensor: tf.Tensor, axes: Axes) -> Any:
        """A slice that has yet to be summed over `axes`. That happens when, and if, its value is needed."""
        numbers = [number for number, name in enumerate(self.shape.dimension_names) if name in axes]
        return mtf.LazyAllreduceSum(self, Slice(tensor), numbers) if axes else Slice(tensor)

    def unsummed(self, laid_out: Any) -> tuple[tf.Tensor, Axes]:
        """The inverse of `partial`."""
        if isinstance(laid_out, mtf.LazyAllreduceSum):
            return laid_out.laid_out_input.tensor, self._names(laid_out.mesh_axes)
        return laid_out.tensor, ()

    def _names(self, mesh_axes: Sequence[int]) -> Axes:
        return tuple(self.shape[axis].name for axis in sorted(mesh_axes))
