"""The base of our Mesh TensorFlow operations: plain TensorFlow code on one device's slices."""

import contextlib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.spmd import SpmdMeshImpl
from gpt_mesh.ops.parameter import Weights

STATE = "state"  # Ends the name of a buffer that is replaced, and so must not be advanced twice.

Spec = tuple[Sequence[mtf.Dimension], tf.DType]


@dataclass(frozen=True)
class Cost:
    """What an operation asks of one device, beyond reading its inputs and writing its outputs."""

    flops: float = 0
    workspace: float = 0  # Bytes held while it runs.
    touched: float = 0  # Bytes of temporaries that pass through memory.
    traffic: float = 0  # Bytes sent by its own collectives.
    collectives: int = 0


@dataclass(frozen=True)
class GraphOptions:
    """Ways to build a graph that change its speed and memory, and not its results."""

    scan_layers: bool = False  # Layers that repeat are built once, and run in a loop.
    reread_weights: bool = False  # The backward pass reads the weights again instead of keeping them.
    selective_recompute: bool = False  # It computes norms and activations again instead of keeping them.
    stages: int = 1  # With several, all layers are one loop, whose passes they share out.


class GraphMesh(mtf.Mesh):
    """Every tensor knows its mesh, so this is where a gradient finds the graph's options."""

    def __init__(self, options: GraphOptions) -> None:
        super().__init__(mtf.Graph(), "mesh")
        self.options = options
        self.in_loop = False

    @contextlib.contextmanager
    def looping(self, in_loop: bool = True) -> Iterator[None]:
        """Operations that are made inside belong to the forward pass of a loop over layers."""
        before, self.in_loop = self.in_loop, in_loop
        try:
            yield
        finally:
            self.in_loop = before


class DeviceContext(SpmdMeshImpl):
    """What one lowering of a graph works with."""

    def __init__(
        self,
        device: Device,
        feeds: Mapping[str, tf.Tensor],
        weights: Weights,
        buffers: dict[str, tf.Tensor],
        layer: tf.Tensor | None = None,
    ) -> None:
        super().__init__(device)
        self.feeds, self.weights = feeds, weights
        self.buffers = buffers  # Tensors that operations replace, such as the key-value cache.
        self.layer = layer  # Inside a loop over layers, the number of the pass.
        self.previous: list[tf.Tensor] = []

    def in_order(self) -> Any:
        """Makes the ops that are created inside wait for the previous operation.

        Left to itself, TensorFlow would start every recomputation and gather as early as it can, and hold the results.
        """
        return tf.control_dependencies(self.previous)


class Operation(mtf.Operation):
    """As in an einsum, an output that lacks one of the operation's split dimensions is a partial sum over it."""

    def __init__(
        self, inputs: Sequence[mtf.Tensor], outputs: Sequence[Spec], mesh: mtf.Mesh | None = None
    ) -> None:
        super().__init__(list(inputs), mesh=mesh, name=type(self).__name__.lstrip("_"))
        self._outputs = [
            mtf.Tensor(self, mtf.Shape(list(dims)), dtype, index=i) for i, (dims, dtype) in enumerate(outputs)
        ]
        self.in_loop: bool = self.mesh.in_loop  # Then its gradient is in another loop, and reads from stacks.

    def compute(self, device: Device, *slices: tf.Tensor) -> Sequence[tf.Tensor]:
        raise NotImplementedError

    @property
    def fusion_key(self) -> Hashable:
        """All that its code depends on, beside its tensors' shapes. With None it stays out of fusions."""
        return None

    @property
    def again(self) -> mtf.Tensor | None:
        """Its first output once more, if that is cheap to make from what its gradient needs anyway."""
        return None

    def cost(self, layout: Layout) -> Cost:
        return Cost()

    def summed_over(self, layout: Layout, output: mtf.Tensor) -> Axes:
        names = [name for x in self.inputs + self.outputs for name in x.shape.dimension_names]
        kept = layout.axes_of(*output.shape.dimension_names)
        return tuple(axis for axis in layout.axes_of(*names) if axis not in kept)

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self)
        with run.in_order():
            results = self.compute(run.device, *(value_of(lowering, x) for x in self.inputs))
        run.previous = list(results)
        for output, result in zip(self.outputs, results, strict=True):
            lowering.set_tensor_lowering(
                output, run.partial(result, self.summed_over(run.device.layout, output))
            )


class PassThrough(Operation):
    """Its outputs are its last inputs, in the same memory."""

    def summed_over(self, layout: Layout, output: mtf.Tensor) -> Axes:
        return ()

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        return [tf.identity(x) for x in slices[-len(self.outputs) :]]


def value_of(lowering: mtf.Lowering, x: mtf.Tensor) -> tf.Tensor:
    return tf.convert_to_tensor(lowering.tensors[x].to_laid_out_tensor().tensor)


def spec_of(x: mtf.Tensor) -> Spec:
    return x.shape.dims, x.dtype


def slice_shape(layout: Layout, dims: Sequence[mtf.Dimension]) -> list[int]:
    return [dim.size // layout.parts(dim.name) for dim in dims]


def slice_size(layout: Layout, dims: Sequence[mtf.Dimension]) -> int:
    return math.prod(slice_shape(layout, dims))


def slice_bytes(layout: Layout, x: mtf.Tensor) -> int:
    return slice_size(layout, x.shape.dims) * x.dtype.size


def sum_traffic(size: float, devices: int) -> float:
    """The bytes that each device sends in an all-reduce. A gather or a scatter sends half."""
    return 2 * size * (devices - 1) / devices
