"""A folder that peft loads: the LoRA adapters alone, and the rows of tokens that their base lacks."""

import json
import math
from collections import defaultdict

import numpy as np

from gpt_mesh import files
from gpt_mesh.checkpoint import adapters, peft
from gpt_mesh.checkpoint.hugging_face import config as hugging_face_config
from gpt_mesh.checkpoint.hugging_face import safetensors
from gpt_mesh.checkpoint.hugging_face.names import TensorName, places_of
from gpt_mesh.config import Config
from gpt_mesh.config.tuning import TOKEN_ROWS
from gpt_mesh.errors import InputError
from gpt_mesh.export import output
from gpt_mesh.export.base import base_of
from gpt_mesh.export.weights import Exported
from gpt_mesh.model import parameters_of


def write(model: Exported, folder: str) -> None:
    if not model.tuning.rank:
        raise InputError("format: peft holds LoRA adapters, and this model has none. Use --format hf.")
    stored = hugging_face_config.config_of(model.settings)
    places = places_of(stored["model_type"], Config(hugging_face_config.settings_of(stored)).model)
    shapes = {name: parameter.shape for name, parameter in parameters_of(model.settings).items()}
    by_tensor: dict[str, dict[str, TensorName]] = defaultdict(dict)
    for name, place in places.items():
        if name in shapes and adapters.adapter_of(name, model.tuning):
            by_tensor[place.tensor][name] = place
    tensors: dict[str, np.ndarray] = {}
    ranks = {}
    for tensor, parts in by_tensor.items():
        a, b = _joined(model, parts, shapes)
        tensors |= dict(zip(peft.tensor_names(next(iter(parts.values()))), (a, b), strict=True))
        ranks[".".join(tensor.split(".")[-3:-1])] = len(a)
    base = base_of(model)
    rows = _token_rows(model, places, base.token_ids)
    tensors |= {peft.rows_name(module): value for module, value in rows.items()}
    if not model.writes:
        return
    rank, scale = model.tuning.rank, model.tuning.scale
    fused = {module: each for module, each in ranks.items() if each != rank}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base.name,
        "revision": base.revision,
        "target_modules": sorted(ranks),
        "r": rank,
        "lora_alpha": scale * rank,
        "rank_pattern": fused,
        "alpha_pattern": {module: scale * each for module, each in fused.items()},
        "fan_in_fan_out": stored["model_type"] == "gpt2",
    }
    if rows:
        config["trainable_token_indices"] = dict.fromkeys(rows, base.token_ids)
    with output.staged(folder, "peft") as staging:
        shapes = {name: value.shape for name, value in tensors.items()}
        safetensors.write(files.join(staging, peft.WEIGHTS), shapes, "F32", tensors.values())
        files.write_bytes(files.join(staging, peft.CONFIG), json.dumps(config, indent=2).encode() + b"\n")
        if model.tokenizer:
            model.tokenizer.save(staging)


def _joined(
    model: Exported, parts: dict[str, TensorName], shapes: dict[str, tuple[int, ...]]
) -> tuple[np.ndarray, np.ndarray]:
    """peft's A and B for one of transformers' tensors. If that holds several projections, their ranks add up."""
    rank, (name, place) = model.tuning.rank, next(iter(parts.items()))
    cut = adapters.input_dims(name)
    outputs = place.share.groups * place.share.total if place.share else math.prod(shapes[name][cut:])
    a, b = [], np.zeros((outputs, rank * len(parts)), np.float32)
    for index, (name, place) in enumerate(parts.items()):
        names, shape = adapters.adapter_of(name, model.tuning), shapes[name]
        assert names
        a.append(model.read(names[0], (*shape[:cut], rank)).reshape(-1, rank).T)
        rows = peft.outputs_of(b, place)[..., index * rank : (index + 1) * rank]
        rows[...] = model.read(names[1], (rank, *shape[cut:])).reshape(rank, -1).T.reshape(rows.shape)
    return np.concatenate(a), b


def _token_rows(model: Exported, places: dict[str, TensorName], ids: list[int]) -> dict[str, np.ndarray]:
    """By module, the rows that peft puts in place of the base's."""
    shape, plain = (model.settings.vocab_size, model.settings.n_embd), model.merged()
    return {
        peft.module_of(places[name]): plain.read(name, shape)[ids]
        for name in TOKEN_ROWS
        if ids and name in places
    }
