"""The defaults that each value of `architecture` gives to other keys."""

from typing import Any

# The declared defaults are gpt-neo's, so that its configs keep their meaning.
_MODERN = {"scale_attention": True, "z_loss": 0.0, "opt_name": "adamw", "beta2": 0.95, "epsilon": 1e-8}
_LLAMA = {
    **_MODERN,
    "scale_by_depth": True,
    "rmsnorm": True,
    "rotary_emb": True,
    "mlp_glu": True,
    "activation_function": "silu",
    "moe_activation": "silu",
    "bias": False,
}
_GEMMA = {
    **_LLAMA,
    "activation_function": "gelu",
    "moe_activation": "gelu",
    "norm_epsilon": 1e-6,
    "local_attention_radius": 4096,
}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt_neo": {},
    "gpt2": {**_MODERN, "qkv_bias": True, "scale_by_depth": True},
    "llama": _LLAMA,
    "qwen2": {**_LLAMA, "bias": True, "qkv_bias": True, "norm_epsilon": 1e-6},
    "gpt_neox": {
        **_MODERN,
        "qkv_bias": True,
        "scale_by_depth": True,
        "rotary_emb": True,
        "rotary_fraction": 0.25,
        "parallel_residual": True,
        "activation_function": "gelu_erf",
        "no_weight_tie": True,
    },
    "gemma2": {
        **_GEMMA,
        "attention_types": ("local", "global"),
        "attention_softcap": 50.0,
        "logit_softcap": 30.0,
    },
    "gemma3": {
        **_GEMMA,
        "attention_types": ("local",) * 5 + ("global",),
        "qk_norm": True,
        "rotary_base": 1e6,
        "local_rotary_base": 1e4,
    },
    "mixtral": {**_LLAMA, "rotary_base": 1e6, "moe_layers": "all", "moe_params": {"moe_num_experts": 8}},
    "qwen3_moe": {
        **_LLAMA,
        "norm_epsilon": 1e-6,
        "qk_norm": True,
        "moe_layers": "all",
        "moe_params": {"moe_num_experts": 128, "moe_top_k": 8},
    },
    "smollm3": {**_LLAMA, "norm_epsilon": 1e-6, "rotary_base": 2e6, "no_rotary_interval": 4},
    "phi3": _LLAMA,
    "olmo2": {**_LLAMA, "qk_norm": True},
    "qwen3_5": {
        **_LLAMA,
        "norm_epsilon": 1e-6,
        "qk_norm": True,
        "rotary_fraction": 0.25,
        "attention_types": ("delta",) * 3 + ("global",),
    },
}
