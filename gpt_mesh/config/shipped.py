"""What a shipped config gives. The user typed none of it, so it yields to the model, the data and a stored run."""

import os
from collections.abc import Collection, Mapping
from typing import Any

from gpt_mesh.config.reading import read_json_object, shipped_folder
from gpt_mesh.config.run import BATCHES

FINETUNE = "finetune"
_FITTED = (*BATCHES, "warmup_steps")
_DATA = ("datasets", "tokenizer")

Values = dict[str, Any]


def name_of(path: str) -> str | None:
    """None for a config of the user's own."""
    folder, file = os.path.split(os.path.realpath(path))
    return file.removesuffix(".json") if folder == os.path.realpath(shipped_folder()) else None


def for_pretraining(values: Mapping[str, Any]) -> tuple[Values, Values]:
    """The keys that count as given, and those that a short run may lower."""
    defaults = {key: values[key] for key in _FITTED if key in values}
    return {key: value for key, value in values.items() if key not in defaults}, defaults


def for_tuning(values: Mapping[str, Any], chosen: Collection[str] = ()) -> tuple[Values, Values]:
    """Under `init_from` the model and the recipe of a pretraining config give way to `finetune`."""
    given = {key: value for key, value in values.items() if key in _DATA or key in chosen}
    return given, read_json_object(str(shipped_folder() / f"{FINETUNE}.json"))
