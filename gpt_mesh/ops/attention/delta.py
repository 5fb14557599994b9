"""The gated delta rule after a short convolution: a chunk of tokens at a time, or in sampling one token.

Each value head has a matrix S. A token decays it, corrects it so that its key gives its value, and reads it:

    S = exp(decay) S;    u = strength (v - k S);    S += k^T u;    y = q S

A token goes on from its parent: the one before it, none at the start of a text, or the end of a shared prompt. Within
a chunk, all u solve one triangular system. Only S passes between chunks, and beside it the S after a shared prompt.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh.jit import current_gpu, fused
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.operation import Cost, slice_size, spec_of
from gpt_mesh.ops.rename import rename
from gpt_mesh.ops.scatter import segment_sum
from gpt_mesh.ops.slicewise import Slicewise

CHUNK = 64
_EPSILON = 1e-6

_Where = dict[str, tf.Tensor]


def delta_rule(
    inputs: Sequence[mtf.Tensor],
    filters: Sequence[mtf.Tensor],
    decay: mtf.Tensor,
    strength: mtf.Tensor,
    where: Mapping[str, mtf.Tensor],
    lengths: mtf.Tensor | None,
    recall: Callable[[list[mtf.Dimension]], mtf.Tensor | None] | None,
) -> tuple[mtf.Tensor, mtf.Tensor]:
    """The output, like the values, and the state after `lengths` tokens: S and the convolution's last inputs.

    `inputs` are queries and keys [batch, sequence, heads, features], and values, which have a `group` before their
    features. `where` has the positions and the bounds of `Tokens`. `recall` gives the state that they go on from.
    """
    batch, _, heads, group, features = inputs[2].shape.dims
    size = features.size * (group.size * features.size + filters[0].shape[0].size * (group.size + 2))
    dims = [batch, heads, mtf.Dimension("one", 1), mtf.Dimension("state", size)]
    named = {**where, "lengths": lengths, "state": recall(dims) if recall else None}
    named = {name: x for name, x in named.items() if x is not None}
    whole = [
        rename(x, "sequence", "all_queries") if "sequence" in x.shape.dimension_names else x
        for x in (*inputs, *filters, decay, strength, *named.values())
    ]
    function = functools.partial(_of_slices, list(named))
    y, state = _DeltaRule(function, whole, [spec_of(whole[2]), (dims, tf.float32)]).outputs
    return rename(y, "all_queries", "sequence"), state


class _DeltaRule(Slicewise):
    def cost(self, layout: Layout) -> Cost:
        values = self.inputs[2].shape.dims
        rows, chunk, features = slice_size(layout, values[:-1]), min(CHUNK, values[1].size), values[-1].size
        held = 4 * rows * (4 * chunk + 14 * features + 4 * features**2 // chunk)
        return Cost(flops=2 * rows * features * (4 * chunk + 5 * features), workspace=held, touched=2 * held)


def _of_slices(names: list[str], *slices: tf.Tensor) -> list[tf.Tensor]:
    """From here on, queries and keys are the first two of each head's group, and places count from the first token."""
    x, filters = (
        tf.cast(tf.concat([q[..., None, :], k[..., None, :], v], -2), tf.float32)
        for q, k, v in (slices[:3], slices[3:6])
    )
    given = dict(zip(names, slices[8:], strict=True))
    (batch, length, heads, _, features), group, first = x.shape, x.shape[3] - 2, given["positions"][:, :1]
    where = {"starts": given.get("starts", tf.zeros_like(given["positions"])) - first}
    where["lengths"] = (
        given["lengths"][:, None] - first if "lengths" in given else tf.fill([batch, 1], length)
    )
    if "prefixes" in given:
        where |= {"prefixes": given["prefixes"], "shared": given["starts"] - given["origins"]}
    shapes = [batch, heads, group, features, features], [batch, heads, filters.shape[0], group + 2, features]
    if "state" in given:
        parts = tf.split(given["state"], [group * features**2, -1], -1)
        matrices, recent = (tf.reshape(part, shape) for part, shape in zip(parts, shapes, strict=True))
    else:
        matrices, recent = map(tf.zeros, shapes)
    advance = _one_token if length == 1 and "prefixes" not in where else _many_tokens
    y, *state = advance(x, filters, slices[6], slices[7], where, matrices, recent)
    return [tf.cast(y, slices[2].dtype), tf.concat([tf.reshape(s, [batch, heads, 1, -1]) for s in state], -1)]


