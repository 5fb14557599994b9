"""The settings that describe a model."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt_mesh.config import limits
from gpt_mesh.config.declare import list_of, of_kind, one_of, setting, show
from gpt_mesh.config.objective import ObjectiveSettings
from gpt_mesh.config.rotary import RotaryScaling, parse_scaling
from gpt_mesh.errors import InputError

ACTIVATIONS = (
    "gelu",
    "gelu_erf",
    "relu",
    "silu",
    "sigmoid",
    "tanh",
    "selu",
    "elu",
    "softplus",
    "mish",
)
BRANCHES = ("attention", "mlp")
ATTENTION_KINDS = ("global", "local", "linear", "none")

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
}


# Keys that mean nothing unless another is true.
_NEEDS = {
    **dict.fromkeys(["rotary_scaling", "rotary_fraction", "local_rotary_base"], "rotary_emb"),
    "query_pre_attn_scalar": "scale_attention",
}


def _attention_types(key: str, value: Any) -> tuple[str, ...]:
    """One kind a layer, from a flat list or from gpt-neo's `[[kinds, repeats], ...]`."""
    kinds: list[str] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, list | tuple):
            if len(item) != 2 or not isinstance(item[0], list | tuple):
                raise InputError(
                    f'{key}: write ["global", "local"] or [[["global", "local"], 6]], not {show(value)}.'
                )
            repeats = of_kind(key, item[1], int)
            if not 0 <= len(kinds) + repeats * len(item[0]) <= limits.LAYERS:
                raise InputError(f"{key}: must describe 1 to {limits.LAYERS} layers.")
            kinds += list(item[0]) * repeats
        else:
            kinds.append(item)
    return tuple(one_of(key, kind, ATTENTION_KINDS) for kind in kinds)


def _table_sizes(key: str, value: Any) -> tuple[int, ...] | None:
    sizes = list_of(int)(key, value)
    if len(sizes) > limits.NGRAM - 1 or not all(1 <= size <= limits.VOCABULARY for size in sizes):
        raise InputError(
            f"{key}: must be up to {limits.NGRAM - 1} sizes from 1 to {limits.VOCABULARY:,}, such as [2048, 4096]."
        )
    return sizes or None


def _branches(key: str, value: Any) -> tuple[str, ...] | None:
    names = tuple(name.strip() for item in list_of(str)(key, value) for name in item.split(","))
    if "attention" not in names or "macaron" in names or len(set(names)) < len(names):
        raise InputError(f"{key}: must name attention, and each other branch once, as in attention,mlp,mine.")
    return None if names == BRANCHES else names


def is_pattern(attention_types: Any, n_layer: int) -> bool:
    """Whether to repeat it over the layers. A value that counts layers itself has to count them right."""
    kinds = attention_types if isinstance(attention_types, list) else [attention_types]
    is_flat = bool(kinds) and all(isinstance(kind, str) for kind in kinds)
    return is_flat and len(kinds) <= max(n_layer, len(set(kinds)))


@dataclass(frozen=True)
class Experts:
    moe_num_experts: int = 16
    moe_hidden_size: int | None = None
    moe_loss_coef: float = 0.01


def _experts(key: str, value: Any) -> Experts:
    if not isinstance(value, dict):
        raise InputError(f'{key}: must be an object such as {{"moe_num_experts": 8}}, not {show(value)}.')
    kinds = {
        "moe_num_experts": (int, 2, limits.EXPERTS),
        "moe_hidden_size": (int, 1, 4 * limits.WIDTH),
        "moe_loss_coef": (float, 0, math.inf),
    }
    given = {}
    for name, item in value.items():
        name = one_of(key, name, tuple(kinds))
        kind, least, most = kinds[name]
        if item is not None:
            given[name] = of_kind(f"{key}.{name}", item, kind)
            if given[name] < least:
                raise InputError(f"{key}.{name}: must be at least {least}, not {item}.")
            if given[name] > most:
                raise InputError(f"{key}.{name}: must be at most {most}, not {item}.")
    return Experts(**given)


class LayerType(NamedTuple):
    """All in which one layer's graph can differ from another's."""

    attention: str
    has_experts: bool


def _shape(default: Any, help: str, **rules: Any) -> Any:
    return setting(default, help, structural=True, **rules)


