"""Our parameters as llama.cpp's tensors. A matrix is [outputs, inputs]."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpt_mesh import ops
from gpt_mesh.config import ModelSettings
from gpt_mesh.export.llama_cpp.architectures import QKV, Architecture, query_factor
from gpt_mesh.export.weights import Exported
from gpt_mesh.model import parameters_of
from gpt_mesh.model.rotary import rotation
from gpt_mesh.model.variants import VARIANTS

_TABLES = {"token_embedding": "token_embd", "position_embedding": "position_embd", "output/weight": "output"}
_QKV = {"attention/query": "attn_q", "attention/key": "attn_k", "attention/value": "attn_v"}
_PARTS = {
    **_QKV,
    "final_norm": "output_norm",
    "attention_norm": "attn_norm",
    "attention/query_norm": "attn_q_norm",
    "attention/key_norm": "attn_k_norm",
    "attention/output": "attn_output",
    "attention_post_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "mlp/in": "ffn_up",
    "mlp/gate": "ffn_gate",
    "mlp/out": "ffn_down",
    "mlp_post_norm": "post_ffw_norm",
    "mlp/router": "ffn_gate_inp",
    "mlp/experts/in": "ffn_up_exps",
    "mlp/experts/gate": "ffn_gate_exps",
    "mlp/experts/out": "ffn_down_exps",
}
_FACTORS = {"llama3": ["rope_freqs"], "longrope": ["rope_factors_short", "rope_factors_long"]}
_DELTA = {
    **QKV,
    **{f"{part}/filter": "ssm_conv1d" for part in QKV},
    "attention/gate": "attn_gate",
    "attention/decay": "ssm_alpha",
    "attention/decay/bias": "ssm_dt",
    "attention/decay/log_gain": "ssm_a",
    "attention/strength": "ssm_beta",
    "attention/output_norm": "ssm_norm",
    "attention/output": "ssm_out",
}


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[], np.ndarray]


def tensors_of(
    model: Exported, architecture: Architecture, theirs: ModelSettings, n_tokens: int
) -> dict[str, Tensor]:
    """By name. Rows from `n_tokens` on are left out, since llama.cpp would draw them and we never do."""
    parts: dict[str, list[Tensor]] = {}
    for name, tensor in _pieces(model, architecture, theirs, n_tokens):
        parts.setdefault(name, []).append(tensor)
    tensors = {name: _joined(name, some, theirs) for name, some in parts.items()}
    if not architecture.ties_head:
        tensors.setdefault("output.weight", tensors["token_embd.weight"])
    scaled = np.array(rotation(theirs, "global").frequencies)
    # Both of longrope's are those in force, so that llama.cpp's context does not choose.
    for name in _FACTORS.get(theirs.rotary_scaling.rope_type, []) if theirs.rotary_scaling else []:
        factors = theirs.rotary_base ** -(np.arange(len(scaled)) / len(scaled)) / scaled
        tensors[f"{name}.weight"] = Tensor(factors.shape, factors.copy)
    return tensors


def _pieces(
    model: Exported, architecture: Architecture, theirs: ModelSettings, n_tokens: int
) -> Iterator[tuple[str, Tensor]]:
    present, parameters = parameters_of(model.settings), dict(parameters_of(theirs))

    def read(parameter: ops.Parameter) -> np.ndarray:
        name, shape = parameter.name, parameter.shape
        return np.asarray(model.read(name, shape) if name in present else np.zeros(shape), np.float32)

    for name, one in list(parameters.items()):
        # llama.cpp's GPT-2 and GPT-NeoX need that bias.
        if not theirs.rmsnorm and name.endswith(tuple(f"{part}/weight" for part in QKV)):
            bias = replace(
                one, name=name.replace("weight", "bias"), shape=one.shape[1:], dims=one.dims[1:], row_dims=0
            )
            parameters.setdefault(bias.name, bias)
    for name, parameter in parameters.items():
        if name in _TABLES:
            shape = (parameter.shape[0] if "position" in name else n_tokens, parameter.shape[1])
            yield (
                f"{_TABLES[name]}.weight",
                Tensor(shape, functools.partial(_first_rows, read, parameter, shape[0])),
            )
        else:
            yield _piece(parameter, functools.partial(read, parameter), architecture, theirs)


def _first_rows(
    read: Callable[[ops.Parameter], np.ndarray], parameter: ops.Parameter, count: int
) -> np.ndarray:
    return read(parameter)[:count]


def _piece(
    parameter: ops.Parameter,
    read: Callable[[], np.ndarray],
    architecture: Architecture,
    theirs: ModelSettings,
) -> tuple[str, Tensor]:
    name, shape, cut, dims = (
        parameter.name,
        parameter.shape,
        parameter.row_dims,
        [x.name for x in parameter.dims],
    )
    layer, _, rest = (
        name.removeprefix("layer_").partition("/") if name.startswith("layer_") else ("", "", name)
    )
    part, _, kind = rest.rpartition("/")
    is_delta, lead = bool(layer) and theirs.layer_kinds[int(layer)] == "delta", dims.count("experts")
    names = _PARTS | dict(architecture.names) | (_DELTA if is_delta else {})
    wanted = (*shape[:lead], math.prod(shape[cut:]), *[math.prod(shape[lead:cut])] * bool(cut))

    def converted() -> np.ndarray:
        value = read()
        if is_delta and "group" in dims:  # There, value heads go through the key heads in turn.
            value = value.swapaxes(dims.index("heads"), dims.index("group"))
        value = value.reshape(*wanted[:lead], -1, wanted[lead]).swapaxes(-1, -2).reshape(wanted)
        if kind == "log_gain":
            return -np.exp(value)
        if kind == "gain" and part != "attention/output_norm":
            value = value + VARIANTS[theirs.architecture].gain_offset
        if part == ("attention/query_norm" if theirs.qk_norm else "attention/query") and not is_delta:
            value = value * query_factor(architecture, theirs)
        if architecture.interleaves and part in ("attention/query", "attention/key"):
            value = (
                value.reshape(-1, 2, theirs.features_per_head // 2, *wanted[1:])
                .swapaxes(1, 2)
                .reshape(wanted)
            )
        return value

    stored = f"blk.{layer}." * bool(layer) + (names.get(rest) or names[part])
    return stored + {"bias": ".bias", "log_gain": ""}.get(kind, ".weight"), Tensor(wanted, converted)


def _joined(name: str, parts: list[Tensor], settings: ModelSettings) -> Tensor:
    """A gate comes before the MLP's input, and after each head's queries."""
    if len(parts) == 1:
        return parts[0]
    parts, groups = parts[::-1] if ".ffn_up." in name else parts, settings.n_head if ".attn_q." in name else 1
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Tensor(
        shape, lambda: np.concatenate([part.read().reshape(groups, -1) for part in parts], 1).reshape(shape)
    )
