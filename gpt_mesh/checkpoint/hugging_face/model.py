"""A Hugging Face model as a stored model: a folder, or `hf:NAME` on the hub."""

import itertools
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpt_mesh import files, hub
from gpt_mesh.checkpoint.hugging_face import config as hugging_face_config
from gpt_mesh.checkpoint.hugging_face import safetensors
from gpt_mesh.checkpoint.hugging_face.families import WRAPPERS
from gpt_mesh.checkpoint.hugging_face.names import TensorName, full_name, head_of, places_of
from gpt_mesh.checkpoint.hugging_face.safetensors import StoredTensor
from gpt_mesh.checkpoint.source import Source, whole_region
from gpt_mesh.config import Config, limits
from gpt_mesh.config.reading import read_json_object
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.loading import LocalFolder

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
# Masks and tables of frequencies, which older releases of transformers saved with the weights.
_BUFFER = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.rotary_emb\.inv_freq$")
# The parts that see images, and Qwen's layer that guesses ahead.
_BESIDE = re.compile(r"(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\.")

# A file's path by its name, or None where the folder or the repository has no such file.
_Find = Callable[[str], str | None]


@dataclass(kw_only=True)
class HuggingFaceModel(Source):
    places: dict[str, TensorName]
    tensors: dict[str, StoredTensor]

    @property
    def dtype(self) -> str:
        """The type that all weights are stored in; float32 if they differ."""
        dtypes = {self.tensors[name].dtype for place in self.places.values() for name in place.tensors}
        return dtypes.pop() if len(dtypes) == 1 and "F64" not in dtypes else "F32"

    def has(self, name: str) -> bool:
        return name in self.places

    def read(self, name: str, shape: tuple[int, ...], region: tuple[slice, ...]) -> Any:
        place = self.places[name]
        if not place.experts:
            return self._read(place, place.tensor, shape, region)
        return np.stack([self._read(place, one, shape[1:], region[1:]) for one in place.tensors[region[0]]])

    def _read(
        self, place: TensorName, name: str, shape: tuple[int, ...], region: tuple[slice, ...]
    ) -> np.ndarray:
        tensor, wanted = self.tensors[name], place.stored_shape(shape)
        if tensor.shape != wanted:
            raise InputError(
                f"{tensor.path}: {name} has shape {list(tensor.shape)}, but {CONFIG} describes "
                f"{list(wanted)}. Use the config that was saved with these weights."
            )
        if place.share:
            return place.part_of(tensor.read(wanted, whole_region(wanted))).reshape(shape)[region]
        order = place.order(len(shape))
        value = tensor.read(tuple(shape[i] for i in order), tuple(region[i] for i in order))
        return value.transpose([order.index(i) for i in range(len(shape))])


class TextPart(HuggingFaceModel):
    """The language model within a larger one, which transformers knows by other names."""


def is_model(model: str) -> bool:
    if model.startswith(hub.PREFIX):
        return True
    names = files.list_dir(model)
    if any(name.endswith(".safetensors") or name.startswith("pytorch_model") for name in names):
        return True
    config = files.join(model, CONFIG)
    return CONFIG in names and b'"model_type"' in files.read_limited(config, limits.SETTINGS_BYTES)


def open_model(model: str) -> HuggingFaceModel:
    """The config is checked before any weights are fetched."""
    find = _on_hub(model) if model.startswith(hub.PREFIX) else _in_folder(model)
    path = find(CONFIG)
    if path is None:
        raise InputError(f"{model}: holds no {CONFIG}. Give a folder that `save_pretrained` wrote.")
    stored = read_json_object(path)
    try:
        settings = hugging_face_config.settings_of(stored)
    except InputError as error:
        raise InputError(f"{model if model.startswith(hub.PREFIX) else path}: {error}") from None
    is_wrapped, stored = stored["model_type"] in WRAPPERS, hugging_face_config.text_part(stored)
    kind = stored["model_type"]
    head, places = head_of(kind), places_of(kind, Config(settings).model)
    found = _tensors(model, find)
    tensors = {full_name(kind, name): tensor for name, tensor in found.items() if not _BESIDE.match(name)}
    if left_out := sorted({match[2] for match in map(_BESIDE.match, found) if match}):
        note(f"{model}: only its language model is used and exported, without {' and '.join(left_out)}.")
    if head in tensors and "output/weight" not in places:  # Of two tied tensors, either may be the one saved.
        embedding = tensors.setdefault(places["token_embedding"].tensor, tensors[head])
        if embedding is tensors[head] or embedding.equals(tensors[head]):
            del tensors[head]
        else:
            note(f"{model}: {CONFIG} ties {head} to the embedding, but they differ. Both are kept, untied.")
            settings = hugging_face_config.settings_of(stored | {"tie_word_embeddings": False})
            places = places_of(kind, Config(settings).model)
    _check_tensors(model, {name for place in places.values() for name in place.tensors}, tensors)
    has_tokenizer = _first(model, find, ["tokenizer.json"], ["vocab.json", "merges.txt"])
    tokenizer = model if model.startswith(hub.PREFIX) else LocalFolder(model)
    name = hub.resolve(model.removeprefix(hub.PREFIX))[0] if model.startswith(hub.PREFIX) else model
    return (TextPart if is_wrapped else HuggingFaceModel)(
        path=model,
        name=os.path.basename(os.path.abspath(name)),
        settings=settings,
        tokenizer=tokenizer if has_tokenizer else None,
        places=places,
        tensors=tensors,
    )


