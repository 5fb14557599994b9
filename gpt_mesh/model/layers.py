"""The small parts: projections, norms, the MLP and position embeddings."""

import functools
import math
from collections.abc import Callable, Sequence

from gpt_mesh import ops
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model.adapters import adapter
from gpt_mesh.model.scope import Scope
from gpt_mesh.model.variants import STD
from gpt_mesh.ops.kernel import kernel
from gpt_mesh.ops.slicewise import Slicewise


def linear(
    scope: Scope,
    inputs: Sequence[mtf.Dimension],
    outputs: Sequence[mtf.Dimension],
    std: float,
    bias: bool | None = None,
) -> ops.Projection:
    """A projection's matrix and bias, for `ops.project`. Without `bias`, the architecture decides."""
    bias = scope.variant.dense_bias if bias is None else bias
    weight = scope.matrix("weight", inputs, outputs, std)
    shift = scope.vector("bias", outputs, 0.0) if bias and scope.settings.bias else None
    return ops.Projection(weight, shift, adapter(scope, inputs, outputs))


def dense(
    scope: Scope, x: mtf.Tensor, inputs: Sequence[mtf.Dimension], outputs: Sequence[mtf.Dimension], std: float
) -> mtf.Tensor:
    return ops.project(x, [linear(scope, inputs, outputs, std)])[0]


def depth_factor(scope: Scope) -> float:
    """Shrinks each branch's first output, so that the residual stream starts the same at any depth."""
    branches = scope.settings.n_layer * scope.variant.branches_per_layer
    return branches**-0.5 if scope.settings.scale_by_depth else 1.0


def _normalize(
    scope: Scope, x: mtf.Tensor, gain_dims: list[mtf.Dimension], center: bool, bias: bool
) -> mtf.Tensor:
    offset = scope.variant.gain_offset
    gain = scope.vector("gain", gain_dims, 1.0 - offset)
    shift = scope.vector("bias", gain_dims, 0.0) if bias else None
    return ops.normalize(
        x, gain, shift, center=center, epsilon=scope.settings.norm_epsilon, dtype=scope.dtype, offset=offset
    )


def layer_norm(scope: Scope, x: mtf.Tensor) -> mtf.Tensor:
    return _normalize(scope, x, [x.shape[-1]], center=True, bias=scope.settings.bias)


def rms_norm(scope: Scope, x: mtf.Tensor) -> mtf.Tensor:
    return _normalize(scope, x, [x.shape[-1]], center=False, bias=False)


def wide_rms_norm(scope: Scope, x: mtf.Tensor) -> mtf.Tensor:
    """Over all dimensions after batch and sequence, any of which a layout may split."""
    tokens, features = x.shape.dims[:2], x.shape.dims[2:]
    (squares,) = Slicewise(_summed_squares, [x], [(tokens, tf.float32)]).outputs
    size, gain = math.prod(dim.size for dim in features), scope.vector("gain", features, 1.0)
    return kernel(_by_root_mean, x, squares, gain, size=size, epsilon=scope.settings.norm_epsilon)


def _summed_squares(x: tf.Tensor) -> list[tf.Tensor]:
    return [tf.reduce_sum(tf.square(tf.cast(x, tf.float32)), list(range(2, x.shape.rank)))]


def _by_root_mean(x: tf.Tensor, squares: tf.Tensor, gain: tf.Tensor, size: int, epsilon: float) -> tf.Tensor:
    return x * tf.math.rsqrt(squares / size + epsilon) * gain


def scale_norm(scope: Scope, x: mtf.Tensor, center: bool = False) -> mtf.Tensor:
    return _normalize(scope, x, [], center=center, bias=False)


def no_norm(scope: Scope, x: mtf.Tensor) -> mtf.Tensor:
    return x if x.dtype == scope.dtype else kernel(tf.identity, x, dtype=scope.dtype, affine=True)


