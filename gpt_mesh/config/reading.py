"""Finding and reading a config file, and reading `key=value` overrides."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gpt_mesh import files
from gpt_mesh.config import limits
from gpt_mesh.config.charsets import encoding_of
from gpt_mesh.config.declare import show
from gpt_mesh.errors import InputError, suggest

# What other trainers call our keys, where spelling alone would suggest nothing or the wrong one.
_ELSEWHERE = {
    "block_size": "n_ctx",
    "learning_rate": "lr",
    "max_iters": "train_steps",
    "max_steps": "train_steps",
    "out_dir": "model_path",
    "output_dir": "model_path",
    "patience": "early_stopping",
    "steps": "train_steps",
}


def unknown_key(key: str, known: Iterable[str]) -> InputError:
    hint = suggest(_ELSEWHERE.get(key, key), known)
    hint = hint if hint.startswith("Did") else "`gpt-mesh train --help` lists the keys."
    return InputError(f"No config key is named {show(key)}. {hint}")


def shipped_folder() -> Path:
    """The shipped configs: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    return package / "configs" if (package / "configs").is_dir() else package.parent / "configs"


def find_config(name: str) -> str:
    stem = name.removesuffix(".json")
    folders = ["configs", str(shipped_folder())]
    is_name = os.path.basename(name) == name
    for path in [name, *(os.path.join(folder, f"{stem}.json") for folder in folders if is_name)]:
        if files.exists(path) and not files.is_dir(path):
            return path
    if is_name and stem == name:
        known = {
            entry[:-5] for folder in folders for entry in files.list_dir(folder) if entry.endswith(".json")
        }
        raise InputError(
            f'No config is named "{name}" in ./configs or among the shipped ones. {suggest(name, known)}'
        )
    raise InputError(
        f'{name}: no such config file. Give a JSON file, or the name of a config such as "tiny".'
    )


def read_json_object(path: str, may_be_pipe: bool = False) -> dict[str, Any]:
    """The JSON object in a file, in whichever encoding an editor saved it."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in pairs:
            if values.setdefault(key, value) is not value and values[key] != value:
                raise InputError(
                    f'{path}: "{key}" is given twice, as {show(values[key])} and {show(value)}. Keep one.'
                )
        return values

    content = files.read_limited(path, limits.SETTINGS_BYTES, may_be_pipe)
    try:
        text = content.decode(encoding_of(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}: line {line}: the text is not valid Unicode. Save it as UTF-8.") from None
    try:
        values = json.loads(text, object_pairs_hook=unique)
        check_depth(values)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}: line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}). "
            "Look for a missing or trailing comma, single quotes or a comment."
        ) from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError(
            f"{path}: is nested more than {limits.JSON_DEPTH} levels deep, or holds a number that is too long. "
            "Check that it is the right file."
        ) from None
    if not isinstance(values, dict):
        raise InputError(f'{path}: must hold one JSON object, such as {{"n_layer": 4}}.')
    return values


def check_depth(value: Any) -> None:
    """Raises `ValueError` for deep nesting, which may parse and still be too deep to print or copy."""
    level = [value]
    for _ in range(limits.JSON_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list)]
        if not nested:
            return
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    raise ValueError(f"it is nested more than {limits.JSON_DEPTH} levels deep")


def parse_overrides(arguments: Iterable[str], text_keys: Iterable[str] = ()) -> dict[str, Any]:
    """A value is JSON where it parses as JSON, else a string, as a number is for `text_keys`."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key:
            raise InputError(f'"{argument}" is not an override. Write key=value, such as train_steps=100.')
        try:
            value = json.loads(text)
            check_depth(value)
        except (ValueError, RecursionError):
            value = text
        overrides[key] = text if key in text_keys and isinstance(value, int | float) else value
    return overrides