@dataclass(frozen=True)
class ModelSettings(ObjectiveSettings):
    architecture: str = _shape(
        "gpt_neo",
        "The family. Sets the defaults of other keys, and its few details that have no key.",
        choices=tuple(ARCHITECTURES),
    )
    n_layer: int = _shape(12, "Layers.", least=1, most=limits.LAYERS)
    n_embd: int = _shape(768, "Width of the residual stream.", least=1, most=limits.WIDTH)
    n_head: int = _shape(12, "Attention heads.", least=1, most=limits.WIDTH)
    n_ctx: int = setting(1024, "Tokens in a sequence.", least=1, most=limits.CONTEXT)
    n_vocab: int | None = _shape(
        None, "Token ids; when absent, the tokenizer's.", least=1, most=limits.VOCABULARY
    )
    n_positions: int | None = _shape(
        None, "The longest context of the weights; when absent, `n_ctx`.", least=1, most=limits.CONTEXT
    )
    n_inner: int | None = _shape(
        None, "Width inside the MLP; when absent, 4 x `n_embd`.", least=1, most=4 * limits.WIDTH
    )
    n_kv_head: int | None = _shape(
        None, "Key and value heads (grouped queries); when absent, `n_head`.", least=1
    )
    head_size: int | None = _shape(
        None, "Features in a head; when absent, `n_embd` / `n_head`.", least=1, most=limits.WIDTH
    )

    attention_types: tuple[str, ...] | None = _shape(
        None,
        "Each layer's attention: `global` (when absent), `local`, `linear` or `none`. A flat list repeats.",
        parse=_attention_types,
    )
    local_attention_radius: int = _shape(
        256, "Positions that a local layer sees, its own included.", least=1, below=2**31
    )
    num_mem_kv: int = _shape(
        0, "Learned keys and values that every position of a global layer sees.", least=0, most=limits.CONTEXT
    )
    scale_attention: bool = _shape(False, "Divide attention scores by the root of the head size.")
    query_pre_attn_scalar: int | None = _shape(
        None, "Replaces the head size in `scale_attention`, as in Gemma.", least=1
    )
    attention_softcap: float | None = _shape(
        None, "Softmax attention's scores become cap x tanh(score / cap).", least=0.001
    )
    qk_norm: bool = _shape(False, "RMS-normalize each head's queries and keys.")
    ngram_embeddings: tuple[int, ...] | None = _shape(
        None,
        "Rows in hashed tables of the last 2 tokens, the last 3 and so on, which are added to the token embedding.",
        parse=_table_sizes,
    )
    rotary_emb: bool = _shape(False, "Rotary positions instead of learned ones.")
    rotary_base: float = _shape(10000.0, "Base of the rotary frequencies.", least=1)
    local_rotary_base: float | None = _shape(
        None, "A base of their own for local layers, which `rotary_scaling` then leaves alone.", least=1
    )
    rotary_fraction: float = _shape(1.0, "The part of each head that rotary positions turn.", least=0, most=1)
    rotary_scaling: RotaryScaling | None = _shape(
        None,
        "Hugging Face's `rope_scaling`: `rope_type` (`linear`, `llama3` or `yarn`), `factor`, and that type's keys.",
        parse=parse_scaling,
    )
    axial_pos_emb: tuple[int, ...] | None = _shape(
        None, "`[a, b]`: positions from two small tables, with a x b positions.", parse=list_of(int)
    )

    branches: tuple[str, ...] | None = _shape(
        None,
        "A layer's branches in order: `attention,mlp` when absent, or with a plug-in's.",
        parse=_branches,
    )
    activation_function: str = _shape(
        "gelu",
        "The MLP's activation; `gelu` is the tanh form.",
        choices=ACTIVATIONS,
    )
    mlp_glu: bool = _shape(False, "A gated MLP, in experts too; with `silu` this is SwiGLU.")
    macaron: bool = _shape(False, "Half an MLP before attention and half after.")
    parallel_residual: bool = _shape(False, "Attention and the MLP read the same input, as in GPT-NeoX.")
    moe_layers: tuple[int, ...] | None = _shape(
        None, "Layers, from 0, whose MLP is a top-2 mixture of experts.", parse=list_of(int)
    )
    moe_params: Experts | None = _shape(
        None,
        "`moe_num_experts` (16), `moe_hidden_size` (`n_inner`) and `moe_loss_coef` (0.01).",
        parse=_experts,
    )
    moe_activation: str = _shape("relu", "The experts' activation.", choices=ACTIVATIONS)

    rmsnorm: bool = _shape(False, "RMSNorm instead of layer norm.")
    scalenorm: bool = _shape(False, "Norms in the layers have one scalar gain and no bias.")
    rezero: bool = _shape(False, "No norms in the layers; each branch has a gain that starts at 0.")
    norm_epsilon: float = _shape(1e-5, "Added to the variance in norms.", least=0)
    bias: bool = _shape(True, "Biases in projections and norms; `false` removes all of them.")
    qkv_bias: bool = _shape(False, "Biases on queries, keys and values too.")
    share_parameters: bool = _shape(False, "All layers use one set of weights.")
    no_weight_tie: bool = _shape(False, "An output matrix of its own instead of the embedding.")
    logit_softcap: float | None = _shape(None, "Logits become cap x tanh(logit / cap).", least=0.001)

    scale_by_depth: bool = setting(
        False, "Start the projections into the residual stream smaller in deep models."
    )
    scale_by_in: bool = setting(False, "Divide the MLP's initial weights by the root of their input width.")
    embed_dropout: float = setting(0.0, "Dropout on embeddings.", least=0, below=1)
    attn_dropout: float = setting(0.0, "Dropout on attention weights.", least=0, below=1)
    res_dropout: float = setting(
        0.0, "Dropout on each branch before it joins the residual stream.", least=0, below=1
    )
    z_loss: float = setting(1e-4, "Weight of the squared log of the softmax's sum in the objective.", least=0)

    @property
    def vocab_size(self) -> int:
        assert self.n_vocab is not None, "n_vocab is filled in from the tokenizer before a model is built"
        return self.n_vocab

    @property
    def positions(self) -> int:
        return self.n_positions or self.n_ctx

    @property
    def inner_size(self) -> int:
        return self.n_inner or 4 * self.n_embd

    @property
    def kv_heads(self) -> int:
        return self.n_kv_head or self.n_head

    @property
    def features_per_head(self) -> int:
        return self.head_size or self.n_embd // self.n_head

    @property
    def rotary_features(self) -> int:
        return int(self.features_per_head * self.rotary_fraction)

    @property
    def layer_kinds(self) -> tuple[str, ...]:
        return self.attention_types or ("global",) * self.n_layer

    @property
    def layer_types(self) -> list[LayerType]:
        experts = set(self.moe_layers or ())
        return [LayerType(kind, index in experts) for index, kind in enumerate(self.layer_kinds)]

    @property
    def experts(self) -> Experts:
        return self.moe_params or Experts()

    @property
    def expert_size(self) -> int:
        return self.experts.moe_hidden_size or self.inner_size

    def structure(self) -> dict[str, Any]:
        """The keys that give weights their meaning, spelled out so that equal models compare equal."""
        fields, scalar = self.__dataclass_fields__.values(), self.query_pre_attn_scalar
        return {field.name: getattr(self, field.name) for field in fields if field.metadata["structural"]} | {
            "n_positions": self.positions,
            "n_inner": self.inner_size,
            "n_kv_head": self.kv_heads,
            "head_size": self.features_per_head,
            "attention_types": self.layer_kinds,
            "query_pre_attn_scalar": None if scalar == self.features_per_head else scalar,
            "rotary_scaling": self.rotary_scaling and self.rotary_scaling.spelled_out(self.positions),
            "moe_layers": self.moe_layers or None,
            "moe_params": vars(self.experts) if self.moe_layers else None,
        }

    def check_combinations(self) -> None:
        """Checks the keys that depend on others, which under `init_from` the stored model has yet to set."""
        self.check_masking(self.n_vocab, self.n_ctx)
        defaults = ARCHITECTURES[self.architecture]
        for key, needed in _NEEDS.items():
            is_set = getattr(self, key) not in (defaults.get(key), getattr(ModelSettings, key))
            if is_set and not getattr(self, needed):
                raise InputError(f"{key}: acts only with {needed}=true. Set that, or drop {key}.")
        if self.rotary_emb and (self.rotary_features % 2 or not self.rotary_features):
            raise InputError(
                f"rotary_fraction: {self.rotary_fraction} of a head's {self.features_per_head} features is "
                f"{self.rotary_features}. Make that an even number, at least 2."
            )
        if self.rotary_scaling and self.rotary_scaling.rope_type == "yarn" and self.rotary_base == 1:
            raise InputError("rotary_scaling: yarn needs a rotary_base above 1.")

    def __post_init__(self) -> None:
        if self.head_size is None and self.n_embd % self.n_head:
            raise InputError(
                f"n_head: {self.n_head} does not divide n_embd {self.n_embd}. Change one, or set head_size."
            )
        if self.n_head % self.kv_heads:
            raise InputError(f"n_kv_head: {self.n_kv_head} must divide n_head {self.n_head}.")
        if len(self.layer_kinds) != self.n_layer:
            raise InputError(
                f"attention_types: describes {len(self.layer_kinds)} layers, but n_layer is {self.n_layer}. "
                "Change one, or set attention_types=null for global attention everywhere."
            )
        if self.n_ctx > self.positions:
            raise InputError(
                f"n_ctx: {self.n_ctx} is longer than the model's {self.positions} positions. Lower n_ctx."
            )
        if self.rotary_emb and self.features_per_head % 2:
            raise InputError(f"rotary_emb: needs an even head size, not {self.features_per_head}.")
        if self.axial_pos_emb is not None:
            sizes = self.axial_pos_emb
            if len(sizes) != 2 or min(sizes) < 1 or sizes[0] * sizes[1] < self.n_ctx:
                raise InputError(f"axial_pos_emb: needs two sizes whose product covers n_ctx {self.n_ctx}.")
            if max(sizes) > limits.CONTEXT:
                raise InputError(f"axial_pos_emb: a size must be at most {limits.CONTEXT}, not {max(sizes)}.")
        for layer in self.moe_layers or ():
            if not 0 <= layer < self.n_layer:
                raise InputError(
                    f"moe_layers: there is no layer {layer}; they run from 0 to {self.n_layer - 1}."
                )
        if self.moe_layers and "mlp" not in (self.branches or BRANCHES):
            raise InputError(
                "moe_layers: its experts take the place of the mlp, which branches lacks. Add it."
            )
        if self.scalenorm and self.rmsnorm:
            raise InputError("scalenorm and rmsnorm are two kinds of norm. Set one of them to false.")
