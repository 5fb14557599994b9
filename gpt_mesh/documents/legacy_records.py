"""Records as they were read before checkpoint 3. Only a run that began then needs this, to keep its examples.

Its data was accepted once, so a record that does not fit has changed since, and today's reader will say how.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpt_mesh.documents.archives.containers import Member, read_members
from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.documents.documents import RECORD_READERS, format_of
from gpt_mesh.documents.inputs import Input
from gpt_mesh.documents.json_values import as_json, list_of
from gpt_mesh.documents.reading import BrokenInput, Reading, find_keys

_KEYS = (
    *Pair._fields,
    "messages",
    "conversations",
    "instruction",
    "input",
    "output",
    "system",
    "history",
    "tools",
)
_ROLES = {
    **dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call"], "assistant"),
    **{"human": "user", "observation": "tool"},
}


def read_legacy_examples(
    inputs: Sequence[Input], reading: Reading
) -> Iterator[tuple[Pair | Conversation, str]]:
    def read(member: Member, reading: Reading) -> Iterator[tuple[Pair | Conversation, str]]:
        where = member.name
        try:
            for record, where in RECORD_READERS[kind := format_of(member)](member, reading, _KEYS):
                values = {key: as_json(record[name], where) for key, name in find_keys(record, _KEYS).items()}
                if kind == "json" and ", line " in where:  # JSON Lines had floats for all numbers.
                    values = _with_whole_numbers(values, rounded=True)
                yield _example({key: x for key, x in values.items() if x is not None}, where), where
        except (LookupError, TypeError, AttributeError, OverflowError):
            raise BrokenInput(where, "is not a record that this run began with.") from None

    for source in inputs:
        yield from read_members(source.path, reading, read)


def _example(values: dict[str, Any], where: str) -> Pair | Conversation:
    def listed(key: str) -> list[Any]:
        return _with_whole_numbers(list_of(values.get(key) or None, key, where))

    if all(isinstance(values.get(key), str) for key in Pair._fields):
        return Pair(values["prompt"], values["completion"])
    if not (turns := listed("messages") or listed("conversations")):
        texts = [text for pair in listed("history") for text in pair]
        texts.append("\n\n".join(filter(None, [values["instruction"], values.get("input")])))
        texts += [values["output"]] if "output" in values else []
        turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    messages = list(map(_message, turns))
    if values.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": values["system"]}))
    return Conversation(messages, listed("tools") or None)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in turn.items() if value is not None}
    names = find_keys(fields, ["role", "from", "content", "value"])
    found = {key: fields.pop(name) for key, name in names.items()}
    role = (found["role"] if "role" in found else found["from"]).strip().lower()
    content = found.get("content", found.get("value", ""))
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return {"role": _ROLES.get(role, role), "content": text, **fields}


def _with_whole_numbers(value: Any, rounded: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_whole_numbers(item, rounded) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(item, rounded) for item in value]
    number = float(value) if rounded and type(value) is int else value
    return int(number) if isinstance(number, float) and number.is_integer() else number
