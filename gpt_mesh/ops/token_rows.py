"""A few rows that are added to a frozen table of tokens, so that only they need a gradient and a state."""

from typing import NamedTuple

from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.kernel import kernel
from gpt_mesh.ops.linear import embed
from gpt_mesh.ops.operation import DeviceContext, Operation, spec_of
from gpt_mesh.ops.weights import Weight, for_backward


class TokenRows(NamedTuple):
    ids: tuple[int, ...]  # Ascending.
    values: mtf.Tensor  # [ids, embd], in float32.

    def embed(self, ids: mtf.Tensor) -> mtf.Tensor:
        """Each token's row, or zeros for a token that has none."""
        places = _Places(ids, self.ids).outputs
        return kernel(tf.multiply, embed(self.values, places[0]), places[1])

    def added_to(self, table: mtf.Tensor) -> mtf.Tensor:
        return _Added(table, self).outputs[0]


class _Places(Operation):
    """Where each id is among the `known`, and 1 or 0 for whether it is there at all."""

    def __init__(self, ids: mtf.Tensor, known: tuple[int, ...]) -> None:
        super().__init__([ids], [spec_of(ids), (ids.shape.dims, tf.float32)])
        self._known = known

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        (ids,), known = slices, tf.constant(self._known)
        places = tf.minimum(tf.searchsorted(known, tf.reshape(ids, [-1])), len(self._known) - 1)
        places = tf.reshape(places, ids.shape)
        return [places, tf.cast(tf.equal(tf.gather(known, places), ids), tf.float32)]

    @property
    def has_gradient(self) -> bool:
        return False


class _Added(Weight):
    def __init__(self, table: mtf.Tensor, rows: TokenRows) -> None:
        super().__init__([table, rows.values], [spec_of(table)])
        self._ids = rows.ids

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        table, values = slices
        local, held = _local(device, self.inputs[0].shape[0], self._ids)
        # Ids that other devices hold add zeros, so their order does not matter.
        return [tf.tensor_scatter_nd_add(table, local[:, None], tf.cast(values * held, table.dtype))]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        return [None, _RowsOf(grad_ys[0], TokenRows(self._ids, self.inputs[1])).outputs[0]]

    def reread(self) -> mtf.Tensor:
        table, values = map(for_backward, self.inputs)
        return TokenRows(self._ids, values).added_to(table)


class _RowsOf(Operation):
    """The rows' part of the table's gradient. That stays a partial sum, so the whole table is never sent."""

    def __init__(self, gradient: mtf.Tensor, rows: TokenRows) -> None:
        super().__init__([gradient], [spec_of(rows.values)])
        self._ids = rows.ids

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self)
        gradient, unsummed = run.unsummed(lowering.tensors[self.inputs[0]])
        vocab = self.inputs[0].shape[0]
        with run.in_order():
            local, held = _local(run.device, vocab, self._ids)
            rows = tf.cast(tf.gather(gradient, local), tf.float32) * held
        run.previous = [rows]
        axes = (*unsummed, *run.device.layout.axes_of(vocab.name))
        lowering.set_tensor_lowering(self.outputs[0], run.partial(rows, axes))


def _local(device: Device, vocab: mtf.Dimension, ids: tuple[int, ...]) -> tuple[tf.Tensor, tf.Tensor]:
    """The ids' rows in this device's slice, and a column of 1 or 0 for whether it holds them."""
    axes = device.layout.axes_of(vocab.name)
    size = vocab.size // device.layout.count(axes)
    local = tf.constant(ids) - device.index(axes) * size
    return tf.clip_by_value(local, 0, size - 1), tf.cast((local >= 0) & (local < size), tf.float32)[:, None]
