"""Messages of every style, in the form that transformers gives to a chat template."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from gpt_mesh.config import limits
from gpt_mesh.config.declare import show
from gpt_mesh.documents.json_values import as_json, parsed
from gpt_mesh.documents.reading import BrokenInput, find_keys
from gpt_mesh.documents.tools import calls_of

Message = dict[str, Any]

_CALL = "function_call"  # ShareGPT's role for a call that is written as JSON.
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "gpt": "assistant", "chatgpt": "assistant", "model": "assistant", "bot": "assistant"},
    **dict.fromkeys(["function", "ipython", "observation", "function_response", "tool_response"], "tool"),
    **dict.fromkeys(["function_call", "tool_call"], _CALL),
}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
_MEDIA_PART = re.compile(r"(input_)?(image|audio|video)(_url)?")
_THOUGHT = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def messages_of(turns: Sequence[Any], where: str) -> list[Message]:
    if len(turns) > limits.MESSAGES:
        raise BrokenInput(where, f"has {len(turns):,} messages. Give it 1 to {limits.MESSAGES:,}.")
    messages: list[Message] = []
    for number, turn in enumerate(turns, 1):
        place = f"{where}, message {number}"
        role, content, fields = _fields(turn, place)
        if role == _CALL:
            _add_call(messages, content, fields, place)
        elif isinstance(content, str) and not fields:
            messages.append({"role": role, "content": content})
        else:
            messages += _messages(role, content, fields, place)
    return messages


def _fields(turn: Any, where: str) -> tuple[str, Any, dict[str, Any]]:
    """The role, the content and all else."""
    if isinstance(turn, str) and turn.startswith("{"):
        turn = parsed(turn, "message", where)
    if not isinstance(turn, Mapping):
        raise BrokenInput(where, f'is {show(turn)}. Write {{"role": ..., "content": ...}}.')
    # A table gives each message the fields of all the others, as nulls.
    fields = {str(key): as_json(value, where, 1) for key, value in turn.items() if value is not None}
    role, content = _take(fields, "role", "from"), _take(fields, "content", "value")
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise BrokenInput(where, f'the role is {show(role)}. Use "system", "user", "assistant" or "tool".')
    return _ROLES[role.strip().lower()], content, fields


def _take(fields: dict[str, Any], *keys: str) -> Any:
    name = keys[0] if keys[0] in fields else next(iter(find_keys(fields, keys).values()), None)
    return None if name is None else fields.pop(name)


def _messages(role: str, content: Any, fields: dict[str, Any], where: str) -> list[Message]:
    """Several, where a turn holds the results of tools, as Anthropic's do."""
    calls = [
        call for key in ("tool_calls", _CALL) for call in calls_of(fields.pop(key, None) or None, key, where)
    ]
    thoughts = list(dict.fromkeys(_text(fields.pop(key), key, where) for key in _REASONING if key in fields))
    results: list[Message] = []
    if role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        content = "".join(_part(part, calls, thoughts, results, where) for part in content)
    if refusal := fields.pop("refusal", None):
        content = _text(content or "", "content", where) + _text(refusal, "refusal", where)
    if content is None and (calls or any(thoughts) or (role == "assistant" and fields.keys() <= {"weight"})):
        content = ""
    if fields.get("weight", 1) not in (0, 1):
        raise BrokenInput(where, f"the weight is {show(fields['weight'])}. Use 1 to learn a turn, or 0.")
    message = {"role": role, "content": _text(content, "content", where), **fields}
    if any(thoughts):
        message["reasoning_content"] = "\n\n".join(filter(None, thoughts))
    if calls:
        message["tool_calls"] = calls
    return results if results and not (content or calls or any(thoughts)) else [*results, message]


def _are_parts(content: Any) -> bool:
    """Whether a tool's result is parts of content, and not data of its own."""

    def is_part(part: Any) -> bool:
        if not isinstance(part, dict):
            return False
        kind = str(part.get("type"))
        return (
            kind in (*_TEXT_PARTS, "tool_result") or bool(_MEDIA_PART.fullmatch(kind)) or [*part] == ["text"]
        )

    return isinstance(content, list) and bool(content) and all(map(is_part, content))


def _part(part: Any, calls: list[Any], thoughts: list[str], results: list[Message], where: str) -> str:
    """A part's text. Whatever else it is goes to the list for that."""
    if not isinstance(part, dict):
        return _text(part, "content", where)
    fields = {key: value for key, value in part.items() if value is not None}
    kind = fields.pop("type", "text")
    if kind in _TEXT_PARTS:
        return _text(fields.get("text", fields.get(kind, part)), "content", where)
    if kind in _REASONING:
        thoughts.append(_text(fields.get(kind, fields.get("text")), kind, where))
    elif kind in ("tool_use", "tool_call"):
        calls += calls_of([fields], kind, where)
    elif kind == "tool_result":
        if "tool_use_id" in fields:
            fields["tool_call_id"] = fields.pop("tool_use_id")
        results += _messages("tool", fields.pop("content", ""), fields, where)
    else:
        raise BrokenInput(
            where, f"the content has a part of the type {show(kind)}, which is not text. Remove it."
        )
    return ""


def _add_call(messages: list[Message], content: Any, fields: dict[str, Any], where: str) -> None:
    """A call goes on with the assistant's turn before it, if there is one."""
    if isinstance(content, str) and (thought := _THOUGHT.fullmatch(content)):
        fields, content = {"reasoning": thought[1].strip(), **fields}, thought[2]
    (message,) = _messages("assistant", "", {**fields, _CALL: content}, where)
    last = messages[-1] if messages else {}
    is_alike = message.get("weight", 1) == last.get("weight", 1) and message.keys() <= {*last, "tool_calls"}
    if last.get("role") == "assistant" and is_alike and "reasoning_content" not in message:
        last["tool_calls"] = [*last.get("tool_calls", []), *message.get("tool_calls", [])]
    else:
        messages.append(message)


def _text(value: Any, name: str, where: str) -> str:
    if not isinstance(value, str):
        raise BrokenInput(where, f"the {name} is {show(value)}. It must be text.")
    return value