def _activated(mixed: tf.Tensor) -> list[tf.Tensor]:
    q, k, v = tf.split(mixed * tf.sigmoid(mixed), [1, 1, mixed.shape[-2] - 2], -2)
    q, k = (x * tf.math.rsqrt(tf.reduce_sum(tf.square(x), -1, keepdims=True) + _EPSILON) for x in (q, k))
    return [q * mixed.shape[-1] ** -0.5, k, v]


@fused
def _one_token(
    x: tf.Tensor,
    filters: tf.Tensor,
    decay: tf.Tensor,
    strength: tf.Tensor,
    where: _Where,
    matrices: tf.Tensor,
    recent: tf.Tensor,
) -> list[tf.Tensor]:
    """A token that the state has already gives its output again, and changes nothing."""
    start, length = (tf.reshape(where[name], [-1, 1, 1, 1, 1]) for name in ("starts", "lengths"))
    recent = tf.where(length > 0, tf.concat([recent[:, :, 1:], x[:, 0, :, None]], 2), recent)
    places = tf.range(1 - filters.shape[0], 1)[:, None, None]
    mixed = tf.where(places >= start, recent, 0.0) * tf.transpose(filters, [1, 0, 2, 3])
    q, k, v = _activated(tf.reduce_sum(mixed, 2))
    decayed = tf.where(start < 0, matrices, 0.0) * tf.exp(decay[:, 0, :, :, None, None])
    u = strength[:, 0, :, :, None] * (v - tf.reduce_sum(k[..., None] * decayed, -2))
    matrices = tf.where(length > 0, decayed + k[..., None] * u[..., None, :], matrices)
    return [tf.reduce_sum(q[..., None] * matrices, -2)[:, None], matrices, recent]


