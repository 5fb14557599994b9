"""Causal softmax attention, a block of queries at a time, so that memory grows with the context and not its square.

The backward pass recomputes the weights from each query's log-sum-exp. Devices that hold
different keys of the same queries combine their results through that number too.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.forms import Form, current_form, fused
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops import random
from gpt_mesh.ops.operation import Cost, Operation, slice_bytes, slice_size, spec_of, sum_traffic

_MASKED = -1e30
_NEVER = 2**30  # The position of a key that no query sees. Learned keys have negative ones, which all see.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 256, 1024
_MOST_SHAPES = 8  # Each length of keys is another kernel to compile, so lengths are rounded up to a few.


@dataclass(frozen=True)
class _Options:
    scale: float
    window: int | None
    rate: float
    in_order: bool


def attention(
    q: mtf.Tensor,
    k: mtf.Tensor,
    v: mtf.Tensor,
    positions: mtf.Tensor,
    *,
    scale: float,
    in_order: bool,
    window: int | None = None,
    starts: mtf.Tensor | None = None,
    learned: tuple[mtf.Tensor, mtf.Tensor] | None = None,
    dropout: tuple[float, mtf.Tensor, mtf.Tensor] | None = None,
) -> mtf.Tensor:
    """q is [batch, heads, group, sequence, features]; k and v are [batch, heads, memory_length, features].

    A query sees the keys from `starts` to `positions` (both [batch, sequence]), at most `window` of
    them, and all `learned` ones [heads, slots, features]. `in_order` promises that query i is at
    position i, which lets masked blocks be skipped. `dropout` is the rate, the key and the global rows.
    """
    tensors = {"q": q, "k": k, "v": v, "positions": positions}
    if starts is not None:
        tensors["starts"] = starts
    if learned:
        tensors["learned_k"], tensors["learned_v"] = learned
    if dropout:
        _, tensors["key"], tensors["rows"] = dropout
    return _Attention(tensors, _Options(scale, window, dropout[0] if dropout else 0.0, in_order)).outputs[0]


class _Attention(Operation):
    def __init__(self, tensors: dict[str, mtf.Tensor], options: _Options) -> None:
        q = tensors["q"]
        super().__init__(list(tensors.values()), [spec_of(q), (q.shape.dims[:-1], tf.float32)])
        self.tensors, self.options = tensors, options
        self._sequence, self._memory = q.shape[3], tensors["k"].shape[2]
        self.slots = tensors["learned_k"].shape[1].size if "learned_k" in tensors else 0

    def summed_over(self, layout: Layout, output: mtf.Tensor) -> Axes:
        return ()

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        out, log_sum = _shared(_forward, self.options, self.blocks(device.layout))(
            *self.operands(device, slices)
        )
        if axes := device.layout.axes_of(self._memory.name):
            top = device.max(log_sum, axes)
            share = tf.exp(log_sum - top)[..., None]
            both = device.sum(tf.concat([tf.cast(out, tf.float32) * share, share], -1), axes)
            out, log_sum = (
                tf.cast(both[..., :-1] / both[..., -1:], out.dtype),
                top + tf.math.log(both[..., -1]),
            )
        return [out, log_sum]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        gradients = iter(_AttentionGradient(self, grad_ys[0]).outputs)
        return [next(gradients) if x.dtype.is_floating else None for x in self.inputs]

    def operands(
        self, device: Device, slices: Any
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        """q, k and v, the learned keys first, and the coordinates that masks and dropout depend on."""
        given = dict(zip(self.tensors, slices, strict=True))
        q, k, v = given["q"], given["k"], given["v"]
        where = {name: x for name, x in given.items() if not x.dtype.is_floating}
        where["keys"] = device.coordinates(self._memory)
        if self.options.rate:
            where["heads"] = device.coordinates(self.tensors["q"].shape[1])
        if self.slots:
            k, v = (
                tf.concat([tf.broadcast_to(given[name], [x.shape[0], *given[name].shape]), x], 2)
                for name, x in (("learned_k", k), ("learned_v", v))
            )
            # Among devices that split the keys, only the first counts the learned ones.
            is_first = tf.equal(device.index(device.layout.axes_of(self._memory.name)), 0)
            where["keys"] = tf.concat(
                [tf.where(is_first, tf.range(-self.slots, 0), _NEVER), where["keys"]], 0
            )
        return q, k, v, where

    def blocks(self, layout: Layout, size: int | None = None) -> tuple[tuple[int, int, int, int], ...]:
        """The first and last query of each block, and of the keys that it may see."""
        queries, keys = slice_size(layout, [self._sequence]), slice_size(layout, [self._memory])
        size = size or (_CPU_BLOCK if current_form() is Form.KERNELS else _ACCELERATOR_BLOCK)
        skips = self.options.in_order and not layout.axes_of(self._sequence.name, self._memory.name)
        unit = max(size, -(-keys // _MOST_SHAPES))
        blocks = []
        for start in range(0, queries, size):
            stop = min(start + size, queries)
            first, last = 0, min(keys, stop + -stop % unit) if skips else keys
            if skips and self.options.window and not self.slots:
                reach = self.options.window - 1
                first, last = max(0, start - reach - -reach % 16), stop
            blocks.append((start, stop, first, last + self.slots))
        return tuple(blocks)

    def cost(self, layout: Layout, matmuls: int = 2) -> Cost:
        q = self.tensors["q"]
        areas = [
            (stop - start) * (last - first) for start, stop, first, last in self.blocks(layout, _CPU_BLOCK)
        ]
        rows, parts = slice_size(layout, q.shape.dims[:3]), layout.parts(self._memory.name)
        combines = matmuls == 2 and parts > 1
        return Cost(
            flops=2 * matmuls * rows * sum(areas) * q.shape[-1].size,
            workspace=rows * max(areas) * (matmuls * q.dtype.size + 4),
            touched=rows * sum(areas) * 2 * (matmuls * q.dtype.size + 4),
            traffic=sum_traffic(slice_bytes(layout, q), parts) * combines,
            collectives=2 * combines,
        )


class _AttentionGradient(Operation):
    def __init__(self, forward: _Attention, dy: mtf.Tensor) -> None:
        specs = [spec_of(x) for x in forward.inputs if x.dtype.is_floating]
        super().__init__([dy, *forward.outputs, *forward.inputs], specs)
        self._forward = forward

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        forward, slots = self._forward, self._forward.slots
        backward = _shared(_backward, forward.options, forward.blocks(device.layout))
        dq, dk, dv = backward(*forward.operands(device, slices[3:]), *slices[:3])
        if not slots:
            return [dq, dk, dv]
        return [
            dq,
            dk[:, :, slots:],
            dv[:, :, slots:],
            *(tf.reduce_sum(x[:, :, :slots], 0) for x in (dk, dv)),
        ]

    def cost(self, layout: Layout) -> Cost:
        return self._forward.cost(layout, matmuls=5)


def _shared(direction: Callable[..., Any], options: _Options, blocks: tuple) -> Callable[..., Any]:
    if current_form() is Form.KERNELS:
        return _traced_once(direction, options, blocks)
    return functools.partial(direction, options, blocks)


@functools.cache
def _traced_once(direction: Callable[..., Any], options: _Options, blocks: tuple) -> Callable[..., Any]:
    return tf.function(lambda *tensors: direction(options, blocks, *tensors), autograph=False)


def _forward(options: _Options, blocks: tuple, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, where: dict) -> Any:
    outs: list[tf.Tensor] = []
    log_sums = []
    for start, stop, first, last in blocks:
        with tf.control_dependencies(outs[-1:]):
            scores = tf.matmul(_queries(q, start, stop), _cut(k, 2, first, last), transpose_b=True)
            weights, log_sum = _softmax(scores, _cut_where(where, start, stop, first, last), options)
            outs.append(_ungrouped(tf.matmul(weights, _cut(v, 2, first, last)), q.shape[2]))
            log_sums.append(log_sum)
    return tf.concat(outs, 3), tf.concat(log_sums, 3)


def _backward(
    options: _Options,
    blocks: tuple,
    q: tf.Tensor,
    k: tf.Tensor,
    v: tf.Tensor,
    where: dict,
    *results: tf.Tensor,
) -> Any:
    dy, out, log_sum = results
    expected = _row_dot(dy, out)
    dqs: list[tf.Tensor] = []
    totals: list[tf.Tensor] = []
    for start, stop, first, last in blocks:
        with tf.control_dependencies(dqs[-1:] + totals):
            queries, d_out, keys = (
                _queries(q, start, stop),
                _queries(dy, start, stop),
                _cut(k, 2, first, last),
            )
            weights, d_scores = _softmax_gradient(
                tf.matmul(queries, keys, transpose_b=True),
                tf.matmul(d_out, _cut(v, 2, first, last), transpose_b=True),
                _cut(log_sum, 3, start, stop),
                _cut(expected, 3, start, stop),
                _cut_where(where, start, stop, first, last),
                options,
            )
            dqs.append(_ungrouped(tf.matmul(d_scores, keys), q.shape[2]))
            parts = [
                tf.matmul(d_scores, queries, transpose_a=True),
                tf.matmul(weights, d_out, transpose_a=True),
            ]
            if len(blocks) == 1 and last - first == k.shape[2]:
                return dqs[0], *parts
            totals = totals or [tf.zeros(k.shape), tf.zeros(k.shape)]
            totals = [_add_at(total, part, first) for total, part in zip(totals, parts, strict=True)]
    return tf.concat(dqs, 3), *(tf.cast(total, k.dtype) for total in totals)


def _cut(x: tf.Tensor, along: int, start: int, stop: int) -> tf.Tensor:
    if stop - start == x.shape[along]:
        return x
    rest = x.shape.rank - along - 1
    return tf.slice(
        x, [0] * along + [start] + [0] * rest, [*x.shape[:along], stop - start, *x.shape[along + 1 :]]
    )


def _cut_where(
    where: dict[str, tf.Tensor], start: int, stop: int, first: int, last: int
) -> dict[str, tf.Tensor]:
    queries = {name: _cut(x, 1, start, stop) for name, x in where.items() if name in ("positions", "starts")}
    return where | queries | {"keys": _cut(where["keys"], 0, first, last)}


def _queries(x: tf.Tensor, start: int, stop: int) -> tf.Tensor:
    """A block of queries, with all those that share a key head as rows of one matrix."""
    return tf.reshape(_cut(x, 3, start, stop), [*x.shape[:2], -1, x.shape[-1]])


def _ungrouped(x: tf.Tensor, group: int) -> tf.Tensor:
    return tf.reshape(x, [*x.shape[:2], group, -1, x.shape[-1]])


def _masked(scores: tf.Tensor, where: dict[str, tf.Tensor], options: _Options) -> tuple[tf.Tensor, Any]:
    """Scores as [batch, heads, group, queries, keys] with unseen keys masked, and dropout's factor."""
    positions, keys = where["positions"][:, None, None, :, None], where["keys"]
    scores = _ungrouped(tf.cast(scores, tf.float32), scores.shape[2] // positions.shape[3]) * options.scale
    seen = keys <= positions
    if options.window:
        seen &= (keys > positions - options.window) | (keys < 0)
    if "starts" in where:
        seen &= (keys >= where["starts"][:, None, None, :, None]) | (keys < 0)
    keep = 1.0
    if options.rate:
        rows, heads = tf.reshape(where["rows"], [-1, 1, 1, 1, 1]), tf.reshape(where["heads"], [-1, 1, 1, 1])
        members = tf.reshape(tf.range(scores.shape[2]), [-1, 1, 1])
        keep = random.keep_scale(options.rate, where["key"], rows, heads, members, positions, keys)
    return tf.where(seen, scores, _MASKED), keep


@fused
def _softmax(
    scores: tf.Tensor, where: dict[str, tf.Tensor], options: _Options
) -> tuple[tf.Tensor, tf.Tensor]:
    x, keep = _masked(scores, where, options)
    top = tf.reduce_max(x, -1, keepdims=True)
    powers = tf.exp(x - top)
    total = tf.reduce_sum(powers, -1, keepdims=True)
    weights = tf.cast(powers * (1.0 / total) * keep, scores.dtype)
    return tf.reshape(weights, scores.shape), (top + tf.math.log(total))[..., 0]


@fused
def _softmax_gradient(
    scores: tf.Tensor,
    d_weights: tf.Tensor,
    log_sum: tf.Tensor,
    expected: tf.Tensor,
    where: dict,
    options: _Options,
) -> list[tf.Tensor]:
    x, keep = _masked(scores, where, options)
    weights = tf.exp(x - log_sum[..., None])
    d_weights = tf.reshape(tf.cast(d_weights, tf.float32), x.shape) * keep
    d_scores = weights * (d_weights - expected[..., None]) * options.scale
    return [tf.reshape(tf.cast(y, scores.dtype), scores.shape) for y in (weights * keep, d_scores)]


@fused
def _row_dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(a, tf.float32) * tf.cast(b, tf.float32), -1)


@fused
def _add_at(total: tf.Tensor, part: tf.Tensor, first: int) -> tf.Tensor:
    after = total.shape[2] - first - part.shape[2]
    return total + tf.pad(tf.cast(part, tf.float32), [(0, 0), (0, 0), (first, after), (0, 0)])
