"""LoRA adapters as peft stores them: a folder that holds them, and names the model that they adapt."""

import dataclasses
import os
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpt_mesh import files, hub
from gpt_mesh.checkpoint import hugging_face
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel, safetensors
from gpt_mesh.checkpoint.hugging_face.names import HEAD, TensorName, head_of
from gpt_mesh.checkpoint.hugging_face.safetensors import StoredTensor
from gpt_mesh.config import Config
from gpt_mesh.config.declare import list_of, of_kind, show
from gpt_mesh.config.reading import read_json_object
from gpt_mesh.config.tuning import TARGETS, TOKEN_ROWS
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.loading import LocalFolder

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Keys that change the arithmetic unless they are false or empty. Others, such as `bias`, show as extra tensors.
_UNSUPPORTED = ("use_dora", "use_qalora", "lora_bias", "layer_replication", "alora_invocation_tokens")
# Other ways to start an adapter, such as PiSSA, change the base model too, and the folder does not hold that.
_KEEP_BASE = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def tensor_names(place: TensorName) -> tuple[str, str]:
    """What peft calls the two matrices that adapt a tensor."""
    module = f"base_model.model.{module_of(place)}"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def module_of(place: TensorName) -> str:
    """transformers 5 stores GPT-NeoX's head under its old name, but loads it as every other family's."""
    return (HEAD if place.tensor == head_of("gpt_neox") else place.tensor).removesuffix(".weight")


def rows_name(module: str) -> str:
    """What peft calls the rows of trainable tokens. They replace the base's rows, whatever the name suggests."""
    return f"base_model.model.{module}.token_adapter.trainable_tokens_delta"


def outputs_of(b: np.ndarray, place: TensorName) -> np.ndarray:
    """A view of peft's B [outputs, rank]: the rows of one projection, which may share a tensor with others."""
    if not place.share:
        return b
    return b.reshape(place.share.groups, place.share.total, -1)[:, place.share.start : place.share.stop]


@dataclass(kw_only=True)
class AdaptedModel(HuggingFaceModel):
    base: str
    adapters: dict[str, tuple[StoredTensor, StoredTensor]]  # By our name for the projection.
    scales: dict[str, float]  # What B is multiplied by, where its own scale is not the config's.
    rows: dict[str, tuple[list[int], StoredTensor]]  # By our name for the table: ids, and the rows for them.

    @property
    def dtype(self) -> str:
        return "F32"  # Merged weights would be rounded in any other.

    def has(self, name: str) -> bool:
        projection, _, last = name.rpartition("/")
        is_adapter = projection in self.adapters and last in ("lora_a", "lora_b")
        return super().has(name) or is_adapter or (bool(self.rows) and name in TOKEN_ROWS.values())

    def read(self, name: str, shape: tuple[int, ...], region: tuple[slice, ...]) -> Any:
        if name in TOKEN_ROWS.values():  # peft's rows are whole, so they are in the table itself.
            return np.zeros([span.stop - span.start for span in region], np.float32)
        if name in self.rows:
            return self._read_table(name, shape, region)
        if super().has(name):
            return super().read(name, shape, region)
        projection, is_b = name.rpartition("/")[0], name.endswith("lora_b")
        tensor, rank = self.adapters[projection][is_b], self.settings["lora_rank"]
        value = tensor.read(tensor.shape, tuple(slice(0, size) for size in tensor.shape)).astype(np.float32)
        try:
            if is_b:
                value = outputs_of(value, self.places[f"{projection}/weight"]) * self.scales[projection]
            value = value.reshape(-1, value.shape[-1]) if is_b else value.T
            # An adapter of a lower rank than others is filled up with zeros.
            value = np.pad(value, [(0, 0), (0, rank - value.shape[1])])
            return (value.T if is_b else value).reshape(shape)[region]
        except ValueError:
            raise InputError(
                f"{tensor.path}: its {projection} does not fit {self.base}. Check {CONFIG}'s base model."
            ) from None

    def _read_table(self, name: str, shape: tuple[int, ...], region: tuple[slice, ...]) -> np.ndarray:
        (span, columns), (ids, tensor) = region, self.rows[name]
        known = self.tensors[self.places[name].tensor].shape[0]
        value = np.zeros([x.stop - x.start for x in region], np.float32)
        if (stop := min(span.stop, known)) > span.start:
            old = super().read(name, (known, shape[1]), (slice(span.start, stop), columns))
            value[: len(old)] = old
        places = np.array(ids) - span.start
        inside = (places >= 0) & (places < len(value))
        value[places[inside]] = tensor.read(tensor.shape, (slice(0, len(ids)), columns))[inside]
        return value


