"""Which of llama.cpp's architectures computes a model, and the keys that describe it there."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpt_mesh.checkpoint.hugging_face.config import NoForm, config_of, settings_of
from gpt_mesh.config import Config, ModelSettings
from gpt_mesh.config.declare import show
from gpt_mesh.config.rotary import ORIGINAL, parse_scaling
from gpt_mesh.errors import InputError


class Architecture(NamedTuple):
    name: str
    activations: tuple[str, ...] = ("silu",)
    scalings: tuple[str, ...] = ("linear", "yarn")  # Of rotary positions.
    joins_qkv: bool = False
    interleaves: bool = (
        False  # Rotary positions turn neighbouring features, where we turn a head's two halves.
    )
    has_windows: bool = False
    has_any_head_size: bool = True
    # The depth by which llama.cpp knows Gemma's largest model, whose scores it scales by n_embd / n_head.
    largest_layers: int | None = None
    needed: tuple[str, ...] = ()  # Keys that it cannot do without.


_GPT2 = Architecture("gpt2", ("gelu",), (), joins_qkv=True)
_LLAMA = Architecture("llama", scalings=("linear", "yarn", "llama3"), interleaves=True)
_GEMMA = Architecture("gemma", ("gelu",), has_windows=True)
# By transformers' `model_type`.
ARCHITECTURES = {
    **dict.fromkeys(["gpt2", "gpt_neo"], _GPT2),
    **dict.fromkeys(["llama", "mistral"], _LLAMA),
    # llama.cpp has only the tanh form, which is within 5e-4 of the exact one.
    "gpt_neox": Architecture("gptneox", ("gelu", "gelu_erf"), joins_qkv=True),
    "qwen2": Architecture("qwen2", has_any_head_size=False),
    "qwen3": Architecture("qwen3"),
    "gemma2": _GEMMA._replace(
        name="gemma2", scalings=(), largest_layers=46, needed=("attention_softcap", "logit_softcap")
    ),
    "gemma3_text": _GEMMA._replace(name="gemma3", largest_layers=62),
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
    return architecture, Config(settings_of(stored)).model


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
    # Llama 3's scaling is a tensor.
    if (scaling := settings.structure()["rotary_scaling"]) and scaling["rope_type"] != "llama3":
        keys |= {"rope.scaling.type": scaling["rope_type"], "rope.scaling.factor": scaling["factor"]}
        keys["rope.scaling.original_context_length"] = scaling.get(ORIGINAL)
    return {key: value for key, value in keys.items() if value is not None}


def query_factor(architecture: Architecture, settings: ModelSettings) -> float:
    """What makes llama.cpp's fixed scale of attention's scores ours."""
    head = settings.features_per_head
    theirs = settings.n_embd // settings.n_head if settings.n_layer == architecture.largest_layers else head
    return (theirs / ((settings.query_pre_attn_scalar or head) if settings.scale_attention else 1)) ** 0.5


def _lacking(architecture: Architecture, settings: ModelSettings) -> Iterator[tuple[str, Any]]:
    is_windowed = "local" in settings.layer_kinds and settings.local_attention_radius < settings.positions
    tests: dict[str, Callable[[Any], bool]] = {
        "activation_function": lambda name: name in architecture.activations,
        "attention_types": lambda _: bool(_period(settings)) if architecture.has_windows else not is_windowed,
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
    """In llama.cpp, the last layer of each period is global, and the others are local."""
    kinds = settings.layer_kinds
    period = (*kinds, "global").index("global") + 1
    is_periodic = all((kind == "global") == ((at + 1) % period == 0) for at, kind in enumerate(kinds))
    return period if is_periodic else None
