"""Which column of a record holds what."""

import functools
import re
from collections.abc import Collection, Mapping
from typing import Any

from gpt_mesh.documents.reading import BrokenInput, find_keys, quoted

# The names that each role goes by. Of several, the first is used.
NAMES = {
    "messages": ("messages", "conversations"),
    "prompt": ("instruction", "question", "prompt", "query", "problem", "input"),
    "completion": ("output", "response", "completion", "solution", "answer"),
    "system": ("system", "system_prompt"),
    "label": ("label", "kto_tag"),
    **{role: (role,) for role in ("input", "context", "history", "tools", "functions", "chosen", "rejected")},
}
KEYS = tuple(dict.fromkeys(name for names in NAMES.values() for name in names))
_FOR_PAIRS = "Set objective=preference, or to learn the chosen answers alone, columns.completion=chosen."
_PAIR = ("prompt", "completion")
_OF_ANY = ("system", "label", "tools", "functions")
_ID = re.compile(r"(?i)(.*[ _-])?(id|idx|index|uuid|uid)")
_LETTER = re.compile(r"[^\W\d]")


class Columns:
    """The roles of a record's columns. `named` is the key `columns`, and overrules their names."""

    def __init__(self, names: tuple[str, ...], named: tuple[tuple[str, str], ...]) -> None:
        given = {role: name for role, name in named if role != "text"}
        found = find_keys(names, [*given.values(), *KEYS])
        self.named = set(given)
        self.missing = {role: name for role, name in given.items() if name not in found}
        chosen = {role: found[name] for role, name in given.items() if name in found}
        free = {key: found[key] for key in KEYS if key in found and found[key] not in chosen.values()}
        every = {
            role: free[key] for role, keys in NAMES.items() for key in keys[::-1] if key in free
        } | chosen
        # The columns `prompt` and `completion` hold text that is learned as it stands.
        self.is_literal = not given.keys() - {"system"} and all(key in free for key in _PAIR)
        if self.is_literal:
            roles = {role: free[role] for role in _PAIR}
        elif "messages" in every and not given.keys() & _PAIR:
            roles = {"messages": every["messages"]}
        elif "messages" in every and "prompt" not in given and ("messages" in given or "prompt" not in every):
            roles = {"prompt": every["messages"]} | _only(every, ["completion"])
        else:
            roles = _only(every, [*_PAIR, "history"] + ([] if "prompt" in given else ["input", "context"]))
            roles = {
                role: name for role, name in roles.items() if role in _PAIR or name != roles.get("prompt")
            }
        self.roles = roles | _only(every, _OF_ANY)
        self.replies = _only(every, ["chosen", "rejected"])
        self.has_preferences = len(self.replies) == 2
        self.others = [name for name in names if name not in self.roles.values() and not _ID.fullmatch(name)]

    def values(self, record: Mapping[str, Any]) -> dict[str, Any]:
        # pandas writes an empty cell as NaN.
        return {
            role: record[name] if record[name] == record[name] else None for role, name in self.roles.items()
        }

    @property
    def are_whole(self) -> bool:
        return "messages" in self.roles or all(role in self.roles for role in _PAIR)


def columns_of(record: Mapping[str, Any], named: tuple[tuple[str, str], ...] = ()) -> Columns:
    """A table of records in several styles gives each the columns of all. So those with a value come first."""
    columns = _columns(tuple(record), named)
    if not all(record[columns.roles[role]] for role in ("messages", *_PAIR) if role in columns.roles):
        filled = _columns(tuple(name for name, value in record.items() if value not in (None, "")), named)
        return filled if filled.are_whole and not filled.missing else columns
    return columns


def holds_text(value: Any) -> bool:
    """Whether a column's value is more than numbers."""
    if isinstance(value, list):
        return any(isinstance(item, list) or holds_text(item) for item in value)
    return bool(
        _LETTER.search(value) if isinstance(value, str) else isinstance(value, dict | bytes) and value
    )


def not_an_example(where: str, names: Collection[str], columns: Columns) -> BrokenInput:
    """The error for a record that lacks a column."""
    for role, name in columns.missing.items():
        problem = f'has no column "{name}", which columns.{role} names (found: {quoted(names)}).'
        return BrokenInput(where, f"{problem} Name one of those.")
    if columns.has_preferences:
        return BrokenInput(where, f'has "chosen" and "rejected". {_FOR_PAIRS}')
    lacking = [role for role in _PAIR if role not in columns.roles]
    fix = " ".join(f"columns.{role}=NAME" for role in lacking)
    problem = f'"{lacking[0]}" is missing'
    if len(lacking) == 2:
        problem, fix = 'has no "messages" and no "prompt"', f"columns.messages=NAME, or {fix}"
    fix = (
        f"Give every record the same columns, or name them with {fix}. For documents, use columns.text=NAME."
    )
    return BrokenInput(where, f"{problem} (found: {quoted(names)}). {fix}")


def _only(roles: dict[str, str], wanted: Collection[str]) -> dict[str, str]:
    return {role: roles[role] for role in wanted if role in roles}


_columns = functools.lru_cache(256)(Columns)