def is_adapter(folder: str) -> bool:
    names = files.list_dir(folder)
    return CONFIG in names and hugging_face.CONFIG not in names


def open_adapter(folder: str) -> AdaptedModel:
    path = files.join(folder, CONFIG)
    stored = read_json_object(path)
    _check(path, stored)
    base = hugging_face.open_model(_base_of(path, stored))
    if not files.exists(files.join(folder, WEIGHTS)):
        raise InputError(f"{folder}: holds no {WEIGHTS}. Save the adapter with peft's `save_pretrained`.")
    tensors = safetensors.read_header(files.join(folder, WEIGHTS))
    rows = _take_rows(path, stored, base, tensors)
    weights = {name.removesuffix("/weight"): place for name, place in base.places.items() if place.inputs}
    weights = {name: place for name, place in weights.items() if name.partition("/")[2] in TARGETS}
    targets = {name.partition("/")[2] for name, place in weights.items() if tensor_names(place)[0] in tensors}
    names = {
        name: tensor_names(place) for name, place in weights.items() if name.partition("/")[2] in targets
    }
    wanted = {name for pair in names.values() for name in pair}
    usable = {
        name
        for name, x in tensors.items()
        if x.dtype in safetensors.DTYPES and len(x.shape) == 2 and all(x.shape)
    }
    if odd := sorted((set(tensors) - wanted) | (wanted - usable)) or ([] if wanted else ["any tensor"]):
        raise InputError(
            f"{folder}: cannot use {odd[0]}. Only LoRA on the same projections of every layer is supported; "
            "merge this adapter with peft's `merge_and_unload`, and give the saved model."
        )
    adapters = {name: (tensors[a], tensors[b]) for name, (a, b) in names.items()}
    scales = {name: _scale(path, stored, weights[name], a.shape[0]) for name, (a, _) in adapters.items()}
    rank, scale = max(a.shape[0] for a, _ in adapters.values()), max(scales.values())
    settings = base.settings | {
        "lora_rank": rank,
        "lora_alpha": scale * rank,
        "lora_targets": sorted(targets),
    }
    if ids := sorted({id_ for ids, _ in rows.values() for id_ in ids}):
        settings |= {"lora_token_ids": ids, "n_vocab": max(base.settings["n_vocab"], ids[-1] + 1)}
    Config(settings)
    own: dict[str, Any] = {
        "path": folder,
        "name": os.path.basename(os.path.abspath(folder)),
        "settings": settings,
    }
    if files.exists(files.join(folder, "tokenizer.json")):
        own["tokenizer"] = LocalFolder(folder)
    fields = {field.name: getattr(base, field.name) for field in dataclasses.fields(base)}
    relative = {name: x / scale if scale else 1.0 for name, x in scales.items()}
    return AdaptedModel(**fields | own, base=base.path, adapters=adapters, scales=relative, rows=rows)


def base_of(folder: str) -> str:
    """The model that the adapter in this folder names."""
    path = files.join(folder, CONFIG)
    return _base_of(path, read_json_object(path))


