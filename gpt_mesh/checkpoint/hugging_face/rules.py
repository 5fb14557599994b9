"""The keys of a `config.json` that are more than another name for one of ours, family by family."""

from typing import Any

from gpt_mesh.checkpoint.hugging_face import rotary
from gpt_mesh.config import ModelSettings
from gpt_mesh.config.config import FIELDS
from gpt_mesh.config.declare import checked, list_of, of_kind, one_of, show
from gpt_mesh.errors import InputError

Values = dict[str, Any]

_LAYER_TYPES = {"full_attention": "global", "sliding_attention": "local"}
_HYBRID_TYPES = {"full_attention": "global", "linear_attention": "delta"}
_DELTA_KEYS = {
    "delta_heads": ("linear_num_key_heads", 16),
    "delta_value_heads": ("linear_num_value_heads", 32),
    "delta_head_size": ("linear_key_head_dim", 128),
    "delta_conv_size": ("linear_conv_kernel_dim", 4),
}


def read_gpt_neo(stored: Values) -> Values:
    given = stored.get("attention_types") or [[["global", "local"], 12]]
    kinds = [
        one_of("attention_types", x, ("global", "local")) for x in checked(FIELDS["attention_types"], given)
    ]
    # Our `gpt_neo` has the original's untied head, which transformers' is not.
    architecture = "gpt_neo" if flag(stored, "tie_word_embeddings", True) else "gpt2"
    return {
        "architecture": architecture,
        "attention_types": kinds,
        "scale_attention": False,
        "qkv_bias": False,
    }


def write_gpt_neo(settings: ModelSettings) -> Values:
    kinds = ["local" if kind == "local" else "global" for kind in settings.layer_kinds]
    return {"attention_types": [[kinds, 1]], "attention_layers": kinds}


def read_llama(stored: Values, depth: int = 32, base: float = 1e4) -> Values:
    if stored.get("layer_types") and stored["layer_types"] != ["full_attention"] * _layers(stored, depth):
        raise InputError(f"layer_types: {show(stored['layer_types'])} is not supported.")
    biased = flag(stored, "attention_bias", False)
    if biased != flag(stored, "mlp_bias", False):
        raise InputError("attention_bias and mlp_bias differ; biases are supported in both or in neither.")
    return rotary.read(stored, default_base=base) | {
        "architecture": "llama",
        "bias": biased,
        "qkv_bias": biased,
    }


def write_llama(settings: ModelSettings) -> Values:
    return rotary.write(settings) | {"attention_bias": settings.bias, "mlp_bias": settings.bias}


def read_mistral(stored: Values) -> Values:
    return read_llama(stored) | _read_one_window(stored, stored.get("sliding_window", 4096))


def read_qwen(stored: Values, **settings: Any) -> Values:
    slides = flag(stored, "use_sliding_window", False) and stored.get("sliding_window", 4096) is not None
    first = of_kind("max_window_layers", stored.get("max_window_layers", 28), int) if slides else 0
    windows = _read_windows(stored, [slides and index >= first for index in range(_layers(stored))])
    if "local_attention_radius" in windows and not slides:
        raise InputError("layer_types: sliding_attention needs use_sliding_window and a sliding_window.")
    return rotary.read(stored) | windows | settings


def write_qwen(settings: ModelSettings) -> Values:
    if "local" not in settings.layer_kinds:
        return rotary.write(settings)
    sliding = {"use_sliding_window": True, "max_window_layers": settings.layer_kinds.index("local")}
    return rotary.write(settings) | _write_windows(settings) | sliding


def read_gemma2(stored: Values) -> Values:
    windows = _read_windows(stored, [index % 2 == 0 for index in range(_layers(stored, 26))])
    return rotary.read(stored) | windows | {"architecture": "gemma2"}