def _many_tokens(
    x: tf.Tensor,
    filters: tf.Tensor,
    decay: tf.Tensor,
    strength: tf.Tensor,
    where: _Where,
    matrices: tf.Tensor,
    recent: tf.Tensor,
) -> list[tf.Tensor]:
    (batch, length, heads, group), features, taps = decay.shape, x.shape[-1], filters.shape[0]
    size = min(CHUNK, length)
    count = -(-length // size)

    def cut(x: tf.Tensor) -> tf.Tensor:
        """From [batch, length, ...] to [chunks, batch, value heads or 1, size, features or 1]."""
        x = tf.reshape(x, [batch, length, -1, x.shape[-1] if x.shape.rank == 5 else 1])
        x = tf.pad(x, [(0, 0), (0, count * size - length), (0, 0), (0, 0)])
        return tf.transpose(tf.reshape(x, [batch, count, size, *x.shape[2:]]), [1, 0, 3, 2, 4])

    history = tf.concat([tf.transpose(recent, [0, 2, 1, 3, 4]), x], 1)
    q, k, v = _activated(
        tf.add_n([_earlier(history, taps, back, where) * filters[-1 - back] for back in range(taps)])
    )
    operands = map(cut, [tf.broadcast_to(q, v.shape), tf.broadcast_to(k, v.shape), v, decay, strength])
    y, matrices = _chunks(
        *operands, *_lineage(where, cut), tf.reshape(matrices, [batch, -1, features, features])
    )
    y = tf.reshape(tf.transpose(y, [1, 0, 3, 2, 4]), [batch, count * size, heads, group, features])
    last = tf.clip_by_value(where["lengths"], 0, length) + tf.range(taps)
    return [y[:, :length], matrices, tf.transpose(tf.gather(history, last, batch_dims=1), [0, 2, 1, 3, 4])]


def _earlier(history: tf.Tensor, taps: int, back: int, where: _Where) -> tf.Tensor:
    """For each token, the input of its ancestor so many tokens back, or zeros."""
    starts, length = where["starts"], history.shape[1] - taps
    places = tf.range(length) - back
    if "shared" not in where or not back:
        found, exists = history[:, taps - back :][:, :length], places >= starts
    else:
        exists = places >= starts - where["shared"]
        places = tf.where(places >= starts, places, where["prefixes"] + where["shared"] + places - starts)
        rows = tf.range(history.shape[0])[:, None] * history.shape[1] + taps + places
        found = _rows(tf.reshape(history, [history.shape[0] * history.shape[1], -1]), tf.reshape(rows, [-1]))
        found = tf.reshape(found, [-1, length, *history.shape[2:]])
    return tf.where(exists[:, :, None, None, None], found, 0.0)


def _rows(x: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
    """A gather, whose gradient repeats its bits on a GPU too."""
    summed = segment_sum if current_gpu() else tf.math.unsorted_segment_sum
    return tf.custom_gradient(lambda x: (tf.gather(x, rows), lambda dy: summed(dy, rows, x.shape[0])))(x)


def _lineage(where: _Where, cut: Callable[[tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
    """Three masks, each [chunks, batch, 1, size, ...].

    They say which tokens of its chunk are a token's ancestors or itself, which of the incoming states it goes on from,
    and which of the outgoing states are those after it.
    """
    starts = cut(where["starts"])
    count, _, _, size, _ = starts.shape
    own = tf.reshape(tf.range(count * size), [count, 1, 1, size, 1])
    others, first = tf.linalg.matrix_transpose(own), own[..., :1, :]
    seen, goes_on = others >= starts, starts < first
    last = tf.equal(own, tf.minimum(first + size, where["lengths"][:, :, None, None]) - 1)
    if "shared" not in where:
        return [seen & (others <= own), goes_on, last]
    prefixes, shared = cut(where["prefixes"]), cut(where["shared"])
    fork = prefixes + shared - 1
    seen |= (others >= prefixes) & (others <= fork)
    reaches_back = ~goes_on & (shared > 0) & (prefixes < first)
    # A chunk hands on the state after the prompt that the next reply in a later chunk shares.
    nearest = tf.reduce_min(tf.where(shared > 0, fork, count * size), 3, keepdims=True)
    is_later = tf.reshape(tf.range(count)[:, None] < tf.range(count), [count, count, 1, 1, 1, 1])
    wanted = tf.reduce_min(tf.where(is_later, nearest[None], count * size), 1)
    sources = tf.concat([goes_on | (reaches_back & (fork >= first)), reaches_back & (fork < first)], -1)
    return [seen & (others <= own), sources, tf.concat([last, tf.equal(own, wanted)], -1)]


def _chunks(*operands: tf.Tensor) -> list[tf.Tensor]:
    """The outputs, and the last S. Where there are two states, they are stacked as one of twice the height."""
    q, k, v, decay, strength, seen, sources, kept, first = operands
    sources, kept, features = tf.cast(sources, tf.float32), tf.cast(kept, tf.float32), k.shape[-1]

    def side_by_side(factors: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        return tf.concat([one * x for one in tf.split(factors, factors.shape[-1], -1)], -1)

    totals = tf.reduce_sum(tf.where(seen, tf.linalg.matrix_transpose(decay), 0.0), -1, keepdims=True)
    between = tf.exp(tf.where(seen, totals - tf.linalg.matrix_transpose(totals), tf.float32.min))
    incoming, diagonal = sources * tf.exp(totals), tf.eye(k.shape[-2])
    system = diagonal + (1 - diagonal) * strength * between * tf.matmul(k, k, transpose_b=True)
    solved = tf.linalg.triangular_solve(system, strength * tf.concat([v, side_by_side(incoming, k)], -1))
    fresh, recalled = solved[..., :features], solved[..., features:]  # u is fresh - recalled S.

    written = side_by_side(tf.matmul(between, kept, transpose_a=True), k)
    unchanged = tf.linalg.diag(1 - tf.reduce_sum(kept, -2))
    carried = tf.matmul(kept, incoming, transpose_a=True) + unchanged
    carried = carried[..., None, :, None] * tf.eye(features)[:, None]
    carried = tf.reshape(carried, [*k.shape[:3], written.shape[-1], -1])
    states, last = _recurrence(
        carried - tf.matmul(written, recalled, transpose_a=True),
        tf.matmul(written, fresh, transpose_a=True),
        tf.pad(first, [(0, 0), (0, 0), (0, written.shape[-1] - features), (0, 0)]),
    )
    y = side_by_side(incoming, q) @ states + (between * tf.matmul(q, k, transpose_b=True)) @ (
        fresh - recalled @ states
    )
    return [y, last[..., :features, :]]


@tf.custom_gradient
def _recurrence(a: tf.Tensor, b: tf.Tensor, first: tf.Tensor) -> Any:
    """S = a S + b, chunk by chunk. Gives each chunk's incoming S, and the last one's outgoing."""
    after = tf.scan(lambda state, x: x[0] @ state + x[1], (a, b), first, parallel_iterations=1)
    before = tf.concat([first[None], after[:-1]], 0)

    def gradient(d_before: tf.Tensor, d_last: tf.Tensor) -> list[tf.Tensor]:
        steps = tf.linalg.matrix_transpose(a), d_before
        totals = tf.scan(lambda d, x: x[0] @ d + x[1], steps, d_last, parallel_iterations=1, reverse=True)
        d_after = tf.concat([totals[1:], d_last[None]], 0)
        return [tf.matmul(d_after, before, transpose_b=True), d_after, totals[0]]

    return (before, after[-1]), gradient
