"""The settings that describe a model."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt_mesh.config import limits
from gpt_mesh.config.architectures import ARCHITECTURES
from gpt_mesh.config.declare import list_of, of_kind, one_of, setting, show
from gpt_mesh.config.experts import Experts, parse_experts, parse_layers
from gpt_mesh.config.objective import ObjectiveSettings
from gpt_mesh.config.rotary import ORIGINAL, RotaryScaling, parse_scaling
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
ATTENTION_KINDS = ("global", "local", "linear", "delta", "none")


# Keys that mean nothing unless another is true.
_NEEDS = {
    **dict.fromkeys(
        ["rotary_scaling", "rotary_fraction", "local_rotary_base", "no_rotary_interval"], "rotary_emb"
    ),
    "query_pre_attn_scalar": "scale_attention",
}
_DELTA = ("delta_heads", "delta_value_heads", "delta_head_size", "delta_conv_size")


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


class Delta(NamedTuple):
    heads: int
    value_heads: int
    head_size: int
    conv_size: int


class LayerType(NamedTuple):
    """All in which one layer's graph can differ from another's."""

    attention: str
    has_experts: bool
    rotates: bool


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
        "Each layer's attention: `global` (when absent), `local`, `linear`, `delta` or `none`. "
        "A flat list repeats.",
        parse=_attention_types,
    )
    local_attention_radius: int = _shape(
        256, "Positions that a local layer sees, its own included.", least=1, below=2**31
    )
    num_mem_kv: int = _shape(
        0, "Learned keys and values that every position of a global layer sees.", least=0, most=limits.CONTEXT
    )
    delta_heads: int | None = _shape(
        None, "Key heads of a `delta` layer; when absent, `n_kv_head`.", least=1, most=limits.WIDTH
    )
    delta_value_heads: int | None = _shape(
        None, "Its value heads; when absent, `delta_heads`.", least=1, most=limits.WIDTH
    )
    delta_head_size: int | None = _shape(
        None, "Features in each of those; when absent, `head_size`.", least=1, most=limits.WIDTH
    )
    delta_conv_size: int | None = _shape(
        None, "The tokens that its convolution sees; when absent, 4.", least=1, most=64
    )
    scale_attention: bool = _shape(False, "Divide attention scores by the root of the head size.")
    query_pre_attn_scalar: int | None = _shape(
        None, "Replaces the head size in `scale_attention`, as in Gemma.", least=1
    )
    attention_softcap: float | None = _shape(
        None, "Softmax attention's scores become cap x tanh(score / cap).", least=0.001
    )
    qk_norm: bool = _shape(False, "RMS-normalize queries and keys: each head's, or in `olmo2` all together.")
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
    no_rotary_interval: int | None = _shape(
        None, "Every so many layers, one has no positions at all, as in SmolLM3.", least=1
    )
    rotary_fraction: float = _shape(1.0, "The part of each head that rotary positions turn.", least=0, most=1)
    rotary_scaling: RotaryScaling | None = _shape(
        None,
        "Hugging Face's `rope_scaling`: `rope_type` (`linear`, `llama3`, `yarn` or `longrope`), `factor`, "
        "and that type's keys.",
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
        None, "Layers, from 0, whose MLP is a mixture of experts; or `all`.", parse=parse_layers
    )
    moe_params: Experts | None = _shape(
        None,
        "`moe_num_experts` (16), `moe_hidden_size` (`n_inner`), `moe_top_k` (2), `moe_normalize` (true) and "
        "`moe_loss_coef` (0.01).",
        parse=parse_experts,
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
        experts, interval = set(self.moe_layers or ()), self.no_rotary_interval or self.n_layer + 1
        return [
            LayerType(kind, index in experts, self.rotary_emb and (index + 1) % interval > 0)
            for index, kind in enumerate(self.layer_kinds)
        ]

    @property
    def delta(self) -> Delta:
        heads = self.delta_heads or self.kv_heads
        size = self.delta_head_size or self.features_per_head
        return Delta(heads, self.delta_value_heads or heads, size, self.delta_conv_size or 4)

    @property
    def is_recurrent(self) -> bool:
        """Whether some layer keeps one state for a whole text, instead of something for each token."""
        return "delta" in self.layer_kinds

    @property
    def longest_text(self) -> int:
        """`longrope` has other frequencies for long texts. Those are in force if `n_ctx` needs them, and else never."""
        if not (self.rotary_scaling and self.rotary_scaling.rope_type == "longrope"):
            return self.positions
        original = self.rotary_scaling.spelled_out(self.positions)[ORIGINAL]
        return min(original, self.positions) if self.n_ctx <= original else self.positions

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
            **dict(zip(_DELTA, self.delta if self.is_recurrent else [None] * len(_DELTA), strict=True)),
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
        for key in () if self.is_recurrent else filter(vars(self).get, _DELTA):
            raise InputError(f"{key}: acts only where attention_types has delta. Set that, or drop {key}.")
        if self.is_recurrent:
            self.require_causal("attention_types: delta", "Use global attention.")
        if self.delta.value_heads % self.delta.heads:
            raise InputError(f"delta_value_heads: must be a multiple of delta_heads, {self.delta.heads}.")
        if self.rotary_scaling:
            self.rotary_scaling.check_pairs(self.rotary_features // 2)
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