def _tensors(model: str, find: _Find) -> dict[str, StoredTensor]:
    found = _first(model, find, [WEIGHTS], [INDEX])
    if WEIGHTS in found:
        return safetensors.read_header(found[WEIGHTS])
    if (index := found.get(INDEX)) is None:
        raise InputError(
            f"{model}: holds no {WEIGHTS}. PyTorch's .bin files are pickles, which can run code, and are not "
            "read. Convert them with transformers: load the model and call `save_pretrained`."
        )
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(name, str) for name in shards.values()):
        raise InputError(f'{index}: has no "weight_map" of file names. Copy or download it again.')
    tensors: dict[str, StoredTensor] = {}
    for name in sorted(set(shards.values())):
        if os.path.basename(name) != name:
            raise InputError(f"{index}: lists {name!r}, outside its folder. Keep all shards beside it.")
        if (path := find(name)) is None:
            raise InputError(f"{model}: lacks {name}, which {INDEX} lists. Copy or download it again.")
        tensors |= safetensors.read_header(path)
    return tensors


def _check_tensors(model: str, needed: set[str], tensors: dict[str, StoredTensor]) -> None:
    if missing := sorted(needed - set(tensors)):
        raise InputError(
            f"{model}: lacks the tensor {missing[0]}, which its {CONFIG} calls for. "
            "Use the config that was saved with these weights."
        )
    if extra := sorted(name for name in set(tensors) - needed if not _BUFFER.search(name)):
        raise InputError(
            f"{model}: holds the tensor {extra[0]}, which the language model of its {CONFIG} has no place for. "
            "Use a plain causal language model, with the config that was saved with it."
        )
    for name in sorted(needed):
        if tensors[name].dtype not in safetensors.DTYPES:
            raise InputError(
                f"{model}: {name} is stored as {tensors[name].dtype}. Quantized weights are not supported; "
                "use the model in float32, float16 or bfloat16."
            )


def _first(model: str, find: _Find, *choices: list[str]) -> dict[str, str]:
    """The paths of the first choice whose files all exist, by name.

    A choice that the hub's cache holds comes first: offline, asking for a file that does not exist is an error.
    """
    for names in sorted(choices, key=lambda names: not all(_is_cached(model, name) for name in names)):
        paths = list(itertools.takewhile(bool, map(find, names)))
        if len(paths) == len(names):
            return dict(zip(names, map(str, paths), strict=True))
    return {}


def _is_cached(model: str, name: str) -> bool:
    return model.startswith(hub.PREFIX) and hub.is_cached(model.removeprefix(hub.PREFIX), name)


def _in_folder(folder: str) -> _Find:
    names = files.list_dir(folder)
    return lambda name: files.join(folder, name) if name in names else None


def _on_hub(model: str) -> _Find:
    repository = model.removeprefix(hub.PREFIX)
    if not hub.is_name(repository):
        raise InputError(
            f"{model}: is not a hub name such as hf:openai-community/gpt2, or hf:NAME@REVISION. A folder "
            f"needs no {hub.PREFIX}."
        )

    def find(name: str) -> str | None:
        try:
            return hub.download(repository, name)
        except OSError as reason:
            raise InputError(
                f"{model}: the Hugging Face hub did not give its {name} ({reason}). Check the name, the "
                "connection and, for a gated model, HF_TOKEN; or download it and give the folder."
            ) from None

    return find
