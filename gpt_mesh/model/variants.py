"""How the architectures differ in ways that no config key sets."""

from dataclasses import dataclass

STD = 0.02


@dataclass(frozen=True)
class Variant:
    """The defaults are GPT-2's. A norm is a key of `layers.NORMS`, or None for the model's usual one."""

    position_std: float = STD
    attention_init: str = "normal"  # A key of `attention.INITS`.
    branches_per_layer: int = 2  # As `scale_by_depth` counts them.
    scale_norm: str = "scale"  # The norm that `scalenorm` selects.
    untied_norm: str | None = None  # The norm before an output matrix of its own.
    untied_bias: bool = False
    dense_bias: bool = True  # Whether `bias` gives one to projections other than queries, keys and values.
    scales_embedding: bool = False  # By the root of the width.
    gain_offset: float = 0.0  # Norms multiply by this plus the stored gain.
    pre_norms: bool = True  # A norm on each branch's input.
    post_norms: bool = False  # One on its output.
    qk_norm_spans_heads: bool = False
    gates_attention: bool = False  # Another projection of its input, through a sigmoid, scales each feature.
    macaron_norm: str | None = None
    macaron_has_gain: bool = True  # Under `rezero`.
    no_attention_is_identity: bool = (
        False  # The branch then adds its input, which doubles the residual stream.
    )


_GEMMA = Variant(scales_embedding=True, gain_offset=1.0, post_norms=True)
VARIANTS = {
    "gpt2": Variant(),
    **dict.fromkeys(["llama", "mixtral", "qwen3_moe", "smollm3", "phi3"], Variant()),
    "olmo2": Variant(pre_norms=False, post_norms=True, qk_norm_spans_heads=True),
    "qwen3_5": Variant(gain_offset=1.0, gates_attention=True),
    "qwen2": Variant(dense_bias=False),
    "gpt_neox": Variant(),
    "gemma2": _GEMMA,
    "gemma3": _GEMMA,
    # These oddities shaped gpt-neo's checkpoints, so they are kept.
    "gpt_neo": Variant(
        position_std=STD / 2,
        attention_init="fan_in",
        branches_per_layer=1,
        scale_norm="centered_scale",
        untied_norm="none",
        untied_bias=True,
        macaron_norm="none",
        macaron_has_gain=False,
        no_attention_is_identity=True,
    ),
}
