"""Attention on one device's slices, a block of queries at a time, so that memory is linear in the context.

The backward pass recomputes the weights from each query's log-sum-exp.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt_mesh.mesh import traces
from gpt_mesh.mesh.jit import JitMode, barrier, current_gpu, current_mode, fused, lightly_fused, makes_kernels
from gpt_mesh.mesh.shim import tf
from gpt_mesh.ops import random
from gpt_mesh.ops.elementwise import soft_cap_slope, soft_capped

_MASKED = -1e30
NEVER = 2**30  # The position of a key that no query sees. Learned keys have negative ones, which all see.
_OF_QUERIES = ("positions", "starts", "origins", "prefixes")
CPU_BLOCK, _ACCELERATOR_BLOCK = 128, 1024
_MOST_SHAPES = 8  # Each length of keys is another kernel to compile, so lengths are rounded up to a few.


class Block(NamedTuple):
    """The queries from `start` to `stop`, and the keys from `first` to `last` that they may see."""

    start: int
    stop: int
    first: int
    last: int


Blocks = tuple[Block, ...]


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None
    rate: float
    in_order: bool
    softcap: float | None = None
    causal: bool = True


def blocks_of(
    options: AttentionOptions, queries: int, keys: int, slots: int, skips: bool, size: int | None
) -> Blocks:
    """Cuts the queries into blocks. `skips` if query i and key i are at position i. `slots` are learned keys."""
    size = size or (CPU_BLOCK if current_mode() is JitMode.KERNELS else _ACCELERATOR_BLOCK)
    unit = max(size, -(-keys // _MOST_SHAPES))
    blocks = []
    for start in range(0, queries, size):
        stop = min(start + size, queries)
        first, last = 0, min(keys, stop + -stop % unit) if skips and options.causal else keys
        if skips and options.window and not slots:
            reach = options.window - 1
            first, last = max(0, start - reach - -reach % 16), stop
            if not options.causal:
                last = min(keys, stop + options.window + -options.window % 16)
        blocks.append(Block(start, stop, first, last + slots))
    return tuple(blocks)


def forward(options: AttentionOptions, blocks: Blocks, *operands: Any) -> list[tf.Tensor]:
    """From q, k, v and their coordinates, the output and each query's log-sum-exp."""
    reads_cache = not options.in_order and blocks[-1].stop == 1 and makes_kernels()
    return _shared(_forward_one if reads_cache else _forward, options, blocks)(*operands)


def backward(options: AttentionOptions, blocks: Blocks, *operands: Any) -> list[tf.Tensor]:
    """From the same, the output's gradient and the two results, the gradients of q, k and v."""
    return _shared(_backward, options, blocks)(*operands)


def _shared(direction: Callable[..., Any], options: AttentionOptions, blocks: Blocks) -> Callable[..., Any]:
    if makes_kernels():
        return _traced_once(direction, options, blocks)
    return functools.partial(direction, options, blocks)


@functools.cache
def _traced_once(
    direction: Callable[..., Any], options: AttentionOptions, blocks: Blocks
) -> Callable[..., Any]:
    return traces.shared(lambda *tensors: direction(options, blocks, *tensors))


def _forward(
    options: AttentionOptions, blocks: Blocks, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, where: dict
) -> Any:
    outs: list[tf.Tensor] = []
    log_sums = []
    for start, stop, first, last in blocks:
        k, *outs = _in_turn([k, *outs])
        with tf.control_dependencies(outs[-1:]):
            scores = tf.matmul(_queries(q, start, stop), _cut(k, 2, first, last), transpose_b=True)
            weights, log_sum = _softmax(scores, _cut_where(where, start, stop, first, last), options)
            outs.append(_ungrouped(tf.matmul(weights, _cut(v, 2, first, last)), q.shape[2]))
            log_sums.append(log_sum)
    return tf.concat(outs, 3), tf.concat(log_sums, 3)


def _forward_one(
    options: AttentionOptions, _: Blocks, q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, where: dict
) -> Any:
    """The forward pass for one query a row. It skips the cache's unused end, since reading is most of the work."""
    length = k.shape[2]
    used = (
        tf.reduce_max(tf.where(where["keys"] <= tf.reduce_max(where["positions"]), tf.range(length), 0)) + 1
    )
    # A slice is a copy, which pays only while it is short. Rounded, since oneDNN keeps code for each length.
    used = tf.where(3 * used > length, length, tf.minimum(used + -used % 16, length))
    scores = tf.matmul(_queries(q, 0, 1), k[:, :, :used], transpose_b=True)
    scores = tf.pad(scores, [(0, 0), (0, 0), (0, 0), (0, length - used)])
    weights, log_sum = _softmax(tf.ensure_shape(scores, [*q.shape[:3], length]), where, options)
    return tf.reshape(tf.matmul(weights[..., :used], v[:, :, :used]), q.shape), log_sum


