"""Our parameters as llama.cpp's tensors. A matrix is [outputs, inputs]."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from gpt_mesh.checkpoint import adapters
from gpt_mesh.config import ModelSettings
from gpt_mesh.export.llama_cpp.architectures import Architecture, query_factor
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
    tensors = {name: some[0] if len(some) == 1 else _joined(some) for name, some in parts.items()}
    if (scaling := theirs.rotary_scaling) and scaling.rope_type == "llama3":
        scaled = np.array(rotation(theirs, "global").frequencies)
        factors = theirs.rotary_base ** -(np.arange(len(scaled)) / len(scaled)) / scaled
        tensors["rope_freqs.weight"] = Tensor(factors.shape, lambda: factors)
    return tensors


def _pieces(
    model: Exported, architecture: Architecture, theirs: ModelSettings, n_tokens: int
) -> Iterator[tuple[str, Tensor]]:
    present, head = parameters_of(model.settings), theirs.features_per_head
    scaled = "attention/query_norm" if theirs.qk_norm else "attention/query"

    def read(name: str, shape: tuple[int, ...], part: str, wanted: tuple[int, ...]) -> np.ndarray:
        value = np.asarray(model.read(name, shape) if name in present else np.zeros(shape), np.float32)
        if name in _TABLES:
            return value[: wanted[0]]
        value = value.reshape(wanted[::-1]).T
        if name.endswith("gain"):
            value = value + VARIANTS[theirs.architecture].gain_offset
        if part == scaled:
            value = value * query_factor(architecture, theirs)
        if architecture.interleaves and part in ("attention/query", "attention/key"):
            value = value.reshape(-1, 2, head // 2, *wanted[1:]).swapaxes(1, 2).reshape(wanted)
        return value

    shapes = {name: parameter.shape for name, parameter in parameters_of(theirs).items()}
    for name, shape in list(shapes.items()):
        if architecture.joins_qkv and name.endswith(tuple(f"{part}/weight" for part in _QKV)):
            shapes.setdefault(name.replace("weight", "bias"), shape[1:])
    for name, shape in shapes.items():
        layer, _, rest = name.partition("/") if name.startswith("layer_") else ("", "", name)
        part, _, kind = rest.rpartition("/")
        wanted: tuple[int, ...]
        if name in _TABLES:
            stored, wanted = _TABLES[name], (shape[0] if "position" in name else n_tokens, shape[1])
        else:
            stored = "attn_qkv" if architecture.joins_qkv and part in _QKV else _PARTS[part]
            cut = adapters.input_dims(name) if kind == "weight" else 0
            wanted = (math.prod(shape[cut:]), *[math.prod(shape[:cut])] * bool(cut))
        prefix = f"blk.{layer.removeprefix('layer_')}." * bool(layer)
        tensor = Tensor(wanted, functools.partial(read, name, shape, part, wanted))
        yield f"{prefix}{stored}.{'bias' if kind == 'bias' else 'weight'}", tensor


def _joined(parts: list[Tensor]) -> Tensor:
    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    return Tensor(shape, lambda: np.concatenate([part.read() for part in parts]))
