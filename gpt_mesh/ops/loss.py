"""The output projection and a loss, such as cross-entropy, as one operation, a chunk of tokens at a time.

All logits are never held at once. So that none is computed twice, the gradient is taken in the same pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import JitMode, barrier, current_gpu, current_mode, fused
from gpt_mesh.mesh.shim import mtf, tf, widening_matmul, xla_ops
from gpt_mesh.ops.chunks import Chunks, CountedChunks
from gpt_mesh.ops.elementwise import accumulate, add, soft_cap_slope, soft_capped
from gpt_mesh.ops.kernel import kernel
from gpt_mesh.ops.linear import matmul, transposed_times
from gpt_mesh.ops.operation import Cost, Operation, slice_size, spec_of, sum_traffic
from gpt_mesh.ops.weights import is_frozen

_CHUNK_LOGITS = 1 << 27  # With their gradient, where that has a buffer of its own.
# A GPU takes larger chunks, since each one reads the table twice and rewrites its gradient.
_GPU_CHUNK_LOGITS, _GPU_TILE = 9 << 25, 128
_TILE_LOGITS, _ALIGNED_ROWS = 1 << 20, 32  # An aligned tile is not copied.
_MASKED = -1e30
_MOST_CHUNKS = 32  # Limited because the chunks are unrolled.


@dataclass(frozen=True)
class Head:
    """What logits are made from. `table` is [vocab, embd]; ids from `n_vocab` on are padding."""

    hidden: mtf.Tensor
    table: mtf.Tensor
    bias: mtf.Tensor | None
    n_vocab: int
    softcap: float | None = None
    counted: mtf.Tensor | None = None  # The loss of a token at which this is 0 is not needed.

    @property
    def tensors(self) -> list[mtf.Tensor]:
        return [self.hidden, self.table] + ([] if self.bias is None else [self.bias])

    @property
    def trained(self) -> list[mtf.Tensor]:
        """Those of `tensors` that need a gradient."""
        return [x for x in self.tensors if not is_frozen(x)]


def logits(head: Head) -> mtf.Tensor:
    """All logits, padding included."""
    product = matmul(head.hidden, head.table)
    raw = product if head.bias is None else add(product, head.bias)
    return raw if head.softcap is None else kernel(soft_capped, raw, dtype=tf.float32, cap=head.softcap)


def score(head: Head, targets: mtf.Tensor) -> list[mtf.Tensor]:
    """Each target's cross-entropy, and whether it was the likeliest token."""
    return _CrossEntropy(head, targets, z_loss=0.0).outputs


def loss_and_gradients(
    head: Head,
    targets: mtf.Tensor,
    weights: mtf.Tensor,
    z_loss: float,
    coefficients: mtf.Tensor | None = None,
) -> tuple[mtf.Tensor, list[mtf.Tensor]]:
    """Each target's cross-entropy, and for `head.trained` the gradient of the weighted sum, z-loss included.

    `coefficients` replace the weights of the cross-entropies, and leave those of the z-loss.
    """
    factors = [weights] if coefficients is None else [weights, coefficients]
    losses, _, *gradients = _CrossEntropy(head, targets, *factors, z_loss=z_loss).outputs
    return losses, gradients


class Logits(NamedTuple):
    """A device's logits for a chunk, before `finished` makes them whole inside a kernel."""

    raw: tf.Tensor
    bias: tf.Tensor | None
    real: tf.Tensor | None  # The columns from this one on are padding.
    cap: float | None
    beside: Any = None  # Another model's for the same tokens.


class _Chunk(NamedTuple):
    per_token: list[tf.Tensor]  # The losses, whether each target was the likeliest, and in training dx.
    sums: list[tf.Tensor]  # In training, the gradients of the table and of the bias.


