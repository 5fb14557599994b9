"""A folder that transformers loads: weights, config and tokenizer."""

import functools
import json
import math
from typing import Any

import numpy as np

from gpt_mesh import files
from gpt_mesh.checkpoint.hugging_face import CONFIG, INDEX, WEIGHTS, safetensors
from gpt_mesh.checkpoint.hugging_face import config as hugging_face_config
from gpt_mesh.checkpoint.hugging_face.names import places_of
from gpt_mesh.config import Config
from gpt_mesh.export import output
from gpt_mesh.export.weights import Exported
from gpt_mesh.model import parameters_of

SHARD_BYTES = 5 * 10**9

Shapes = dict[str, tuple[int, ...]]


def write(model: Exported, folder: str) -> None:
    stored = hugging_face_config.config_of(model.settings)
    # Their model may have biases that ours lacks.
    theirs = Config(hugging_face_config.settings_of(stored)).model
    places, parameters = places_of(stored["model_type"], theirs), parameters_of(theirs)
    present = parameters_of(model.settings)
    shapes: Shapes = {}
    parts: dict[
        str, list[tuple[str, int]]
    ] = {}  # For each of their tensors: our parameters, and which expert.
    for name, place in places.items():
        for expert, each in enumerate(place.tensors):
            shapes[each] = place.stored_shape(parameters[name].shape[bool(place.experts) :])
            parts.setdefault(each, []).append((name, expert))

    @functools.lru_cache(1)  # A matrix's experts follow one another.
    def read(name: str) -> np.ndarray:
        shape = parameters[name].shape
        return model.read(name, shape) if name in present else np.zeros(shape, np.float32)

    def tensor(wanted: str) -> np.ndarray:
        values = [
            (places[name], read(name)[at] if places[name].experts else read(name))
            for name, at in parts[wanted]
        ]
        place, value = values[0]
        if not place.share:
            return value.transpose(place.order(value.ndim)).reshape(shapes[wanted])
        joined = np.empty(shapes[wanted], np.float32)
        for place, value in values:
            part = place.part_of(joined)
            part[...] = value.reshape(part.shape)
        return joined

    if not model.writes:
        for name in shapes:
            tensor(name)
        return
    dtype = safetensors.DTYPES[model.dtype]
    shards = _shards(shapes, dtype.itemsize)
    generation = model.tokenizer.generation_config if model.tokenizer else {}
    special = {key: generation.get(key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
    # transformers trains no input embedding for the id that config.json names, so it must not be one that ends turns.
    if model.tokenizer and special["pad_token_id"] in model.tokenizer.end_ids:
        special["pad_token_id"] = None
    with output.staged(folder, "hf") as staging:
        for name, shard in shards.items():
            safetensors.write(files.join(staging, name), shard, model.dtype, map(tensor, shard))
        if len(shards) > 1:
            size = sum(map(math.prod, shapes.values())) * dtype.itemsize
            where = {key: name for name, shard in shards.items() for key in shard}
            _write_json(staging, INDEX, {"metadata": {"total_size": size}, "weight_map": where})
        # transformers 4 reads `torch_dtype`, and 5 `dtype`.
        _write_json(staging, CONFIG, stored | special | {"dtype": dtype.name, "torch_dtype": dtype.name})
        if model.tokenizer:
            model.tokenizer.save(staging)
            _write_json(staging, "generation_config.json", generation)


def _shards(shapes: Shapes, itemsize: int) -> dict[str, Shapes]:
    shards: list[Shapes] = [{}]
    for name, shape in shapes.items():
        if shards[-1] and sum(map(math.prod, [*shards[-1].values(), shape])) * itemsize > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = shape
    if len(shards) == 1:
        return {WEIGHTS: shapes}
    return {f"model-{i:05d}-of-{len(shards):05d}.safetensors": shard for i, shard in enumerate(shards, 1)}


def _write_json(folder: str, name: str, values: dict[str, Any]) -> None:
    files.write_bytes(files.join(folder, name), json.dumps(values, indent=2).encode() + b"\n")
