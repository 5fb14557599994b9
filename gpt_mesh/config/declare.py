"""Declaring a setting once, with its type, default and help, and checking a value against that."""

import dataclasses
import json
import math
import numbers
import os
import types
import typing
from collections.abc import Callable
from typing import Any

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
    text = json.dumps(value, default=str, ensure_ascii=False)
    return text if len(text) <= 80 else text[:77] + "..."


def checked(field: dataclasses.Field, value: Any) -> Any:
    """The value in the field's type, or an error that names the key."""
    key, rules = field.name, field.metadata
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
    if (
        kind in (int, float)
        and is_number
        and abs(value) < 2**63
        and (kind is float or value == math.floor(value))
    ):
        return kind(value)
    raise InputError(f"{key}: must be {_KINDS[kind]}, not {show(value)}.")


def list_of(kind: type) -> Callable[[str, Any], tuple]:
    def parse(key: str, value: Any) -> tuple:
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(of_kind(key, item, kind) for item in items)

    return parse