class HeadLoss(Operation):
    """Outputs each target's loss, whether it was the likeliest, and with `weights` the head's gradients."""

    def __init__(
        self, head: Head, targets: mtf.Tensor, *weights: mtf.Tensor, beside: Head | None = None
    ) -> None:
        """`beside` is the head of a frozen model, with the same `vocab` and a width that no axis splits."""
        self._head, self._beside, self._trains, self._count = head, beside, bool(weights), 1 + len(weights)
        self._vocab, self._embd = head.table.shape.dims
        outputs = [(targets.shape.dims, tf.float32)] * 2 + [spec_of(x) for x in head.trained if self._trains]
        counted = [] if head.counted is None else [head.counted]
        theirs = beside.tensors if beside else []
        super().__init__([targets, *weights, *head.tensors, *theirs, *counted], outputs)

    def of_logits(
        self, device: Device, axes: Axes, logits: Logits, targets: tf.Tensor, *weights: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        """A chunk's first two outputs, and with `weights` the gradient of `logits.raw`.

        `axes` split the vocabulary, and `targets` count from this device's first column.
        """
        raise NotImplementedError

    def summed_over(self, layout: Layout, output: mtf.Tensor) -> Axes:
        tokens = layout.axes_of(*self.inputs[0].shape.dimension_names)
        return [(), (), layout.axes_of(self._vocab.name), tokens, tokens][self.outputs.index(output)]

    def tile_size(self, layout: Layout) -> int | None:
        """The rows that a CPU finishes at once; None where a whole chunk is."""
        tokens, vocab = slice_size(layout, self.inputs[0].shape.dims), slice_size(layout, [self._vocab])
        tiles = -(-tokens // max(_ALIGNED_ROWS, _TILE_LOGITS // vocab))
        if current_mode() is not JitMode.KERNELS or tiles == 1:
            return None
        return -(-tokens // (tiles * _ALIGNED_ROWS)) * _ALIGNED_ROWS

    def chunk_size(self, layout: Layout) -> int:
        tokens, tile = slice_size(layout, self.inputs[0].shape.dims), self.tile_size(layout)
        most, step = (_CHUNK_LOGITS, tile) if tile else (_CHUNK_LOGITS // 2, 1)
        most, step = (_GPU_CHUNK_LOGITS, _GPU_TILE) if current_gpu() else (most, step)
        chunks = min(_MOST_CHUNKS, -(-tokens * slice_size(layout, [self._vocab]) // most))
        size = -(-tokens // (chunks * step)) * step
        return size if tile else min(tokens, size)

    def rounds(self, layout: Layout) -> int:
        """How often `of_logits` runs, at most."""
        size = self.tile_size(layout) or self.chunk_size(layout)
        return -(-slice_size(layout, self.inputs[0].shape.dims) // size)

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        *given, counted = slices if self._head.counted is not None else (*slices, tf.ones_like(slices[0]))
        count, end = self._count, self._count + len(self._head.tensors)
        targets, (hidden, table, *bias), beside = given[0], given[count:end], given[end:]
        size, tokens = self.chunk_size(device.layout), targets.shape.num_elements()
        tile = self.tile_size(device.layout)
        rows = (
            CountedChunks(tf.not_equal(tf.reshape(counted, [-1]), 0), size, tile)
            if tile
            else Chunks(tokens, size)
        )
        theirs = rows.split(tf.reshape(beside[0], [tokens, -1])) if beside else []
        flat = [rows.split(tf.reshape(x, [-1])) for x in given[:count]]
        xs = rows.split(tf.reshape(hidden, [tokens, -1]))
        chunks: list[_Chunk] = [_Chunk([], [])]
        for i, vectors in enumerate(zip(*flat, strict=True)):
            last = chunks[-1]
            with tf.control_dependencies([*last.per_token, *last.sums]):
                other = [*theirs[i : i + 1], *beside[1:]]
                per_token, sums = self._chunk(
                    device, rows, vectors, xs[i], table, bias[0] if bias else None, other
                )
                if last.sums:
                    sums = [accumulate(*pair) for pair in zip(last.sums, sums, strict=True)]
            # The barrier ends the chunk before the next begins. XLA ignores control dependencies and would merge them.
            tied = [_Chunk(per_token, sums), xs[i + 1 : i + 2]]
            chunk, xs[i + 1 : i + 2] = tf.nest.pack_sequence_as(tied, barrier(tf.nest.flatten(tied)))
            chunks.append(chunk)
        columns = zip(*(chunk.per_token for chunk in chunks[1:]), strict=True)
        shapes = [targets.shape, targets.shape, hidden.shape]
        joined = [tf.reshape(rows.join(x), shape) for x, shape in zip(columns, shapes, strict=False)]
        return [tf.cast(x, y.dtype) for x, y in zip(joined + chunks[-1].sums, self.outputs, strict=True)]

    def _chunk(
        self,
        device: Device,
        rows: Chunks,
        vectors: Sequence[tf.Tensor],
        x: tf.Tensor,
        table: tf.Tensor,
        bias: tf.Tensor | None,
        beside: list[tf.Tensor],
    ) -> _Chunk:
        layout, axes = device.layout, device.layout.axes_of(self._vocab.name)
        first = device.index(axes) * table.shape[0]
        real = (
            None
            if self._head.n_vocab == self._vocab.size
            else tf.convert_to_tensor(self._head.n_vocab - first)
        )
        raws = [tf.matmul(x, table, transpose_b=True)]
        if beside:
            with tf.control_dependencies(raws):
                raws.append(tf.matmul(*beside[:2], transpose_b=True))

        def of_rows(
            raws: Sequence[tf.Tensor], vectors: Sequence[tf.Tensor]
        ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
            logits = Logits(
                device.sum(raws[0], layout.axes_of(self._embd.name)), bias, real, self._head.softcap
            )
            if self._beside:
                their_bias = beside[2] if len(beside) > 2 else None
                logits = logits._replace(beside=Logits(raws[1], their_bias, real, self._beside.softcap))
            return self.of_logits(device, axes, logits, vectors[0] - first, *vectors[1:])

        scores, d_raw = rows.apply(of_rows, raws, vectors)
        if d_raw is None:
            return _Chunk(scores, [])
        d_bias = (
            [tf.reduce_sum(tf.cast(d_raw, tf.float32), 0)] if self._head.bias in self._head.trained else []
        )
        dx = tf.matmul(d_raw, table)
        with tf.control_dependencies([dx]):  # By then the logits are freed, and this can have their memory.
            d_table = [_table_gradient(d_raw, x)] if self._head.table in self._head.trained else []
        return _Chunk([*scores, dx], d_table + d_bias)

    def cost(self, layout: Layout) -> Cost:
        tokens, size = slice_size(layout, self.inputs[0].shape.dims), self._head.hidden.dtype.size
        vocab, embd = slice_size(layout, [self._vocab]), slice_size(layout, [self._embd])
        size_of_chunk, buffers = self.chunk_size(layout), 1 if self.tile_size(layout) else 2
        split_embd, split_vocab = layout.parts(self._embd.name), layout.parts(self._vocab.name)
        trains_table = self._trains and self._head.table in self._head.trained
        beside = self._beside.table.shape[1].size if self._beside else 0
        return Cost(
            flops=2 * ((1 + self._trains + trains_table) * embd + beside) * tokens * vocab,
            workspace=size_of_chunk * vocab * (buffers + bool(beside)) * size
            + (size_of_chunk < tokens and trains_table) * vocab * embd * 8,
            touched=6 * tokens * vocab * size,
            traffic=sum_traffic(tokens * vocab * size, split_embd),
            collectives=self.rounds(layout) * ((split_embd > 1) + 2 * (split_vocab > 1)),
        )


class _CrossEntropy(HeadLoss):
    def __init__(self, head: Head, targets: mtf.Tensor, *weights: mtf.Tensor, z_loss: float) -> None:
        super().__init__(head, targets, *weights)
        self._z_loss = z_loss

    def of_logits(
        self, device: Device, axes: Axes, logits: Logits, targets: tf.Tensor, *weights: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        if not axes:
            return _cross_entropy(logits, targets, self._z_loss, *weights)
        local_top, total, chosen = statistics(logits, targets)
        top = device.max(local_top, axes)
        total, chosen = tf.unstack(device.sum(tf.stack([total * tf.exp(local_top - top), chosen]), axes))
        return _of_statistics(logits, targets, [top, total, chosen], self._z_loss, *weights)


def _table_gradient(d_raw: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
    """A chunk's gradient of the table. On a GPU it is float32, so that cuBLAS adds it to the sum in place."""
    if current_gpu():
        return widening_matmul(d_raw, x)
    return transposed_times(d_raw, x)


def finished(logits: Logits) -> tf.Tensor:
    """In float32, with the padding masked."""
    raw, bias, real, cap, _ = logits
    x = tf.cast(raw, tf.float32)
    x = soft_capped(x if bias is None else x + bias, cap)
    return x if real is None else tf.where(tf.range(x.shape[1]) < real, x, _MASKED)


@fused
def _cross_entropy(
    logits: Logits, targets: tf.Tensor, z_loss: float, *weights: tf.Tensor
) -> tuple[list[tf.Tensor], tf.Tensor | None]:
    """As one kernel, the loss and the gradient share their exponentials."""
    return _of_statistics(logits, targets, statistics(logits, targets), z_loss, *weights)


@fused
def statistics(logits: Logits, targets: tf.Tensor) -> list[tf.Tensor]:
    """Each row's maximum, its sum of exp(logit - maximum), and its target's logit, or 0 if another device has that."""
    (raw, bias, _, cap, _), x = logits, finished(logits)
    top, total = _in_one_pass(x) if current_gpu() else _in_two_passes(x)
    local = tf.clip_by_value(targets, 0, x.shape[1] - 1)
    chosen = tf.cast(tf.gather(raw, local, batch_dims=1), tf.float32)
    chosen = chosen if bias is None else chosen + tf.gather(bias, local)
    if cap:  # The likeliest target must equal `top`, and two kernels may round one tanh differently.
        is_top = chosen >= tf.reduce_max(finished(logits._replace(cap=None)), 1)
        chosen = tf.where(is_top, top, soft_capped(chosen, cap))
    return [top, total, tf.where(tf.equal(local, targets), chosen, 0.0)]


def _in_two_passes(x: tf.Tensor) -> list[tf.Tensor]:
    """Each row's maximum, and its sum of exp(x - maximum)."""
    top = tf.reduce_max(x, 1)
    return [top, tf.reduce_sum(tf.exp(x - top[:, None]), 1)]


def _in_one_pass(x: tf.Tensor) -> list[tf.Tensor]:
    """The same by the online softmax (Milakov and Gimelshein, 2018), for rows that no cache holds."""

    @tf.function(input_signature=[tf.TensorSpec([])] * 4, autograph=False)
    def merge(top: tf.Tensor, total: tf.Tensor, other_top: tf.Tensor, other_total: tf.Tensor) -> tuple:
        shrink = tf.exp(-tf.abs(top - other_top))
        merged = tf.where(top >= other_top, total + other_total * shrink, total * shrink + other_total)
        return tf.maximum(top, other_top), merged

    start = [tf.constant(_MASKED), tf.constant(0.0)]
    return xla_ops.xla_variadic_reduce_v2([x, tf.ones_like(x)], start, [1], merge.get_concrete_function())


@fused
def _of_statistics(
    logits: Logits, targets: tf.Tensor, found: list[tf.Tensor], z_loss: float, *weights: tf.Tensor
) -> tuple[list[tf.Tensor], tf.Tensor | None]:
    """The first `weights` are the z-loss's, and the last the cross-entropy's."""
    (raw, _, _, cap, _), (top, total, chosen) = logits, found
    log_sum = top + tf.math.log(total)
    scores = [log_sum - chosen, tf.cast(chosen >= top, tf.float32)]
    if not weights:
        return scores, None
    x, push = finished(logits), (weights[-1] + weights[0] * 2.0 * z_loss * log_sum) / total
    pull = tf.where(tf.equal(tf.range(raw.shape[1]), targets[:, None]), weights[-1][:, None], 0.0)
    dx = tf.exp(x - top[:, None]) * push[:, None] - pull
    return scores, tf.cast(dx * soft_cap_slope(x, cap) if cap else dx, raw.dtype)
