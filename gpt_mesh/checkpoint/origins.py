"""Where a run came from: its data, its `init_from`, that model's own, and so on."""

import contextlib
import os
from collections.abc import Iterable
from typing import Any

from gpt_mesh import files, hub
from gpt_mesh.checkpoint import native, peft
from gpt_mesh.checkpoint.source import Source
from gpt_mesh.config import Config
from gpt_mesh.config.post_training import MODELS
from gpt_mesh.config.run import DATA
from gpt_mesh.errors import InputError

_MOST = 64


def record(config: Config, resumed: str | None) -> dict[str, Any]:
    """The fields of a checkpoint that say how its run began. They outlast any change of folder or of keys."""
    if not (resumed and native.is_complete(resumed)):
        return {"origins": lineage(filter(None, [config.run.init_from])), "first_seed": config.run.seed}
    checkpoint = native.Checkpoint.open(resumed)
    return {
        "origins": checkpoint.manifest["origins"] or lineage(of(checkpoint)),
        "first_seed": seed_of(checkpoint),
    }


def seed_of(checkpoint: native.Checkpoint) -> int:
    seed = checkpoint.manifest["first_seed"]
    return checkpoint.config.run.seed if seed is None else seed


def of(source: Source) -> list[str]:
    """The models that this one names as its origins, nearest first. Some may be gone."""
    if isinstance(source, peft.AdaptedModel):
        return [source.base]
    if not isinstance(source, native.Checkpoint):
        return []
    paths, given = source.manifest["origins"], source.config.run.init_from
    if given and not paths:  # Version 2 records none.
        paths = [absolute(given, source.manifest["working_folder"])]
    # A relative path still leads there if the whole project has moved.
    return paths + ([given] if given and not given.startswith(hub.PREFIX) and files.is_dir(given) else [])


def lineage(paths: Iterable[str]) -> list[str]:
    """These models, then their origins, and theirs. Nothing is downloaded."""
    found = list(dict.fromkeys(map(absolute, paths)))[:_MOST]
    for path in found:
        with contextlib.suppress(InputError):
            earlier = dict.fromkeys(map(absolute, _named_by(path)))
            found += [each for each in earlier if each not in found][: _MOST - len(found)]
    return found


def models(paths: Iterable[str]) -> list[str]:
    """Every model in the lineage of these."""
    return [model for path in lineage(paths) for model in _models_at(path)]


def _models_at(path: str) -> list[str]:
    """A run may have gone on since it was started from, so its folder stands for each checkpoint, newest first."""
    return list(filter(native.is_complete, reversed(native.checkpoint_folders(path)))) or [path]


def absolute(path: str, working_folder: str = "") -> str:
    if path.startswith(hub.PREFIX):
        return hub.pinned(path)
    if files.is_url(path):
        return path
    return os.path.abspath(os.path.join(working_folder, os.path.expanduser(path)))


def _named_by(path: str) -> list[str]:
    if native.is_complete(folder := _models_at(path)[0]):
        return of(native.Checkpoint.open(folder))
    return [peft.base_of(path)] if peft.is_adapter(path) else []


def data_of(source: Source) -> dict[str, Any]:
    """The data and the other models that a stored model names, with paths that lead there from this working folder."""
    values = {key: source.settings[key] for key in (*DATA, *MODELS) if key in source.settings}
    if isinstance(source, native.Checkpoint):
        return {key: _found_from(_homes(source), value) for key, value in values.items()}
    return values


def _homes(checkpoint: native.Checkpoint) -> list[str]:
    """Where the run's relative paths began: its working folder, or that folder's new place if it has moved."""
    homes = [checkpoint.manifest["working_folder"]]
    inside = os.sep + os.path.normpath(checkpoint.config.model_path)
    if (run := os.path.dirname(os.path.abspath(checkpoint.path))).endswith(inside):
        homes.append(run.removesuffix(inside))
    return homes


def _found_from(homes: list[str], value: Any) -> Any:
    """Data paths as seen from here. A file of the same name in this folder comes last."""
    if isinstance(value, list):
        return [_found_from(homes, item) for item in value]
    if not isinstance(value, str) or files.is_url(value):
        return value
    for home in homes:
        if files.exists(there := os.path.join(home, value)) or files.glob(there):
            return value if os.path.realpath(home) == os.path.realpath(os.curdir) else there
    return value
