"""Where each of our parameters lies among transformers' tensors."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from gpt_mesh.config import ModelSettings
from gpt_mesh.config.model import LayerType

_PROJECTIONS = ("attention/query", "attention/key", "attention/value")
HEAD = "lm_head.weight"


class Share(NamedTuple):
    """A tensor's outputs fall into `groups` of `total` each. Of each group, those from `start` to `stop`."""

    groups: int
    start: int
    stop: int
    total: int


@dataclass(frozen=True)
class TensorName:
    tensor: str  # For experts, `{}` stands for each one's number.
    inputs: int = 0  # How many of our leading dimensions are the matrix's rows; 0 for a vector.
    transposed: bool = False  # `Linear` stores [outputs, inputs].
    share: Share | None = None  # If it holds several projections.
    experts: int = 0
    is_filter: bool = False  # `Conv1d` stores [outputs, 1, inputs].

    @property
    def tensors(self) -> list[str]:
        return [self.tensor.format(index) for index in range(self.experts)] or [self.tensor]

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Of one of `tensors`, from our shape without its experts."""
        columns = self.share.groups * self.share.total if self.share else math.prod(shape[self.inputs :])
        if not self.inputs:
            return (columns,)
        rows = math.prod(shape[: self.inputs])
        return (columns, *[1] * self.is_filter, rows) if self.transposed else (rows, columns)

    def order(self, rank: int) -> list[int]:
        """Our dimensions in the order in which they are stored."""
        return [*range(self.inputs, rank), *range(self.inputs)] if self.transposed else list(range(rank))

    def part_of(self, stored: np.ndarray) -> np.ndarray:
        """A view of our part of a stored tensor: [inputs, groups, outputs of each]."""
        matrix = stored.reshape(len(stored), -1).T if self.transposed or not self.inputs else stored
        groups, start, stop, _ = self.share or (1, 0, None, None)
        return matrix.reshape(len(matrix), groups, -1)[..., start:stop]


@dataclass(frozen=True)
class _Names:
    prefix: str  # A model that was saved without its head lacks it.
    layers: str
    tokens: str
    positions: str | None
    final_norm: str
    in_layer: dict[str, str]
    transposed: bool = True
    by_head: bool = False  # Whether attention's projections that share a tensor take turns head by head.
    dense_bias: bool = True  # Whether projections other than queries, keys and values can have a bias.
    head: str = HEAD
    mixture: dict[str, str] = field(default_factory=dict)  # In place of the MLP.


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
_MIXTRAL = {
    "mlp/router": "block_sparse_moe.gate",
    **{
        f"mlp/experts/{x}": f"block_sparse_moe.experts.{{}}.w{n}"
        for n, x in enumerate(["gate", "out", "in"], 1)
    },
}
_QWEN3_MOE = {
    "mlp/router": "mlp.gate",
    **{
        f"mlp/experts/{x}": f"mlp.experts.{{}}.{y}_proj"
        for x, y in (("in", "up"), ("gate", "gate"), ("out", "down"))
    },
}
# Projections that share a tensor lie there in this order.
_PHI3 = {
    **{part: _LLAMA.in_layer[part] for part in ("attention_norm", "mlp_norm", "attention/output", "mlp/out")},
    **dict.fromkeys(_PROJECTIONS, "self_attn.qkv_proj"),
    **dict.fromkeys(["mlp/gate", "mlp/in"], "mlp.gate_up_proj"),
}
_OLMO2 = {
    **{part: module for part, module in _LLAMA.in_layer.items() if "/" in part},
    **{part: module for part, module in _GEMMA_NORMS.items() if "post" in part},
}
_DELTA = {
    **dict.fromkeys(_PROJECTIONS, "linear_attn.in_proj_qkv"),
    "attention/gate": "linear_attn.in_proj_z",
    "attention/decay": "linear_attn.in_proj_a",
    "attention/strength": "linear_attn.in_proj_b",
    "attention/output_norm": "linear_attn.norm",
    "attention/output": "linear_attn.out_proj",
}
_NAMES = {
    "mixtral": replace(_LLAMA, mixture=_MIXTRAL),
    "qwen3_moe": replace(_LLAMA, mixture=_QWEN3_MOE),
    "phi3": replace(_LLAMA, in_layer=_PHI3),
    "olmo2": replace(_LLAMA, in_layer=_OLMO2),
    "qwen3_5_text": replace(
        _LLAMA, in_layer=_LLAMA.in_layer | {"attention/gate": "self_attn.q_proj"}, by_head=True
    ),
    "gpt2": _GPT2,
    "gpt_neo": _GPT_NEO,
    "gpt_neox": _GPT_NEOX,
    **dict.fromkeys(["llama", "mistral", "qwen3", "smollm3"], _LLAMA),
    "qwen2": replace(_LLAMA, dense_bias=False),
    **dict.fromkeys(["gemma2", "gemma3_text"], _GEMMA),
}
_QK_NORMS = {"attention/query_norm": "self_attn.q_norm", "attention/key_norm": "self_attn.k_norm"}


def head_of(model_type: str) -> str:
    return _NAMES[model_type].head


def full_name(model_type: str, tensor: str) -> str:
    """A stored tensor's name as `places_of` spells it."""
    names, tensor = _NAMES[model_type], re.sub(r"^(model\.)?language_model\.", "", tensor)
    return names.head if tensor in (HEAD, names.head) else names.prefix + tensor.removeprefix(names.prefix)