def read_gemma3(stored: Values) -> Values:
    period = checked(FIELDS["n_layer"], stored.get("sliding_window_pattern", 6), "sliding_window_pattern")
    windows = _read_windows(stored, [(index + 1) % period > 0 for index in range(_layers(stored, 26))])
    return rotary.read_by_layer(stored) | windows | {"architecture": "gemma3"}


def write_gemma(settings: ModelSettings) -> Values:
    # Some readers of Gemma know the tanh form by this name only.
    activation = {"hidden_activation": "gelu_pytorch_tanh"} if settings.activation_function == "gelu" else {}
    scalar = {"query_pre_attn_scalar": settings.query_pre_attn_scalar or settings.features_per_head}
    return _write_windows(settings) | activation | scalar


def read_mixtral(stored: Values) -> Values:
    experts = _read_experts(stored, 8, 2) | {"moe_normalize": True}
    own = {"architecture": "mixtral", "moe_layers": "all", "moe_params": experts}
    return (
        rotary.read(stored, default_base=1e6) | _read_one_window(stored, stored.get("sliding_window")) | own
    )


def write_mixtral(settings: ModelSettings) -> Values:
    own = {"intermediate_size": settings.expert_size, "num_local_experts": settings.experts.moe_num_experts}
    return rotary.write(settings) | _write_one_window(settings) | _write_experts(settings) | own


def read_qwen3_moe(stored: Values) -> Values:
    step = checked(FIELDS["n_layer"], stored.get("decoder_sparse_step", 1), "decoder_sparse_step")
    dense = list_of(int)("mlp_only_layers", stored.get("mlp_only_layers") or [])
    layers = [index for index in range(step - 1, _layers(stored, 24), step) if index not in dense]
    experts = _read_experts(stored, 128, 8, len(layers)) | {
        "moe_hidden_size": of_kind("moe_intermediate_size", stored.get("moe_intermediate_size", 768), int),
        "moe_normalize": flag(stored, "norm_topk_prob", False),
    }
    own = {"architecture": "qwen3_moe", "moe_layers": layers, "moe_params": experts}
    return rotary.read(stored) | own


def write_qwen3_moe(settings: ModelSettings) -> Values:
    own = {
        "num_experts": settings.experts.moe_num_experts,
        "moe_intermediate_size": settings.expert_size,
        "norm_topk_prob": settings.experts.moe_normalize,
        "mlp_only_layers": [
            index for index, layer in enumerate(settings.layer_types) if not layer.has_experts
        ],
    }
    return rotary.write(settings) | _write_experts(settings) | own


def read_smollm3(stored: Values) -> Values:
    key, depth = "no_rope_layer_interval", _layers(stored, 36)
    interval = checked(FIELDS["no_rotary_interval"], stored.get(key, 4), key)
    if (listed := stored.get("no_rope_layers")) is not None:
        turns = list_of(int)("no_rope_layers", listed)[:depth]
        interval = turns.index(0) + 1 if 0 in turns else None
        if list(turns) != _turns(depth, interval):
            raise InputError(f"no_rope_layers: must have its zeros at even intervals, unlike {show(listed)}.")
    return read_llama(stored, 36, 2e6) | {"architecture": "smollm3", "no_rotary_interval": interval}


def write_smollm3(settings: ModelSettings) -> Values:
    turns = _turns(settings.n_layer, settings.no_rotary_interval)
    return write_llama(settings) | {"no_rope_layers": turns}


def read_phi3(stored: Values) -> Values:
    windows = _read_one_window(stored, stored.get("sliding_window"))
    return rotary.read_long(stored) | windows | {"architecture": "phi3"}


def write_phi3(settings: ModelSettings) -> Values:
    return rotary.write_long(settings) | _write_one_window(settings)