NORMS: dict[str, Callable[[Scope, mtf.Tensor], mtf.Tensor]] = {
    "layer": layer_norm,
    "rms": rms_norm,
    "scale": scale_norm,
    "centered_scale": functools.partial(scale_norm, center=True),
    "none": no_norm,
}


def mlp_stds(scope: Scope, inner: mtf.Dimension) -> tuple[float, float]:
    """The spread of the first weights into a hidden layer, and out of it."""
    scales = scope.settings.scale_by_in
    std_in, std_out = (STD * dim.size**-0.5 if scales else STD for dim in (scope.dims.embd, inner))
    return std_in, std_out * depth_factor(scope)


def mlp(scope: Scope, x: mtf.Tensor) -> mtf.Tensor:
    settings, embd, inner = scope.settings, scope.dims.embd, scope.dims.intermediate
    std_in, std_out = mlp_stds(scope, inner)
    names = ["in", "gate"] if settings.mlp_glu else ["in"]
    inward = [linear(scope.child(name), [embd], [inner], std_in) for name in names]
    hidden, *gates = ops.project(x, inward, apart=True)
    if gates:
        hidden = ops.gate(hidden, gates[0], settings.activation_function)
    else:
        hidden = ops.activate(hidden, settings.activation_function)
    return dense(scope.child("out"), hidden, [inner], [embd], std_out)


def ngram_embeddings(scope: Scope) -> list[mtf.Tensor]:
    """For each table, the row of the last two tokens, the last three, and so on."""
    tokens, sizes = scope.tokens, scope.settings.ngram_embeddings
    if not sizes:
        return []
    text = ops.rename(tokens.ids, "sequence", "memory_length")
    if scope.cache:  # It keeps the earlier ids as the keys of one head with one feature.
        (batch, memory), one = text.shape.dims, functools.partial(mtf.Dimension, size=1)
        text = kernel(tf.identity, text, dims=[batch, one("head"), memory, one("id")], dtype=tf.float32)
        text, _ = scope.cache.extend("ngrams/", text, text)
    hashes = ops.hash_ngrams(
        ops.rename(text, "memory_length", "position"), tokens.positions, tokens.bounds, sizes
    )
    tables = [
        scope.matrix(f"{n}gram_embedding", [mtf.Dimension("ngram", size)], [scope.dims.embd], STD, tf.float32)
        for n, size in enumerate(sizes, 2)
    ]
    return [ops.embed(table, rows) for table, rows in zip(tables, hashes, strict=True)]


def positions_in_text(scope: Scope) -> mtf.Tensor:
    """A packed example has the positions that it has alone."""
    tokens = scope.tokens
    if tokens.origins is None:
        return tokens.positions
    return kernel(tf.subtract, tokens.positions, tokens.origins)


def learned_positions(scope: Scope) -> mtf.Tensor:
    dims = scope.dims
    table = scope.matrix(
        "position_embedding", [dims.embed_sequence], [dims.embd], scope.variant.position_std, tf.float32
    )
    # Read whole, so that a layout may split the table and the batch over one axis.
    return ops.embed(ops.rename(table, "embed_sequence", "position"), positions_in_text(scope))


def axial_positions(scope: Scope) -> mtf.Tensor:
    """Position p gets the mean of row p // b of one table and row p % b of another."""
    sizes = scope.settings.axial_pos_emb or ()
    halves = []
    for i, index in enumerate([_quotient, _remainder]):
        rows = [mtf.Dimension(f"axial_{i}", sizes[i])]
        table = scope.matrix(
            f"axial_embedding_{i}", rows, [scope.dims.embd], scope.variant.position_std, tf.float32
        )
        halves.append(ops.embed(table, kernel(index, positions_in_text(scope), by=sizes[1])))
    return ops.scale(ops.add(*halves), 0.5)


def _quotient(x: tf.Tensor, by: int) -> tf.Tensor:
    return x // by


def _remainder(x: tf.Tensor, by: int) -> tf.Tensor:
    return x % by
