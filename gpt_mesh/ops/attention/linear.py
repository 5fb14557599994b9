"""Linear attention (Katharopoulos et al., 2020), a chunk of positions at a time.

Inside a chunk, queries meet keys. Of all earlier chunks they meet only the sum of keys times
values, so time and memory grow with the context and not its square.
"""

from collections.abc import Mapping

from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.attention.blockwise import seen_before
from gpt_mesh.ops.operation import Cost, slice_size, spec_of
from gpt_mesh.ops.rename import rename
from gpt_mesh.ops.slicewise import Slicewise

_CHUNK = 128
_EPSILON, _TINY = 1e-6, 1e-30


def linear_attention(
    q: mtf.Tensor,
    k: mtf.Tensor,
    v: mtf.Tensor,
    positions: mtf.Tensor,
    *,
    in_order: bool,
    causal: bool = True,
    bounds: Mapping[str, mtf.Tensor] | None = None,
) -> mtf.Tensor:
    """A key's weight is softmax(q) . exp(k), over the sum of those. The arguments are those of `attention`."""
    # A running sum needs the whole sequence, so it goes by names that no layout splits.
    q, *where = (rename(x, "sequence", "all_queries") for x in (q, positions, *(bounds or {}).values()))
    k, v = (rename(x, "memory_length", "all_keys") for x in (k, v))
    function = (
        (_chunked if in_order and "prefixes" not in (bounds or {}) else _direct) if causal else _both_ways
    )
    y = _LinearAttention(function, [q, k, v, *where], [spec_of(q)]).outputs[0]
    return rename(y, "all_queries", "sequence")


class _LinearAttention(Slicewise):
    def cost(self, layout: Layout) -> Cost:
        q = self.inputs[0].shape.dims
        rows, chunk, features = slice_size(layout, q[:-1]), min(_CHUNK, q[3].size), q[-1].size
        held = 4 * rows * (2 * chunk + 6 * features)
        return Cost(flops=4 * rows * features * (chunk + features), workspace=held, touched=2 * held)


def _features(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor) -> list[tf.Tensor]:
    """In float32, for the range of exp. A last column of ones in v collects the weights' sum."""
    q, k, v = (tf.cast(x, tf.float32) for x in (q, k, v))
    return [tf.nn.softmax(q), tf.exp(k), tf.concat([v, tf.ones_like(v[..., :1])], -1)]


def _normalized(sums: tf.Tensor, dtype: tf.DType) -> list[tf.Tensor]:
    values, total = tf.split(sums, [sums.shape[-1] - 1, 1], -1)
    return [tf.cast(values / (total + _EPSILON), dtype)]


def _direct(
    q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, positions: tf.Tensor, *bounds: tf.Tensor
) -> list[tf.Tensor]:
    """For a few queries at any positions, as in sampling, or for texts that share their start."""
    dtype, where = q.dtype, dict(zip(("starts", "origins", "prefixes"), bounds, strict=False))
    seen = seen_before(positions[:, None, None, :, None], where | {"keys": tf.range(k.shape[2])}, None)
    q, k, v = _features(q, k, v)
    weights = tf.where(seen, tf.einsum("bhgqf,bhkf->bhgqk", q, k), 0.0)
    return _normalized(tf.einsum("bhgqk,bhkv->bhgqv", weights, v), dtype)


def _chunked(
    q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, positions: tf.Tensor, starts: tf.Tensor | None = None
) -> list[tf.Tensor]:
    starts = tf.zeros_like(positions) if starts is None else starts
    queries, keys, values = _features(q, k, v)
    return _normalized(_running_sums(queries, keys, values, starts), q.dtype)


def _both_ways(
    q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, positions: tf.Tensor, starts: tf.Tensor | None = None
) -> list[tf.Tensor]:
    """gpt-neo's form (Shen et al., 2021): a key's weight is softmax(q) . k's softmax over its document."""
    dtype = q.dtype
    q, k, v = (tf.cast(x, tf.float32) for x in (q, k, v))
    q, k = tf.nn.softmax(q), tf.exp(k - tf.stop_gradient(tf.reduce_max(k, 2, keepdims=True)))
    if starts is None:
        state = tf.einsum("bhkf,bhkv->bhfv", k / tf.reduce_sum(k, 2, keepdims=True), v)
        return [tf.cast(tf.einsum("bhgqf,bhfv->bhgqv", q, state), dtype)]
    ones = tf.ones_like(k[..., :1])
    totals = _document_sums(ones[:, :, None], ones, k, starts)
    return [tf.cast(_document_sums(q / tf.maximum(totals, _TINY), k, v, starts), dtype)]


def _document_sums(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    """For each query, the sum of (q . k) v over its document: from each end up to itself, which is counted twice."""
    # Read backwards, a document starts after all the tokens of later ones.
    mirrored = starts.shape[1] - tf.searchsorted(starts, starts, "right")
    later = _running_sums(
        tf.reverse(q, [3]), tf.reverse(k, [2]), tf.reverse(v, [2]), tf.reverse(mirrored, [1])
    )
    own = tf.reduce_sum(q * tf.expand_dims(k, 2), -1, keepdims=True) * tf.expand_dims(v, 2)
    return _running_sums(q, k, v, starts) + tf.reverse(later, [3]) - own


def _running_sums(q: tf.Tensor, k: tf.Tensor, v: tf.Tensor, starts: tf.Tensor) -> tf.Tensor:
    """For each query, the sum of (q . k) v over the keys from its start up to itself."""
    length = q.shape[3]
    size = min(_CHUNK, length)
    count = -(-length // size)

    def cut(x: tf.Tensor, along: int) -> tf.Tensor:
        padding = [(0, count * size - length if axis == along else 0) for axis in range(x.shape.rank)]
        return tf.reshape(tf.pad(x, padding), [*x.shape[:along], count, size, *x.shape[along + 1 :]])

    q, k, v = (cut(x, x.shape.rank - 2) for x in (q, k, v))
    starts = cut(starts, 1)  # [batch, chunk, position]
    index = tf.reshape(tf.range(count * size), [count, size])
    seen = (index[:, None, :] <= index[:, :, None]) & (index[:, None, :] >= starts[..., None])
    weights = tf.where(seen[:, None, None], tf.einsum("bhgnqf,bhnkf->bhgnqk", q, k), 0.0)
    sums = tf.einsum("bhgnqk,bhnkv->bhgnqv", weights, v)
    if count > 1:
        # A chunk passes on the keys of its last document, to the later chunks that begin inside that document.
        passed = tf.where((index >= starts[:, :, -1:])[:, None, :, :, None], k, 0.0)
        reaches = tf.equal(starts[:, :, :1], starts[:, None, :, -1]) & (index[:, 0] < index[:, :1])
        states = tf.einsum(
            "bnm,bhmfv->bhnfv", tf.cast(reaches, tf.float32), tf.einsum("bhmkf,bhmkv->bhmfv", passed, v)
        )
        continuing = tf.where((starts < index[:, :1])[:, None, None, :, :, None], q, 0.0)
        sums += tf.einsum("bhgnqf,bhnfv->bhgnqv", continuing, states)
    return tf.reshape(sums, [*q.shape[:3], count * size, -1])[:, :, :, :length]
