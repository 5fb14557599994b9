"""Products with weight matrices, and look-ups in them."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gpt_mesh.config.layout import Layout
from gpt_mesh.host import runtime
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import JitMode, barrier, current_gpu, current_mode
from gpt_mesh.mesh.shim import is_compiling, mtf, tf
from gpt_mesh.ops.elementwise import add, add_bias, scale
from gpt_mesh.ops.graph import Graph
from gpt_mesh.ops.join import join, split
from gpt_mesh.ops.kernel import kernel, recomputed
from gpt_mesh.ops.operation import Cost, Operation, PassThrough, slice_shape, slice_size, spec_of
from gpt_mesh.ops.parameter import Parameter
from gpt_mesh.ops.scatter import segment_sum
from gpt_mesh.ops.weights import Read, as_stored, for_backward, is_frozen

FEW_ROWS = 32


def matmul(a: mtf.Tensor, b: mtf.Tensor) -> mtf.Tensor:
    """Sums over the shared dimensions, which must lead or end each factor in the same order."""
    return _Matmul(a, b).outputs[0]


class Adapter(NamedTuple):
    """LoRA (Hu et al., 2021): `scale` times x a b is added to a projection of x."""

    a: mtf.Tensor
    b: mtf.Tensor
    scale: float


class Projection(NamedTuple):
    weight: mtf.Tensor
    bias: mtf.Tensor | None = None
    adapter: Adapter | None = None


def project(x: mtf.Tensor, layers: Sequence[Projection], apart: bool = False) -> list[mtf.Tensor]:
    """x times each matrix, plus its bias. On a GPU that is one matmul, unless copying the weights would cost more.

    With `apart` only the gradient is joined: for results that are kept as they are, parting would be a copy.
    """
    if current_gpu() and len(layers) > 1 and math.prod(dim.size for dim in x.shape.dims[:-1]) > FEW_ROWS:
        ys = _JoinedBackward(x, layers).outputs if apart else _joined(x, layers)
    else:
        ys = _separate(x, layers)
    return [
        add(y, matmul(scale(matmul(x, adapter.a), adapter.scale), adapter.b)) if adapter else y
        for y, (_, _, adapter) in zip(ys, layers, strict=True)
    ]


def _separate(x: mtf.Tensor, layers: Sequence[Projection]) -> list[mtf.Tensor]:
    return [matmul(x, w) if bias is None else add_bias(matmul(x, w), bias) for w, bias, _ in layers]


def _joined(x: mtf.Tensor, layers: Sequence[Projection]) -> list[mtf.Tensor]:
    weights, biases, _ = zip(*layers, strict=True)
    (y,) = _separate(x, [Projection(join(weights), None if biases[0] is None else join(biases))])
    return split(y, [x.shape.dims[:-1] + weight.shape.dims[1:] for weight in weights])


class _JoinedBackward(PassThrough):
    def __init__(self, x: mtf.Tensor, layers: Sequence[Projection]) -> None:
        self._layers, ys = layers, _separate(x, layers)
        self._sources = [x, *(y for layer in layers for y in layer[:2] if y is not None)]
        super().__init__([*self._sources, *ys], list(map(spec_of, ys)))

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        first = len(self.graph.operations)
        with self.mesh.looping(self.in_loop):
            ys = _joined(
                self.inputs[0], self._layers
            )  # Nothing needs their values, so they are never computed.
        gradients = mtf.gradients(ys, self._sources, grad_ys, operations=self.graph.operations[first:])
        return [*gradients, *[None] * len(ys)]


def embed(table: mtf.Tensor, ids: mtf.Tensor) -> mtf.Tensor:
    """Rows of `table`, by a real gather. Of a table that is stored in another type, only those rows are cast."""
    rows = _Lookup(as_stored(table), ids).outputs[0]
    return rows if rows.dtype == table.dtype else kernel(tf.identity, rows, dtype=table.dtype, affine=True)


def factors(graph: Graph) -> list[Parameter]:
    """The parameters that `matmul` multiplies by."""
    seconds = (op.inputs[1].operation for op in graph.mesh.graph.operations if isinstance(op, _Matmul))
    return list(dict.fromkeys(op.parameter for op in seconds if isinstance(op, Read)))


def times_transposed(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """a times b transposed. With few rows on a CPU the factors swap places, since its libraries repack the second."""
    if current_mode() is not JitMode.KERNELS or a.shape[0] > FEW_ROWS:
        return tf.matmul(a, b, transpose_b=True)
    if is_compiling() and a.shape[0] > 1 and b.shape[0] % 2 == 0:
        # XLA would swap them back, except in a batch of matmuls.
        halves = tf.matmul(tf.reshape(b, [2, -1, b.shape[1]]), tf.stack([a, a]), transpose_b=True)
        return tf.transpose(tf.reshape(halves, [b.shape[0], -1]))
    return tf.transpose(tf.matmul(b, a, transpose_b=True))


def transposed_times(a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
    """a transposed times b. For AMX a is copied first, since oneDNN reads it transposed at half the speed."""
    if current_mode() is JitMode.KERNELS and a.dtype == tf.bfloat16 and runtime.has_amx():
        return tf.matmul(tf.transpose(a), b, transpose_b=transpose_b)
    return tf.matmul(a, b, transpose_a=True, transpose_b=transpose_b)


class _Matmul(Operation):
    def __init__(self, a: mtf.Tensor, b: mtf.Tensor) -> None:
        self._shared = _shared(a, b)
        super().__init__(
            [a, b], [([dim for dim in a.shape.dims + b.shape.dims if dim not in self._shared], a.dtype)]
        )

    @property
    def fusion_key(self) -> Hashable:
        return ()

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        return [_product(device.layout, self.inputs, slices, self.outputs[0])]

    def cost(self, layout: Layout) -> Cost:
        return Cost(flops=2 * slice_size(layout, self.outputs[0].shape.dims + self._shared))

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor]:
        (x, weight), dy = self.inputs, grad_ys[0]
        if current_gpu() and not (is_frozen(weight) or self.in_loop):
            return _BothGradients(self, [x, dy, for_backward(weight)]).outputs
        return [matmul(dy, for_backward(weight)), matmul(recomputed(x), dy)]


class _BothGradients(Operation):
    """A matmul's two gradients behind one barrier. Otherwise XLA may put off the weight's, and hold its factors."""

    def __init__(self, forward: _Matmul, inputs: list[mtf.Tensor]) -> None:
        super().__init__(inputs, list(map(spec_of, forward.inputs)))
        self._forward = forward

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        dx = _product(device.layout, self.inputs[1:], slices[1:], self.outputs[0])
        return barrier([dx, _product(device.layout, self.inputs[:2], slices[:2], self.outputs[1])])

    def cost(self, layout: Layout) -> Cost:
        return Cost(flops=2 * self._forward.cost(layout).flops)


def _shared(a: mtf.Tensor, b: mtf.Tensor) -> list[mtf.Dimension]:
    return [dim for dim in a.shape.dims if dim in b.shape.dims]


def _product(
    layout: Layout, factors: Sequence[mtf.Tensor], slices: Sequence[tf.Tensor], result: mtf.Tensor
) -> tf.Tensor:
    shared = _shared(*factors)
    inner, leads = slice_size(layout, shared), [x.shape.dims[: len(shared)] == shared for x in factors]
    a, b = (
        tf.reshape(x, [inner, -1] if lead else [-1, inner]) for x, lead in zip(slices, leads, strict=True)
    )
    if leads[0]:
        product = transposed_times(a, b, transpose_b=not leads[1])
    else:
        product = tf.matmul(a, b) if leads[1] else times_transposed(a, b)
    return tf.reshape(product, slice_shape(layout, result.shape.dims))


class _Lookup(Operation):
    def __init__(self, table: mtf.Tensor, ids: mtf.Tensor) -> None:
        super().__init__([table, ids], [(ids.shape.dims + table.shape.dims[1:], table.dtype)])

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        table, ids = slices
        ids, held = _local_rows(device, self.inputs[0].shape[0], ids)
        rows = tf.gather(table, ids)
        return [rows if held is None else rows * tf.cast(held, rows.dtype)[..., None]]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        return [LookupGradient(grad_ys[0], *self.inputs).outputs[0], None]


class LookupGradient(Operation):
    """An embedding's gradient. Except on a GPU it is sparse, since a batch touches few rows."""

    def __init__(self, dy: mtf.Tensor, table: mtf.Tensor, ids: mtf.Tensor) -> None:
        super().__init__([dy, ids], [spec_of(table)])

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor | tf.IndexedSlices]:
        dy, ids = slices
        dims = self.outputs[0].shape.dims
        ids, held = _local_rows(device, dims[0], ids)
        dy = dy if held is None else dy * tf.cast(held, dy.dtype)[..., None]
        rows, ids = tf.reshape(dy, [math.prod(ids.shape), -1]), tf.reshape(ids, [-1])
        shape = slice_shape(device.layout, dims)
        if current_gpu():
            return [segment_sum(rows, ids, shape[0])]
        return [tf.IndexedSlices(rows, ids, tf.constant(shape))]


def _local_rows(device: Device, dim: mtf.Dimension, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Row numbers within this device's slice, and which of them it really holds."""
    axes = device.layout.axes_of(dim.name)
    if not axes:
        return ids, None
    size = dim.size // device.layout.count(axes)
    local = ids - device.index(axes) * size
    return tf.clip_by_value(local, 0, size - 1), (local >= 0) & (local < size)