def places_of(model_type: str, settings: ModelSettings) -> dict[str, TensorName]:
    """By our names, for `settings` that were read from a config of this type."""
    names = _NAMES[model_type]
    places = {"token_embedding": TensorName(f"{names.prefix}{names.tokens}.weight", 1)}
    if names.positions:
        places["position_embedding"] = TensorName(f"{names.prefix}{names.positions}.weight", 1)
    for index, layer in enumerate(settings.layer_types):
        for name, place in _in_layer(names, settings, layer):
            places[f"layer_{index}/{name}"] = replace(
                place, tensor=f"{names.prefix}{names.layers}.{index}.{place.tensor}"
            )
    places.update(_norm(settings, "final_norm", names.prefix + names.final_norm))
    if settings.no_weight_tie:
        places["output/weight"] = TensorName(names.head, 1)
    return places


def _in_layer(names: _Names, settings: ModelSettings, layer: LayerType) -> Iterator[tuple[str, TensorName]]:
    modules, is_delta = names.in_layer | (_QK_NORMS if settings.qk_norm else {}), layer.attention == "delta"
    for start, others in {
        "attention/": _DELTA if is_delta else {},
        "mlp/": names.mixture if layer.has_experts else {},
    }.items():
        if others:
            modules = {
                part: module for part, module in modules.items() if not part.startswith(start)
            } | others
    for part, module in modules.items():
        if part.endswith("_norm"):
            yield from _norm(settings, part, module)
            continue
        beside = [other for other in modules if modules[other] == module]
        share = _share(settings, beside, part, names.by_head, is_delta) if len(beside) > 1 else None
        inputs, experts = (
            3 if part == "attention/output" else 1,
            settings.experts.moe_num_experts * ("{}" in module),
        )
        weight = TensorName(f"{module}.weight", inputs, names.transposed, share, experts)
        yield part if part == "mlp/router" else f"{part}/weight", weight
        if settings.bias and (settings.qkv_bias if part in _PROJECTIONS else names.dense_bias):
            yield f"{part}/bias", TensorName(f"{module}.bias", share=share)
        if is_delta and part in _PROJECTIONS:
            yield f"{part}/filter", replace(weight, tensor="linear_attn.conv1d.weight", is_filter=True)
    if is_delta:
        yield "attention/decay/bias", TensorName("linear_attn.dt_bias")
        yield "attention/decay/log_gain", TensorName("linear_attn.A_log")


def _norm(settings: ModelSettings, ours: str, theirs: str) -> Iterator[tuple[str, TensorName]]:
    yield f"{ours}/gain", TensorName(f"{theirs}.weight")
    if not settings.rmsnorm:
        yield f"{ours}/bias", TensorName(f"{theirs}.bias")


def _share(settings: ModelSettings, parts: list[str], part: str, by_head: bool, is_delta: bool) -> Share:
    heads, size = [settings.n_head, settings.kv_heads, settings.kv_heads], settings.features_per_head
    if is_delta:
        heads, size = (
            [settings.delta.heads, settings.delta.heads, settings.delta.value_heads],
            settings.delta.head_size,
        )
    outputs = {name: count * size for name, count in zip(_PROJECTIONS, heads, strict=True)}
    outputs["attention/gate"] = outputs["attention/query"]
    groups = settings.n_head if by_head and not is_delta else 1
    sizes, at = [outputs.get(name, settings.inner_size) // groups for name in parts], parts.index(part)
    return Share(groups, sum(sizes[:at]), sum(sizes[: at + 1]), sum(sizes))
