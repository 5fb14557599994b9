"""Between a Hugging Face `config.json` and our settings, in both directions."""

import math
from collections.abc import Mapping
from typing import Any

from gpt_mesh.checkpoint.hugging_face.families import FAMILIES, WRAPPERS, Values
from gpt_mesh.checkpoint.hugging_face.rules import flag
from gpt_mesh.config import Config, ModelSettings
from gpt_mesh.config.config import FIELDS
from gpt_mesh.config.declare import checked, one_of, show
from gpt_mesh.errors import InputError

# Ours by theirs. The first spelling of each is the one that is written.
_ACTIVATIONS = {
    "gelu_new": "gelu",
    "gelu_pytorch_tanh": "gelu",
    "gelu_fast": "gelu",
    "gelu": "gelu_erf",
    "silu": "silu",
    "swish": "silu",
    **{name: name for name in ("relu", "sigmoid", "tanh", "mish")},
}
# Keys that change the arithmetic, with the values at which they do not.
_LACKING: dict[str, tuple] = {
    "quantization_config": (),
    "pruned_heads": ({},),
    "add_cross_attention": (False,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "per_layer_config": ({},),
}
# Our keys for which their null has the meaning of ours.
_OPTIONAL = ("n_inner", "n_kv_head", "head_size", "attention_softcap", "logit_softcap")
_LIKE_LLAMA = ("llama", "mistral", "qwen3", "gpt2", "gpt_neo", "smollm3", "mixtral", "qwen3_moe", "phi3")
# For each architecture, the families that share what no key sets, best first.
_TRIED = {
    "gpt_neo": ("gpt_neo", "gpt2"),
    "gpt2": ("gpt2", "gpt_neo", "llama", "mistral", "qwen3"),
    **{name: (name, *_LIKE_LLAMA) for name in ("llama", "mixtral", "qwen3_moe", "smollm3", "phi3")},
    "olmo2": ("olmo2",),
    "qwen3_5": ("qwen3_5_text",),
    "qwen2": ("qwen2",),
    "gpt_neox": ("gpt_neox",),
    "gemma2": ("gemma2", "gemma3_text"),
    "gemma3": ("gemma3_text", "gemma2"),
}


class NoForm(InputError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This model has no Hugging Face form: {reason}. The format saved_model takes any model."
        )
        self.reason = reason


def text_part(stored: Values) -> Values:
    """The config of a model's language model: its own, unless it wraps one."""
    if not isinstance(kind := stored.get("model_type"), str) or kind not in WRAPPERS:
        return stored
    if not isinstance(inner := stored.get("text_config") or {}, dict):
        raise InputError(f"text_config: must be an object, not {show(inner)}.")
    tied = flag(stored, "tie_word_embeddings", WRAPPERS[kind].tied)
    outer = {key: stored[key] for key in _LACKING if key in stored}
    return inner | outer | {"model_type": WRAPPERS[kind].text, "tie_word_embeddings": tied}


def settings_of(stored: Values) -> Values:
    """Our config keys. Errors name their key, and leave the file's name to the caller."""
    stored = text_part(stored)
    kind = stored.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise InputError(
            f"model_type: {show(kind)} is not supported. These are: {', '.join([*FAMILIES, *WRAPPERS])}."
        )
    family, settings = FAMILIES[kind], {}
    for key, harmless in (_LACKING | {key: (value,) for key, value in family.fixed.items()}).items():
        if stored.get(key) is not None and stored[key] not in harmless:
            raise InputError(f"{key}: {show(stored[key])} is not supported. Use a model without it.")
    for ours, (theirs, default) in family.keys.items():
        value = stored.get(theirs, default)
        if ours == "activation_function":
            value = _ACTIVATIONS[one_of(theirs, value, tuple(_ACTIVATIONS))]
        elif value is None and ours not in _OPTIONAL:
            raise InputError(f"{theirs}: must not be null.")
        else:
            value = checked(FIELDS[ours], value, theirs)
        settings[ours] = value
    settings |= family.read(stored)
    settings["no_weight_tie"] = not flag(stored, "tie_word_embeddings", family.tied)
    settings.setdefault("n_ctx", settings["n_positions"])
    if settings.get("moe_layers"):
        settings["moe_activation"] = settings["activation_function"]
    return Config(settings).given


def config_of(settings: ModelSettings) -> Values:
    """The `config.json` of the first family that can express the model: one that reads back the same."""
    if settings.architecture == "gpt_neo" and settings.no_weight_tie:
        raise NoForm(
            "no_weight_tie in gpt_neo gives the head a bias and no norm, which GPTNeoForCausalLM lacks"
        )
    if settings.n_embd % settings.n_head:
        raise NoForm("transformers needs n_head to divide n_embd")
    ours, lacking = settings.structure(), {}
    if ours["activation_function"] not in _ACTIVATIONS.values():
        raise NoForm(f"transformers has no activation_function {show(ours['activation_function'])}")
    theirs = ours | {
        "activation_function": next(
            x for x, name in _ACTIVATIONS.items() if name == ours["activation_function"]
        )
    }
    for kind in _TRIED[settings.architecture]:
        family = FAMILIES[kind]
        stored = {
            "model_type": kind,
            "architectures": [family.model_class],
            **{key: theirs[name] for name, (key, _) in family.keys.items()},
            **family.write(settings),
            **{key: getattr(settings, name) for name, key in family.dropouts.items()},
            "tie_word_embeddings": not settings.no_weight_tie,
        }
        try:
            lacking[family.model_class] = lost(ours, Config(settings_of(stored)).model.structure())
        except InputError as error:  # Such as rotary positions on heads of an odd size.
            refusal = f"{family.model_class} cannot hold it ({error})"
            continue
        if not lacking[family.model_class]:
            return stored
    if not lacking:
        raise NoForm(refusal)
    nearest = min(lacking, key=lambda name: len(lacking[name]))
    raise NoForm(f"the nearest, {nearest}, lacks {', '.join(lacking[nearest])}")


def lost(ours: Mapping[str, Any], back: Mapping[str, Any]) -> list[str]:
    """The keys of our structure, with their values, that matter to the logits and that the other lacks."""
    idle = {
        "architecture": True,
        "local_attention_radius": "local" not in ours["attention_types"],
        "rotary_base": not ours["rotary_emb"],
        "local_rotary_base": "local" not in ours["attention_types"]
        or (ours["local_rotary_base"] is None and ours["rotary_scaling"] is None),
        "moe_activation": not ours["moe_layers"],
        "moe_params": _arithmetic(ours) == _arithmetic(back),
        "n_inner": len(ours["moe_layers"] or ()) == ours["n_layer"],
        "no_rotary_interval": (ours["no_rotary_interval"] or math.inf) > ours["n_layer"]
        and not back["no_rotary_interval"],
        # A bias that the model lacks is written as zeros.
        "bias": not ours["bias"],
        "qkv_bias": not (ours["bias"] and ours["qkv_bias"]),
    }
    return [f"{key}={show(value)}" for key, value in ours.items() if value != back[key] and not idle.get(key)]


def _arithmetic(structure: Mapping[str, Any]) -> Values | None:
    """What `moe_params` means for the logits."""
    if not (experts := structure["moe_params"]):
        return None
    return experts | {
        "moe_loss_coef": 0,
        "moe_hidden_size": experts["moe_hidden_size"] or structure["n_inner"],
    }
