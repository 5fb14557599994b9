"""Gated DeltaNet (Yang et al., 2024), as Qwen3.5 has it in place of attention."""

from gpt_mesh import ops
from gpt_mesh.config.model import LayerType
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model.layers import dense, depth_factor, linear
from gpt_mesh.model.scope import Scope
from gpt_mesh.model.variants import STD
from gpt_mesh.ops.kernel import kernel

_FIRST_DECAY = -3.0  # A new model forgets a twentieth of its state with each token.


def delta_attention(scope: Scope, x: mtf.Tensor, layer: LayerType) -> mtf.Tensor:
    sizes, tokens, embd, cache = scope.settings.delta, scope.tokens, scope.dims.embd, scope.cache
    heads, features = mtf.Dimension("heads", sizes.heads), mtf.Dimension("delta_features", sizes.head_size)
    values = [heads, mtf.Dimension("group", sizes.value_heads // sizes.heads)]
    mixed = {"query": [heads, features], "key": [heads, features], "value": [*values, features]}

    def projected(outputs: dict[str, list[mtf.Dimension]]) -> list[mtf.Tensor]:
        return ops.project(
            x, [linear(scope.child(name), [embd], y, STD, False) for name, y in outputs.items()]
        )

    *inputs, gates = projected(mixed | {"gate": mixed["value"]})
    rates, strengths = projected({"decay": values, "strength": values})
    own = scope.vector("decay/bias", values, _FIRST_DECAY), scope.vector("decay/log_gain", values, 0.0)
    taps = [mtf.Dimension("taps", sizes.conv_size)]
    filters = [
        scope.matrix(f"{name}/filter", taps, dims, sizes.conv_size**-0.5, tf.float32)
        for name, dims in mixed.items()
    ]
    y, state = ops.delta_rule(
        inputs,
        filters,
        kernel(_log_decay, rates, *own, dtype=tf.float32),
        kernel(tf.sigmoid, strengths, dtype=tf.float32),
        {"positions": tokens.positions, **tokens.bounds},
        tokens.lengths,
        (lambda dims: cache.recall(scope.site, dims)) if cache else None,
    )
    y = cache.remember(scope.site, state, y) if cache else y
    gain = scope.vector("output_norm/gain", [features], 1.0)
    y = ops.normalize(y, gain, None, center=False, epsilon=scope.settings.norm_epsilon, dtype=scope.dtype)
    y = ops.gate(y, gates, "silu")
    return dense(scope.child("output"), y, mixed["value"], [embd], STD * depth_factor(scope))


def _log_decay(rates: tf.Tensor, bias: tf.Tensor, log_gain: tf.Tensor) -> tf.Tensor:
    return -tf.exp(log_gain) * tf.math.softplus(rates + bias)