def _backward(
    options: AttentionOptions,
    blocks: Blocks,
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
        k, v, expected, *done = _in_turn([k, v, expected, *dqs, *totals])
        dqs, totals = done[: len(dqs)], done[len(dqs) :]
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


def _in_turn(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Ties a block's operands to earlier results. A GPU would otherwise hold all blocks' scores, of all layers."""
    return barrier(tensors) if current_gpu() and len(tensors) > 1 else tensors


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
    queries = {name: _cut(x, 1, start, stop) for name, x in where.items() if name in _OF_QUERIES}
    keys = {
        name: _cut(x, x.shape.rank - 1, first, last)
        for name, x in where.items()
        if name in ("keys", "key_starts")
    }
    return where | queries | keys


def _queries(x: tf.Tensor, start: int, stop: int) -> tf.Tensor:
    """A block of queries, with all those that share a key head as rows of one matrix."""
    return tf.reshape(_cut(x, 3, start, stop), [*x.shape[:2], -1, x.shape[-1]])


def _ungrouped(x: tf.Tensor, group: int) -> tf.Tensor:
    return tf.reshape(x, [*x.shape[:2], group, -1, x.shape[-1]])


def _masked(
    scores: tf.Tensor, where: dict[str, tf.Tensor], options: AttentionOptions
) -> tuple[tf.Tensor, Any]:
    """Scores as [batch, heads, group, queries, keys] with unseen keys masked, and dropout's factor."""
    positions, keys = where["positions"][:, None, None, :, None], where["keys"]
    scores = _ungrouped(tf.cast(scores, tf.float32), scores.shape[2] // positions.shape[3]) * options.scale
    scores = soft_capped(scores, options.softcap)
    seen = (seen_before if options.causal else _seen_around)(positions, where, options.window)
    keep = 1.0
    if options.rate:
        rows, heads = (
            tf.reshape(where["sequence_ids"], [-1, 1, 1, 1, 1]),
            tf.reshape(where["heads"], [-1, 1, 1, 1]),
        )
        members = tf.reshape(tf.range(scores.shape[2]), [-1, 1, 1])
        keep = random.keep_scale(options.rate, where["key"], rows, heads, members, positions, keys)
    return tf.where(seen, scores, _MASKED), keep


def seen_before(positions: tf.Tensor, where: dict[str, tf.Tensor], window: int | None) -> tf.Tensor:
    keys = placed = where["keys"]
    seen = keys <= positions
    if "prefixes" in where:
        starts, origins, prefixes = (where[name][:, None, None, :, None] for name in _OF_QUERIES[1:])
        moved = keys - prefixes + origins  # Where a shared key would stand if this text had its own copy.
        is_shared = (keys >= prefixes) & (moved < starts)
        seen, placed = seen & ((keys >= starts) | is_shared | (keys < 0)), tf.where(is_shared, moved, keys)
    elif "starts" in where:
        seen &= (keys >= where["starts"][:, None, None, :, None]) | (keys < 0)
    return seen & ((placed > positions - window) | (keys < 0)) if window else seen


def _seen_around(positions: tf.Tensor, where: dict[str, tf.Tensor], window: int | None) -> tf.Tensor:
    """A window reaches one position further ahead than back, as Mesh TensorFlow's does."""
    keys = where["keys"]
    seen = keys < NEVER
    if window:
        seen &= (keys - positions > -window) & (keys - positions <= window)
    if "starts" in where:
        seen &= tf.equal(where["key_starts"][:, None, None, None], where["starts"][:, None, None, :, None])
    return seen | (keys < 0)


@fused
def _softmax(
    scores: tf.Tensor, where: dict[str, tf.Tensor], options: AttentionOptions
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
    options: AttentionOptions,
) -> list[tf.Tensor]:
    x, keep = _masked(scores, where, options)
    weights = tf.exp(x - log_sum[..., None])
    d_weights = tf.reshape(tf.cast(d_weights, tf.float32), x.shape) * keep
    d_scores = weights * (d_weights - expected[..., None]) * options.scale
    if options.softcap:
        d_scores *= soft_cap_slope(x, options.softcap)
    return [tf.reshape(tf.cast(y, scores.dtype), scores.shape) for y in (weights * keep, d_scores)]


@lightly_fused
def _row_dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(tf.cast(a, tf.float32) * tf.cast(b, tf.float32), -1)


@fused
def _add_at(total: tf.Tensor, part: tf.Tensor, first: int) -> tf.Tensor:
    after = total.shape[2] - first - part.shape[2]
    return total + tf.pad(tf.cast(part, tf.float32), [(0, 0), (0, 0), (first, after), (0, 0)])
