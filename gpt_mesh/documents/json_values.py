"""What a record holds, as JSON's own types."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from gpt_mesh.config import limits
from gpt_mesh.config.declare import show
from gpt_mesh.documents.reading import INVALID_TEXT, BrokenInput, invalid_at


def as_json(value: Any, where: str, depth: int = 0) -> Any:
    """A copy made of JSON's types, in which a whole number stays whole and 2.0 stays a float."""
    if isinstance(value, str):
        if invalid_at(value) is not None:
            raise BrokenInput(where, INVALID_TEXT)
        return value
    if depth > limits.JSON_DEPTH:
        raise BrokenInput(where, f"is nested more than {limits.JSON_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        return {as_json(str(key), where): as_json(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, where, depth + 1) for item in value]
    if isinstance(value, Decimal):
        if value.adjusted() > 308:
            raise BrokenInput(where, "holds a number that is too large. Put it in quotes.")
        return float(value) if value.as_tuple().exponent else int(value)
    if isinstance(value, bytes):
        return as_json(value.decode(errors="surrogateescape"), where)
    return value if value is None or isinstance(value, int | float) else str(value)


def parsed(value: Any, name: str, where: str) -> Any:
    """Tables, and OpenAI's `arguments`, hold a list or an object as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value, strict=False)
    except (ValueError, RecursionError):
        raise BrokenInput(where, f'"{name}" holds text that is not JSON: {show(value)}. Repair it.') from None
    return as_json(value, where)


def list_of(value: Any, name: str, where: str) -> list[Any]:
    """One object may stand without a list around it."""
    value = parsed(value, name, where)
    if value is None or isinstance(value, Mapping):
        return [value] if value else []
    if not isinstance(value, list | tuple):
        raise BrokenInput(where, f'"{name}" holds {show(value)}. It must be a list.')
    return list(value)


def object_of(value: Any, name: str, where: str) -> dict[str, Any]:
    value = parsed(value, name, where)
    if not isinstance(value, dict):
        raise BrokenInput(where, f'"{name}" holds {show(value)}. It must be a JSON object.')
    return value
