"""Which of llama.cpp's architectures computes a model, and the keys that describe it there."""

from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from gpt_mesh.checkpoint.hugging_face.config import NoForm, config_of, settings_of
from gpt_mesh.config import Config, ModelSettings
from gpt_mesh.config.declare import show
from gpt_mesh.config.rotary import ORIGINAL, parse_scaling
from gpt_mesh.errors import InputError
from gpt_mesh.model.rotary import rotation


class Architecture(NamedTuple):
    name: str
    activations: tuple[str, ...] = ("silu",)
    scalings: tuple[str, ...] = ("linear", "yarn")  # Of rotary positions.
    interleaves: bool = (
        False  # Rotary positions turn neighbouring features, where we turn a head's two halves.
    )
    has_windows: bool = False
    has_any_head_size: bool = True
    ties_head: bool = True
    # The depth by which llama.cpp knows Gemma's largest model, whose scores it scales by n_embd / n_head.
    largest_layers: int | None = None
    needed: tuple[str, ...] = ()  # Keys that it cannot do without.
    names: Mapping[str, str] = MappingProxyType(
        {}
    )  # Its own names for our parts. Those with one name are joined.


QKV = dict.fromkeys(["attention/query", "attention/key", "attention/value"], "attn_qkv")
_GPT2 = Architecture("gpt2", ("gelu",), (), names=QKV)
_LLAMA = Architecture("llama", scalings=("linear", "yarn", "llama3"), interleaves=True)
_GEMMA = Architecture("gemma", ("gelu",), has_windows=True)
# By transformers' `model_type`.
ARCHITECTURES = {
    **dict.fromkeys(["gpt2", "gpt_neo"], _GPT2),
    **dict.fromkeys(["llama", "mistral", "mixtral"], _LLAMA),
    # llama.cpp has only the tanh form, which is within 5e-4 of the exact one.
    "gpt_neox": Architecture("gptneox", ("gelu", "gelu_erf"), names=QKV),
    "qwen2": Architecture("qwen2", has_any_head_size=False),
    "qwen3": Architecture("qwen3"),
    "gemma2": _GEMMA._replace(
        name="gemma2", scalings=(), largest_layers=46, needed=("attention_softcap", "logit_softcap")
    ),
    "gemma3_text": _GEMMA._replace(name="gemma3", largest_layers=62),
    "qwen3_moe": Architecture("qwen3moe"),
    "smollm3": Architecture("smollm3", interleaves=True),
    "phi3": Architecture(
        "phi3",
        scalings=("longrope",),
        has_any_head_size=False,
        names=QKV | {"mlp/gate": "ffn_up", "mlp/in": "ffn_up"},
    ),
    "olmo2": Architecture("olmo2", has_any_head_size=False, ties_head=False),
    "qwen3_5_text": Architecture(
        "qwen35",
        names={"mlp_norm": "post_attention_norm", "attention/query": "attn_q", "attention/gate": "attn_q"},
    ),
}


def architecture_of(settings: ModelSettings) -> tuple[Architecture, ModelSettings]:
    """Also the model as it is there, which may have biases that ours lacks."""
    try:
        stored = config_of(settings)
    except NoForm as error:
        raise refusal(f"it has only transformers' architectures, and {error.reason}") from None
    architecture = ARCHITECTURES[stored["model_type"]]
    if lacking := [f"{key}={show(value)}" for key, value in _lacking(architecture, settings)]:
        raise refusal(f"its architecture {architecture.name} has no {', '.join(lacking)}")
    return architecture, Config(settings_of(stored) | {"n_ctx": settings.n_ctx}).model


def refusal(reason: str) -> InputError:
    return InputError(
        f"format: llama.cpp cannot compute this model: {reason}. `gpt-mesh serve` runs any model."
    )