def _take_rows(
    path: str, stored: dict[str, Any], base: HuggingFaceModel, tensors: dict[str, StoredTensor]
) -> dict[str, tuple[list[int], StoredTensor]]:
    """Takes the rows of peft's trainable tokens out of `tensors`."""
    key, rows = "trainable_token_indices", {}
    modules = {name: module_of(base.places[name]) for name in TOKEN_ROWS if name in base.places}
    indices = stored.get(key) or {}
    indices = indices if isinstance(indices, dict) else {modules["token_embedding"]: indices}
    known, width = base.settings["n_vocab"], base.settings["n_embd"]
    head = HEAD.removesuffix(".weight")
    for name, module in modules.items():
        for spelling in module, base.places[name].tensor.removesuffix(".weight"):
            listed = next((x for end, x in indices.items() if f".{spelling}".endswith(f".{end}")), None)
            if listed and (tensor := tensors.pop(rows_name(spelling), None)):
                ids = list(list_of(int)(f"{path}: {key}", listed))
                if (
                    min(ids) < 0
                    or tensor.shape != (len(ids), width)
                    or tensor.dtype not in safetensors.DTYPES
                ):
                    raise InputError(
                        f"{path}: {key} does not fit the rows in {WEIGHTS}. Save the adapter again."
                    )
                rows[name] = ids, tensor
    # peft also stores a tied head's rows, which are the embedding's.
    tied = tensors.get(rows_name(head))
    if tied and len(modules) == 1 and rows and tied.equals(rows["token_embedding"][1]):
        del tensors[rows_name(head)]
    size = max([known, *(max(ids) + 1 for ids, _ in rows.values())])
    for name, module in modules.items():
        if len({id_ for id_ in (rows[name][0] if name in rows else ()) if id_ >= known}) < size - known:
            raise InputError(
                f"{path}: {key} goes up to {size - 1}, but {base.path} has {known} tokens, and the adapter lacks "
                f"some other rows of {module}. Merge it with peft's `merge_and_unload`, and give the saved model."
            )
    return rows


def _check(path: str, stored: dict[str, Any]) -> None:
    refused = [key for key in _UNSUPPORTED if stored.get(key)]
    refused += ["peft_type"] * (stored.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (str(stored.get("init_lora_weights")).lower() not in _KEEP_BASE)
    for key in refused:
        raise InputError(
            f"{path}: {key} is {show(stored.get(key))}, and only plain LoRA is supported. Merge this adapter with "
            "peft's `merge_and_unload`, and give the saved model."
        )


def _base_of(path: str, stored: dict[str, Any]) -> str:
    name = stored.get("base_model_name_or_path")
    if isinstance(name, str) and "\0" not in name and files.is_dir(name):
        return name
    if isinstance(name, str) and name.startswith(hub.PREFIX):
        return name
    # A name that starts with a folder of this machine is a path that has gone.
    if isinstance(name, str) and hub.is_name(name) and not files.is_dir(name.partition("/")[0]):
        return hub.PREFIX + name + (f"@{stored['revision']}" if stored.get("revision") else "")
    raise InputError(
        f"{path}: base_model_name_or_path is {show(name)}. Set it to the model's folder, or to hf:NAME on the hub."
    )


def _scale(path: str, stored: dict[str, Any], place: TensorName, rank: int) -> float:
    module, alpha = module_of(place), stored.get("lora_alpha", 8)
    patterns = stored.get("alpha_pattern") or {}
    # peft takes these keys as regular expressions. A stranger's could run for ever, so only names are accepted.
    if not isinstance(patterns, dict) or not all(re.fullmatch(r"[\w.]+", key) for key in patterns):
        raise InputError(f"{path}: alpha_pattern must have plain module names as its keys. Spell them out.")
    alpha = next((x for key, x in patterns.items() if f".{module}".endswith(f".{key}")), alpha)
    return of_kind(f"{path}: lora_alpha", alpha, float) / (rank**0.5 if stored.get("use_rslora") else rank)
