"""Where each of our parameters lies among transformers' tensors."""

import math
from dataclasses import dataclass, replace

from gpt_mesh.config import ModelSettings

_PROJECTIONS = ("attention/query", "attention/key", "attention/value")
HEAD = "lm_head.weight"


@dataclass(frozen=True)
class TensorName:
    tensor: str
    inputs: int = 0  # How many of our leading dimensions are the matrix's rows; 0 for a vector.
    transposed: bool = False  # `Linear` stores [outputs, inputs].
    third: int | None = None  # GPT-2 has queries, keys and values side by side.
    by_head: bool = False  # GPT-NeoX has them side by side within each head.

    @property
    def thirds_axis(self) -> int:
        """Where the three lie among our dimensions in their stored order."""
        return 1 if self.by_head else self.inputs

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        columns = math.prod(shape[self.inputs :]) * (1 if self.third is None else 3)
        if not self.inputs:
            return (columns,)
        rows = math.prod(shape[: self.inputs])
        return (columns, rows) if self.transposed else (rows, columns)

    def order(self, rank: int) -> list[int]:
        """Our dimensions in the order in which they are stored."""
        return [*range(self.inputs, rank), *range(self.inputs)] if self.transposed else list(range(rank))


@dataclass(frozen=True)
class _Names:
    prefix: str  # A model that was saved without its head lacks it.
    layers: str
    tokens: str
    positions: str | None
    final_norm: str
    in_layer: dict[str, str]
    transposed: bool = True
    by_head: bool = False
    dense_bias: bool = True  # Whether projections other than queries, keys and values can have a bias.
    head: str = HEAD


_GPT_NORMS = {"attention_norm": "ln_1", "mlp_norm": "ln_2"}
_GPT_MLP = {"mlp/in": "mlp.c_fc", "mlp/out": "mlp.c_proj"}
_GPT2 = _Names(
    "transformer.",
    "h",
    "wte",
    "wpe",
    "ln_f",
    {
        **_GPT_NORMS,
        **dict.fromkeys(_PROJECTIONS, "attn.c_attn"),
        "attention/output": "attn.c_proj",
        **_GPT_MLP,
    },
    transposed=False,
)
_GPT_NEO = _Names(
    "transformer.",
    "h",
    "wte",
    "wpe",
    "ln_f",
    {
        **_GPT_NORMS,
        **{name: f"attn.attention.{letter}_proj" for name, letter in zip(_PROJECTIONS, "qkv", strict=True)},
        "attention/output": "attn.attention.out_proj",
        **_GPT_MLP,
    },
)
_LLAMA = _Names(
    "model.",
    "layers",
    "embed_tokens",
    None,
    "norm",
    {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        **{name: f"self_attn.{letter}_proj" for name, letter in zip(_PROJECTIONS, "qkv", strict=True)},
        "attention/output": "self_attn.o_proj",
        "mlp/in": "mlp.up_proj",
        "mlp/gate": "mlp.gate_proj",
        "mlp/out": "mlp.down_proj",
    },
)
_GPT_NEOX = _Names(
    "gpt_neox.",
    "layers",
    "embed_in",
    None,
    "final_layer_norm",
    {
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
        **dict.fromkeys(_PROJECTIONS, "attention.query_key_value"),
        "attention/output": "attention.dense",
        "mlp/in": "mlp.dense_h_to_4h",
        "mlp/out": "mlp.dense_4h_to_h",
    },
    by_head=True,
    head="embed_out.weight",
)
_GEMMA_NORMS = {
    "attention_post_norm": "post_attention_layernorm",
    "mlp_norm": "pre_feedforward_layernorm",
    "mlp_post_norm": "post_feedforward_layernorm",
}
_GEMMA = replace(_LLAMA, in_layer=_LLAMA.in_layer | _GEMMA_NORMS)
_NAMES = {
    "gpt2": _GPT2,
    "gpt_neo": _GPT_NEO,
    "gpt_neox": _GPT_NEOX,
    **dict.fromkeys(["llama", "mistral", "qwen3"], _LLAMA),
    "qwen2": replace(_LLAMA, dense_bias=False),
    **dict.fromkeys(["gemma2", "gemma3_text"], _GEMMA),
}
_QK_NORMS = {"attention/query_norm": "self_attn.q_norm", "attention/key_norm": "self_attn.k_norm"}


def head_of(model_type: str) -> str:
    return _NAMES[model_type].head


def full_name(model_type: str, tensor: str) -> str:
    """A stored tensor's name as `places_of` spells it."""
    names = _NAMES[model_type]
    return names.head if tensor in (HEAD, names.head) else names.prefix + tensor.removeprefix(names.prefix)


def places_of(model_type: str, settings: ModelSettings) -> dict[str, TensorName]:
    """By our names, for `settings` that were read from a config of this type."""
    names = _NAMES[model_type]
    places = {"token_embedding": TensorName(f"{names.prefix}{names.tokens}.weight", 1)}
    if names.positions:
        places["position_embedding"] = TensorName(f"{names.prefix}{names.positions}.weight", 1)

    def add_norm(ours: str, theirs: str) -> None:
        places[f"{ours}/gain"] = TensorName(f"{theirs}.weight")
        if not settings.rmsnorm:
            places[f"{ours}/bias"] = TensorName(f"{theirs}.bias")

    for layer in range(settings.n_layer):
        for part, module in (names.in_layer | (_QK_NORMS if settings.qk_norm else {})).items():
            ours, theirs = f"layer_{layer}/{part}", f"{names.prefix}{names.layers}.{layer}.{module}"
            if part.endswith("_norm"):
                add_norm(ours, theirs)
                continue
            is_fused = list(names.in_layer.values()).count(module) > 1
            third = _PROJECTIONS.index(part) if is_fused else None
            inputs = 3 if part == "attention/output" else 1
            places[f"{ours}/weight"] = TensorName(
                f"{theirs}.weight", inputs, names.transposed, third, names.by_head
            )
            if settings.bias and (settings.qkv_bias if part in _PROJECTIONS else names.dense_bias):
                places[f"{ours}/bias"] = TensorName(f"{theirs}.bias", third=third, by_head=names.by_head)
    add_norm("final_norm", names.prefix + names.final_norm)
    if settings.no_weight_tie:
        places["output/weight"] = TensorName(names.head, 1)
    return places