def keys_of(architecture: Architecture, settings: ModelSettings) -> dict[str, Any]:
    """Without the architecture's name in front. A whole number is stored as uint32, and any other as float32."""
    norm = "layer_norm_rms_epsilon" if settings.rmsnorm else "layer_norm_epsilon"
    keys: dict[str, Any] = {
        "context_length": settings.positions,
        "embedding_length": settings.n_embd,
        "block_count": settings.n_layer,
        "feed_forward_length": settings.inner_size,
        "attention.head_count": settings.n_head,
        "attention.head_count_kv": settings.kv_heads,
        "attention.key_length": settings.features_per_head,
        "attention.value_length": settings.features_per_head,
        f"attention.{norm}": settings.norm_epsilon,
        "attn_logit_softcapping": settings.attention_softcap,
        "final_logit_softcapping": settings.logit_softcap,
    }
    if architecture.name == "gptneox":
        keys["use_parallel_residual"] = settings.parallel_residual
    if architecture.has_windows:
        keys["attention.sliding_window"] = min(settings.local_attention_radius, settings.positions)
        keys["attention.sliding_window_pattern"] = _period(settings)
        keys["rope.freq_base_swa"] = settings.local_rotary_base or settings.rotary_base
    if settings.rotary_emb:
        keys |= {"rope.dimension_count": settings.rotary_features, "rope.freq_base": settings.rotary_base}
    if settings.moe_layers:
        keys |= {
            "expert_count": settings.experts.moe_num_experts,
            "expert_used_count": settings.experts.moe_top_k,
        }
        keys["expert_feed_forward_length"] = settings.expert_size
    if architecture.name == "qwen35":
        keys |= _hybrid_keys(settings)
    scaling = settings.structure()["rotary_scaling"] or {}
    # The factors of these two are tensors.
    if scaling.get("rope_type") == "longrope":
        keys["rope.scaling.attn_factor"] = rotation(settings, "global").amplitude
        keys["context_length"] = settings.longest_text
    elif scaling and scaling["rope_type"] != "llama3":
        keys |= {"rope.scaling.type": scaling["rope_type"], "rope.scaling.factor": scaling["factor"]}
        keys["rope.scaling.original_context_length"] = scaling.get(ORIGINAL)
    return {key: value for key, value in keys.items() if value is not None}


def _hybrid_keys(settings: ModelSettings) -> dict[str, Any]:
    sizes, pairs = settings.delta, settings.rotary_features // 2
    return {
        "ssm.conv_kernel": sizes.conv_size,
        "ssm.state_size": sizes.head_size,
        "ssm.group_count": sizes.heads,
        "ssm.time_step_rank": sizes.value_heads,
        "ssm.inner_size": sizes.value_heads * sizes.head_size,
        "full_attention_interval": _period(settings),
        # Frequencies go to an image's three axes in turn. In a text all three are the position.
        "rope.dimension_sections": [(pairs + 2 - axis) // 3 for axis in range(3)] + [0],
    }


def query_factor(architecture: Architecture, settings: ModelSettings) -> float:
    """What makes llama.cpp's fixed scale of attention's scores ours."""
    head = settings.features_per_head
    theirs = settings.n_embd // settings.n_head if settings.n_layer == architecture.largest_layers else head
    return (theirs / ((settings.query_pre_attn_scalar or head) if settings.scale_attention else 1)) ** 0.5


def _lacking(architecture: Architecture, settings: ModelSettings) -> Iterator[tuple[str, Any]]:
    is_windowed = "local" in settings.layer_kinds and settings.local_attention_radius < settings.positions
    has_periods = architecture.has_windows or settings.is_recurrent
    skips = architecture.name == "smollm3"
    rotates = [settings.rotary_emb and not (skips and index % 4 == 3) for index in range(settings.n_layer)]
    tests: dict[str, Callable[[Any], bool]] = {
        "activation_function": lambda name: name in architecture.activations,
        "attention_types": lambda _: bool(_period(settings)) if has_periods else not is_windowed,
        "moe_layers": lambda layers: not layers or len(layers) == settings.n_layer,
        "moe_params": lambda experts: not experts or experts["moe_normalize"],
        "no_rotary_interval": lambda _: [layer.rotates for layer in settings.layer_types] == rotates,
        "head_size": lambda size: architecture.has_any_head_size or size * settings.n_head == settings.n_embd,
        "rotary_scaling": lambda scaling: not scaling or _has_scaling(architecture, settings, scaling),
        **dict.fromkeys(architecture.needed, bool),
    }
    structure = settings.structure()
    return ((key, structure[key]) for key, is_there in tests.items() if not is_there(structure[key]))


def _has_scaling(architecture: Architecture, settings: ModelSettings, scaling: dict[str, Any]) -> bool:
    # llama.cpp never scales local layers, and has YaRN with its usual numbers only.
    if architecture.has_windows and "local" in settings.layer_kinds and not settings.local_rotary_base:
        return False
    usual = parse_scaling("", {key: scaling.get(key) for key in ("rope_type", "factor", ORIGINAL)})
    is_usual = scaling["rope_type"] != "yarn" or scaling == usual.spelled_out(settings.positions)
    return scaling["rope_type"] in architecture.scalings and is_usual


def _period(settings: ModelSettings) -> int | None:
    """In llama.cpp, the last layer of each period is global, and the others are local or recurrent."""
    kinds = settings.layer_kinds
    period = (*kinds, "global").index("global") + 1
    is_periodic = all((kind == "global") == ((at + 1) % period == 0) for at, kind in enumerate(kinds))
    return period if is_periodic else None
