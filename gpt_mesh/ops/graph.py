"""A Mesh TensorFlow graph that is built once from names and sizes, then lowered for a device."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import replace

from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import barrier
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.spmd import Slice
from gpt_mesh.ops.fusion import fuse
from gpt_mesh.ops.operation import DeviceContext, GraphMesh, GraphOptions, Operation, Spec, value_of
from gpt_mesh.ops.parameter import Parameter, Tuning, Weights
from gpt_mesh.ops.quantized import Dequantize, parameters_for
from gpt_mesh.ops.scan import Exit, grouped, lower_all
from gpt_mesh.ops.weights import AccumulateGrad, Read


class Graph:
    def __init__(
        self,
        multiples: Mapping[str, int] | None = None,
        options: GraphOptions | None = None,
        tuning: Tuning | None = None,
        layout: Layout | None = None,
    ) -> None:
        """`multiples` pads dimensions by name. `layout` says only how quantized matrices are packed."""
        self.options, self.tuning = options or GraphOptions(), tuning or Tuning()
        self.mesh = GraphMesh(self.options)
        self.parameters: dict[str, Parameter] = {}
        self._multiples = multiples or {}
        self._unpadded: dict[mtf.Dimension, int] = {}
        self._layout = layout or Layout()
        self.transposed: Container[str] = ()  # Matrices that are stored transposed.
        self.dtypes: Mapping[str, tf.DType] = {}  # Those that are stored in 16 bits, frozen or not.
        # Every read takes this input, so that `mtf.gradients` visits them all.
        self.anchor = _Source(self.mesh, ([], tf.float32), lambda run: tf.zeros([])).outputs[0]

    def dimension(self, name: str, size: int) -> mtf.Dimension:
        padded = mtf.Dimension(name, size + -size % self._multiples.get(name, 1))
        self._unpadded[padded] = size
        return padded

    def input(self, name: str, dims: Sequence[mtf.Dimension], dtype: tf.DType) -> mtf.Tensor:
        """A tensor that is fed as this device's slice, except that a `sequence` is fed whole."""

        def fed(run: DeviceContext) -> tf.Tensor:
            value = tf.convert_to_tensor(run.feeds[name], dtype)
            for along, dim in enumerate(dims):
                if dim.name == "sequence":
                    value = run.device.split(value, run.device.layout.axes_of(dim.name), along)
            return value

        return _Source(self.mesh, (dims, dtype), fed).outputs[0]

    def constant(self, values: Sequence[float], dtype: tf.DType) -> mtf.Tensor:
        """A scalar. In a loop over layers, give one value for each pass."""

        def make(run: DeviceContext) -> tf.Tensor:
            if run.layer is None:
                return tf.constant(values[0], dtype)
            own = run.device.split(tf.constant(values, dtype), run.device.layout.axes_of("layers"), 0)
            return tf.gather(own, run.layer)

        return _Source(self.mesh, ([], dtype), make).outputs[0]

    def coordinates(self, dim: mtf.Dimension) -> mtf.Tensor:
        return _Source(self.mesh, ([dim], tf.int32), lambda run: run.device.coordinates(dim)).outputs[0]

    def parameter(
        self,
        name: str,
        dims: Sequence[mtf.Dimension],
        dtype: tf.DType,
        mean: float,
        std: float,
        row_dims: int,
        layers: tuple[str, ...] = (),
    ) -> mtf.Tensor:
        """With `layers` it is stored as a stack, of which each pass of a loop reads one row."""
        if name in self.transposed:
            dims, row_dims = [*dims[row_dims:], *dims[:row_dims]], len(dims) - row_dims
        dims = [mtf.Dimension("layers", len(layers)), *dims] if layers else dims
        shape = tuple(self._unpadded.get(dim, dim.size) for dim in dims)
        parameter = Parameter(name, tuple(dims), shape, mean, std, row_dims, layers)
        if parameter.names[0] in self.tuning.frozen:
            parameter = replace(
                parameter, trains=False, dtype=self.tuning.frozen_dtype if row_dims else tf.float32
            )
            if self.tuning.bits and name.startswith("layer") and name.endswith("/weight"):
                parts = self._layout.parts(parameter.layer.dims[row_dims - 1].name)
                held = parameters_for(parameter, self.tuning.bits, parts)
                return Dequantize([self._read(one, one.dtype) for one in held], dtype).outputs[0]
        return self._read(replace(parameter, dtype=self.dtypes.get(name, parameter.dtype)), dtype)

    def _read(self, parameter: Parameter, dtype: tf.DType) -> mtf.Tensor:
        return Read(self.anchor, self.parameters.setdefault(parameter.name, parameter), dtype).outputs[0]

    def backward(self, ys: Sequence[mtf.Tensor], gradients: Sequence[mtf.Tensor]) -> None:
        """Adds the operations that accumulate every parameter's gradient."""
        mtf.gradients(list(ys), [self.anchor], list(gradients))

    def needed(self, outputs: Sequence[mtf.Tensor]) -> list[mtf.Operation]:
        """The operations that the outputs and the gradients depend on, in order."""
        return needed_of(self.mesh.graph.operations, outputs, _accumulates)

    def gradient_order(self) -> list[Parameter]:
        """The parameters in the order in which their gradients arrive, each once for each use."""
        return [op.parameter for op in self.mesh.graph.operations if isinstance(op, AccumulateGrad)]

    def lower(
        self,
        device: Device,
        feeds: Mapping[str, tf.Tensor],
        weights: Weights,
        outputs: Sequence[mtf.Tensor],
        buffers: dict[str, tf.Tensor] | None = None,
        fuses: bool = False,
    ) -> list[tf.Tensor]:
        """This device's slices of `outputs`; one from inside a loop comes as a stack. `buffers` are updated."""
        run = DeviceContext(device, feeds, weights, {} if buffers is None else buffers)
        items = grouped(self.needed(outputs), outputs)
        lowering = lower_all(self.mesh, fuse(items, outputs, device.layout) if fuses else items, run, {})
        return [value_of(lowering, output) for output in outputs]


def needed_of(
    operations: Sequence[mtf.Operation],
    outputs: Iterable[mtf.Tensor],
    is_kept: Callable[[mtf.Operation], bool],
) -> list[mtf.Operation]:
    """Those of `operations` that are kept, or that these or the outputs depend on, in order."""
    wanted, kept = set(outputs), []
    for op in reversed(operations):
        if is_kept(op) or wanted.intersection(op.outputs):
            kept.append(op)
            wanted.update(op.inputs)
    return kept[::-1]


def _accumulates(op: mtf.Operation) -> bool:
    return isinstance(op, AccumulateGrad) or (isinstance(op, Exit) and op.accumulates)


class _Source(Operation):
    def __init__(self, mesh: mtf.Mesh, spec: Spec, make: Callable[[DeviceContext], tf.Tensor]) -> None:
        super().__init__([], [spec], mesh)
        self._make = make

    def lower(self, lowering: mtf.Lowering) -> None:
        lowering.set_tensor_lowering(self.outputs[0], Slice(self._make(lowering.mesh_impl(self))))


def positions_of(ids: tf.Tensor) -> tf.Tensor:
    """0, 1, 2... in each row. The barrier stops XLA from folding each layer's masks and rotations into constants."""
    return tf.broadcast_to(barrier([tf.range(ids.shape[1])])[0], ids.shape)
