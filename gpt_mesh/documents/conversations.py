"""OpenAI's `messages`, ShareGPT and Alpaca records, as one kind of conversation."""

import json
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, NamedTuple

from gpt_mesh.config import limits
from gpt_mesh.config.declare import show
from gpt_mesh.documents.reading import BrokenInput, find_keys, invalid_at

KEYS = (
    *("messages", "conversations", "instruction", "question"),
    *("input", "context", "output", "response", "answer", "system", "history", "tools"),
)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "function", "ipython")},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"},
    **{"function_call": "assistant", "observation": "tool"},
}


class Pair(NamedTuple):
    prompt: str
    completion: str


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]  # Each has a `role` and a `content`.
    tools: list[Any] | None = None
    plain: Pair | None = None  # How a question and its answer read to a model without a chat template.


def is_conversation(record: Mapping[str, Any]) -> bool:
    found = find_keys(record, KEYS)
    return any(record[found[key]] is not None for key in KEYS[:4] if key in found)


def conversation_of(record: Mapping[str, Any], where: str) -> Conversation:
    values = {key: record[name] for key, name in find_keys(record, KEYS).items() if record[name] is not None}
    if key := next((key for key in KEYS[:2] if key in values), None):
        turns = _list(values[key], key, where)
    elif "instruction" in values or "question" in values:
        turns = _alpaca(values, where)
    else:
        raise BrokenInput(
            where, 'has no "messages", "conversations" or "instruction". Give every record one.'
        )
    if not 0 < len(turns) <= limits.MESSAGES:
        raise BrokenInput(where, f"has {len(turns):,} messages. Give it 1 to {limits.MESSAGES:,}.")
    messages = [_message(turn, f"{where}, message {number}") for number, turn in enumerate(turns, 1)]
    if values.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": values["system"]}, where))
    tools = _list(values["tools"], "tools", where) if values.get("tools") else None
    plain = None
    if (
        not key
        and not tools
        and [m["role"] for m in messages if m["role"] != "system"] == ["user", "assistant"]
    ):
        plain = Pair("\n\n".join(message["content"] for message in messages[:-1]), messages[-1]["content"])
    return Conversation(messages, _plain(tools, where) or None, plain)


def _alpaca(values: dict[str, Any], where: str) -> list[dict[str, Any]]:
    for key in "instruction", "question", "input", "context", "output", "response", "answer":
        if not isinstance(values.get(key, ""), str):
            raise BrokenInput(where, f'"{key}" holds {show(values[key])}, not text. Put it in quotes.')
    history = _list(values["history"], "history", where) if values.get("history") else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BrokenInput(where, '"history" must be a list of [instruction, output] pairs.')
    texts = [text for pair in history for text in pair]
    texts.append("\n\n".join(filter(None, map(values.get, ("instruction", "question", "input", "context")))))
    texts += [values[key] for key in ("output", "response", "answer") if key in values][:1]
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def _list(value: Any, key: str, where: str) -> list[Any]:
    """A table's cell holds its list as JSON."""
    try:
        value = json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise BrokenInput(where, f'"{key}" holds text that is not JSON. Write it as a JSON list.') from None
    if not isinstance(value, list):
        raise BrokenInput(where, f'"{key}" holds {show(value)}. It must be a list.')
    return value


def _message(turn: Any, where: str) -> dict[str, Any]:
    if not isinstance(turn, Mapping):
        raise BrokenInput(where, f'is {show(turn)}. Write {{"role": ..., "content": ...}}.')
    # Parquet gives each message the fields of all the others, as nulls.
    fields = {key: value for key, value in _plain(turn, where).items() if value is not None}
    found = {
        key: fields.pop(name) for key, name in find_keys(fields, ["role", "from", "content", "value"]).items()
    }
    role, content = found.get("role", found.get("from")), found.get("content", found.get("value"))
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise BrokenInput(where, f'the role is {show(role)}. Use "system", "user", "assistant" or "tool".')
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts: list[Any] = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else content
    if content is None and fields.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BrokenInput(where, f"the content is {show(content)}. It must be text.")
    return {"role": _ROLES[role.strip().lower()], "content": content, **fields}


def _plain(value: Any, where: str, depth: int = 0) -> Any:
    """A copy made of JSON's types. The readers give whole numbers as floats or decimals."""
    if depth > limits.JSON_DEPTH:
        raise BrokenInput(where, f"is nested more than {limits.JSON_DEPTH} deep. Flatten it.")
    if isinstance(value, Mapping):
        return {str(key): _plain(item, where, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, where, depth + 1) for item in value]
    if isinstance(value, float | Decimal):
        return int(value) if float(value).is_integer() else float(value)
    if isinstance(value, str) and invalid_at(value) is not None:
        raise BrokenInput(where, "the text is not valid Unicode. Save the file as UTF-8.")
    return value if value is None or isinstance(value, str | int) else str(value)
