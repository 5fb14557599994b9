"""The attention sublayer: projections around one of several ways to mix positions."""

from collections.abc import Callable

from gpt_mesh import ops
from gpt_mesh.config.model import LayerType
from gpt_mesh.mesh.shim import mtf
from gpt_mesh.model.layers import dense, depth_factor, linear, positions_in_text, rms_norm, wide_rms_norm
from gpt_mesh.model.rotary import rotation
from gpt_mesh.model.scope import Scope
from gpt_mesh.model.variants import STD

# A name for a head's features that no layout splits, since attending needs each head whole.
WHOLE_HEAD = "head_features"

# The standard deviations of the initial weights: for queries, keys and values, and for the output.
INITS: dict[str, Callable[[Scope], tuple[float, float]]] = {
    "normal": lambda scope: (STD, STD * depth_factor(scope)),
    "fan_in": lambda scope: (
        scope.dims.embd.size**-0.5,
        (scope.settings.n_head * scope.dims.features.size) ** -0.5,
    ),
}


def attention(scope: Scope, x: mtf.Tensor, layer: LayerType) -> mtf.Tensor:
    settings, dims, variant, kind = scope.settings, scope.dims, scope.variant, layer.attention
    batch, sequence, embd = x.shape.dims
    std, std_out = INITS[variant.attention_init](scope)
    # Where scores are not scaled, the factor is folded into the queries' initial weights.
    std_query = std if settings.scale_attention else std * dims.features.size**-0.5
    # Rotary positions are relative, so only keys that are cached or shared need those that their text has alone.
    is_apart = scope.cache or scope.tokens.prefixes is not None
    positions = positions_in_text(scope) if is_apart else scope.tokens.positions

    def projection(name: str, heads: list[mtf.Dimension], std: float) -> ops.Projection:
        return linear(scope.child(name), [embd], [*heads, dims.features], std, settings.qkv_bias)

    def by_head(name: str, y: mtf.Tensor) -> mtf.Tensor:
        heads, is_normed = y.shape.dims[2:-1], settings.qk_norm and name != "value"
        if is_normed and variant.qk_norm_spans_heads:
            y = wide_rms_norm(scope.child(f"{name}_norm"), y)
        y = ops.rename(
            ops.arrange(y, [batch, *heads, sequence, dims.features]), dims.features.name, WHOLE_HEAD
        )
        if is_normed and not variant.qk_norm_spans_heads:
            y = rms_norm(scope.child(f"{name}_norm"), y)
        if layer.rotates and name != "value":
            y = ops.rotate(y, positions, *rotation(settings, kind))
        return y

    inward = [projection("query", [dims.heads, dims.group], std_query)]
    inward += [projection(name, [dims.heads], std) for name in ("key", "value")]
    inward += [projection("gate", [dims.heads, dims.group], std)] if variant.gates_attention else []
    q, k, v, *gates = ops.project(x, inward, apart=not (layer.rotates or settings.qk_norm))
    q, k, v = by_head("query", q), by_head("key", k), by_head("value", v)
    k, v = (ops.rename(y, "sequence", "memory_length") for y in (k, v))
    if scope.cache:
        assert settings.is_causal, "a cache cannot hold keys that later tokens change"
        k, v = scope.cache.extend(scope.site, k, v)
    y = ops.rename(MIXERS[kind](scope, q, k, v), WHOLE_HEAD, dims.features.name)
    heads = [dims.heads, dims.group, dims.features]
    y = ops.arrange(y, [batch, sequence, *heads])
    y = ops.gate(y, gates[0], "sigmoid") if gates else y
    return dense(scope.child("output"), y, heads, [embd], std_out)


def global_attention(scope: Scope, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
    learned = None
    if scope.settings.num_mem_kv:
        rows, features = [scope.dims.heads, mtf.Dimension("slots", scope.settings.num_mem_kv)], q.shape[-1]
        learned = tuple(
            scope.matrix(name, rows, [features], features.size**-0.5)
            for name in ("memory_keys", "memory_values")
        )
    return _softmax_attention(scope, q, k, v, learned=learned)


def local_attention(scope: Scope, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
    return _softmax_attention(scope, q, k, v, window=scope.settings.local_attention_radius)


def linear_attention(scope: Scope, q: mtf.Tensor, k: mtf.Tensor, v: mtf.Tensor) -> mtf.Tensor:
    tokens = scope.tokens
    return ops.linear_attention(
        q,
        k,
        v,
        tokens.positions,
        in_order=scope.in_order,
        causal=scope.settings.is_causal,
        bounds=tokens.bounds,
    )


def _softmax_attention(
    scope: Scope,
    q: mtf.Tensor,
    k: mtf.Tensor,
    v: mtf.Tensor,
    window: int | None = None,
    learned: tuple | None = None,
) -> mtf.Tensor:
    settings, tokens = scope.settings, scope.tokens
    drops = settings.attn_dropout and tokens.rng_key is not None
    return ops.softmax_attention(
        q,
        k,
        v,
        tokens.positions,
        scale=(settings.query_pre_attn_scalar or q.shape[-1].size) ** -0.5
        if settings.scale_attention
        else 1.0,
        softcap=settings.attention_softcap,
        in_order=scope.in_order,
        causal=settings.is_causal,
        window=window,
        bounds=tokens.bounds,
        learned=learned,
        dropout=(settings.attn_dropout, scope.child("weights").rng_key(), tokens.sequence_ids)
        if drops
        else None,
    )


MIXERS: dict[str, Callable[..., mtf.Tensor]] = {
    "global": global_attention,
    "local": local_attention,
    "linear": linear_attention,
}