def read_qwen3_5(stored: Values) -> Values:
    period = checked(FIELDS["n_layer"], stored.get("full_attention_interval", 4), "full_attention_interval")
    usual = ["delta" if (index + 1) % period else "global" for index in range(_layers(stored))]
    if stored.get("linear_key_head_dim", 128) != stored.get("linear_value_head_dim", 128):
        raise InputError("linear_value_head_dim: is supported only where it equals linear_key_head_dim.")
    kinds = _listed(stored, usual, _HYBRID_TYPES)
    sizes = {
        ours: checked(FIELDS[ours], stored.get(theirs, default), theirs)
        for ours, (theirs, default) in _DELTA_KEYS.items()
        if "delta" in kinds
    }
    return rotary.read_partial(stored, 0.25) | sizes | {"architecture": "qwen3_5", "attention_types": kinds}


def write_qwen3_5(settings: ModelSettings) -> Values:
    kinds = ["linear_attention" if kind == "delta" else "full_attention" for kind in settings.layer_kinds]
    sizes = {theirs: size for (theirs, _), size in zip(_DELTA_KEYS.values(), settings.delta, strict=True)}
    own = {"layer_types": kinds, "linear_value_head_dim": settings.delta.head_size}
    return rotary.write_partial(settings) | sizes | own


def _read_experts(stored: Values, count: int, top_k: int, layers: int | None = None) -> Values:
    """As in transformers, there is a balancing loss only with `output_router_logits`. Theirs is a mean over layers."""
    key = "num_local_experts" if "num_local_experts" in stored else "num_experts"
    top_k = of_kind("num_experts_per_tok", stored.get("num_experts_per_tok", top_k), int)
    weight = of_kind("router_aux_loss_coef", stored.get("router_aux_loss_coef", 0.001), float)
    weight *= flag(stored, "output_router_logits", False) * top_k / (layers or _layers(stored))
    return {
        "moe_num_experts": of_kind(key, stored.get(key, count), int),
        "moe_top_k": top_k,
        "moe_loss_coef": weight,
    }


def _write_experts(settings: ModelSettings) -> Values:
    return {"num_experts_per_tok": settings.experts.moe_top_k}


def _turns(depth: int, interval: int | None) -> list[int]:
    return [int(not interval or (index + 1) % interval > 0) for index in range(depth)]


def _read_one_window(stored: Values, window: Any) -> Values:
    if window is None:
        return {}
    return {
        "attention_types": [[["local"], _layers(stored)]],
        "local_attention_radius": of_kind("sliding_window", window, int),
    }


def _write_one_window(settings: ModelSettings) -> Values:
    return {"sliding_window": settings.local_attention_radius if "local" in settings.layer_kinds else None}


def _listed(stored: Values, usual: list[str], names: dict[str, str]) -> list[str]:
    if (listed := stored.get("layer_types")) is None:
        return usual
    if not isinstance(listed, list) or len(listed) != len(usual):
        raise InputError(f"layer_types: must list {len(usual)} layers, not {show(listed)}.")
    return [names[one_of("layer_types", kind, tuple(names))] for kind in listed]


def _read_windows(stored: Values, usual: list[bool]) -> Values:
    """`usual` says which layers are local if the file does not list them."""
    kinds = _listed(stored, ["local" if is_local else "global" for is_local in usual], _LAYER_TYPES)
    if "local" not in kinds:
        return {"attention_types": None}
    radius = checked(FIELDS["local_attention_radius"], stored.get("sliding_window", 4096), "sliding_window")
    return {"attention_types": kinds, "local_attention_radius": radius}


def _write_windows(settings: ModelSettings) -> Values:
    kinds = ["sliding_attention" if kind == "local" else "full_attention" for kind in settings.layer_kinds]
    return {"layer_types": kinds, "sliding_window": settings.local_attention_radius}


def _layers(stored: Values, default: int = 32) -> int:
    return checked(FIELDS["n_layer"], stored.get("num_hidden_layers", default), "num_hidden_layers")


def flag(stored: Values, key: str, default: bool) -> bool:
    return default if stored.get(key) is None else of_kind(key, stored[key], bool)
