"""Declaring a setting once, with its type, default and help, and checking a value against that."""

import dataclasses
import json
import math
import numbers
import os
import re
import types
import typing
from collections.abc import Callable
from typing import Any

from gpt_mesh.config import limits
from gpt_mesh.errors import InputError, suggest

_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "a string"}


def setting(
    default: Any,
    help: str,
    *,
    choices: tuple[str, ...] = (),
    least: float | None = None,
    most: float | None = None,
    below: float | None = None,
    parse: Callable[[str, Any], Any] | None = None,
    structural: bool = False,
) -> Any:
    """A dataclass field. `structural` marks those that give stored weights their meaning."""
    rules = dict(choices=choices, least=least, most=most, below=below, parse=parse)  # noqa: C408
    return dataclasses.field(default=default, metadata={"help": help, "structural": structural, **rules})


def show(value: Any) -> str:
    """A value as the user would write it."""
    try:
        text = json.dumps(value, default=str, ensure_ascii=False)
    except RecursionError:
        return "a deeply nested value"
    return text if len(text) <= 80 else text[:77] + "..."


def checked(field: dataclasses.Field, value: Any, key: str | None = None) -> Any:
    """The value in the field's type, or an error that names the key. `key` is its name in another tool's file."""
    key, rules = key or field.name, field.metadata
    kinds = typing.get_args(field.type) if isinstance(field.type, types.UnionType) else (field.type,)
    if value is None and type(None) in kinds:
        return None
    if rules["parse"]:
        return rules["parse"](key, value)
    value = of_kind(key, value, kinds[0])
    if rules["choices"]:
        value = one_of(key, value, rules["choices"])
    if rules["least"] is not None and value < rules["least"]:
        raise InputError(f"{key}: must be at least {rules['least']}, not {value}.")
    if rules["most"] is not None and value > rules["most"]:
        raise InputError(f"{key}: must be at most {rules['most']}, not {value}.")
    if rules["below"] is not None and value >= rules["below"]:
        raise InputError(f"{key}: must be below {rules['below']}, not {value}.")
    return value


def check_texts(key: str, value: Any) -> None:
    """Most text in a config ends up as a path or a pattern, where the system would choke on these."""
    for item in value if isinstance(value, list) else []:
        check_texts(key, item)
    if isinstance(value, str) and len(value) > limits.SETTING_CHARACTERS:
        raise InputError(f"{key}: has over {limits.SETTING_CHARACTERS:,} characters. Shorten it.")
    # The surrogates left out stand for a file name's bytes that are not UTF-8.
    if isinstance(value, str) and (odd := re.search(r"[\0\ud800-\udc7f\udd00-\udfff]", value)):
        raise InputError(f"{key}: holds the character {odd[0]!r}, which no name can. Remove it.")


def one_of(key: str, value: Any, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise InputError(f"{key}: {show(value)} is not supported. {suggest(str(value), choices)}")
    return value.lower()


def of_kind(key: str, value: Any, kind: Any) -> Any:
    if kind is str and isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if kind is bool and isinstance(value, int) and value in (0, 1):
        return bool(value)
    # 1e5 steps and a rate of 1 are both fine; true as a number is a mistake.
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if kind in (int, float) and is_number and value == value:  # NaN is no number.
        if abs(value) >= 2**63:
            raise InputError(
                f"{key}: {show(value)} is out of range. Give a finite number below 9e18 in size."
            )
        if kind is float or value == math.floor(value):
            return kind(value)
    raise InputError(f"{key}: must be {_KINDS[kind]}, not {show(value)}.")


def list_of(kind: type) -> Callable[[str, Any], tuple]:
    def parse(key: str, value: Any) -> tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(of_kind(key, item, kind) for item in items)

    return parse
