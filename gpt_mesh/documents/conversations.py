"""A record's values as a pair or a conversation."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpt_mesh.config.declare import show
from gpt_mesh.documents.json_values import as_json, list_of
from gpt_mesh.documents.messages import Message, messages_of
from gpt_mesh.documents.reading import BrokenInput
from gpt_mesh.documents.tools import tools_of

# Also as Python prints them, which is then refused rather than learned as text.
_MESSAGES_IN_A_CELL = re.compile(
    r"""(?s)\s*(\[\s*)?\{(?=.*?["'](content|value|tool_calls)["']\s*:)(?=.*[\]}]\s*$)"""
    r""".*?["'](role|from)["']\s*:\s*["'](system|developer|user|assistant|human|gpt|function_call)["']"""
)


class Pair(NamedTuple):
    prompt: str
    completion: str


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]  # Each has a `role` and a `content`.
    tools: list[Any] | None = None
    plain: Pair | None = None  # How a question and its answer read to a model without a chat template.


def conversation_of(values: Mapping[str, Any], where: str) -> Conversation:
    """`values` has a record's cells by their role: `messages`, or else `prompt` and those that go with it."""
    if "messages" in values:
        messages, is_plain = _listed(values, "messages", where), False
    else:
        messages = _history(values, where) + _asked(values, where)
        answer = _answer(values, messages, where)
        is_plain = len(messages) == 1 and not has_messages(values)
        messages += answer
    if not messages:
        raise BrokenInput(where, "has no messages. Give it one or more.")
    if values.get("system"):
        system = values["system"] if isinstance(values["system"], list) else text_of(values, "system", where)
        if messages[0]["role"] != "system":
            messages[:0] = messages_of([{"role": "system", "content": system}], where)
    tools = [
        tool for role in ("tools", "functions") if values.get(role) for tool in tools_of(values[role], where)
    ]
    if tools or not is_plain:
        return Conversation(messages, tools or None)
    prompt = "\n\n".join(message["content"] for message in messages if message["role"] != "assistant")
    return Conversation(messages, None, Pair(prompt, answer[0]["content"] if answer else ""))


def are_messages(value: Any) -> bool:
    """Whether a prompt or a completion is messages, and not text."""
    if isinstance(value, str):
        return bool(_MESSAGES_IN_A_CELL.match(value))
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and not first.keys().isdisjoint(["role", "from"])


def has_messages(values: Mapping[str, Any]) -> bool:
    """Whether the prompt or the completion is messages. A text's answer may be any text, even a dialogue's JSON."""
    completion = values.get("completion")
    return are_messages(values.get("prompt")) or (
        not isinstance(completion, str) and are_messages(completion)
    )


def text_of(values: Mapping[str, Any], role: str, where: str) -> str:
    """A number is text too, as it is in a table."""
    value = as_json(values.get(role), where)
    if value is None or value == []:
        return ""
    if role in ("input", "context") and isinstance(value, list) and all(isinstance(v, str) for v in value):
        return "\n\n".join(value)
    if isinstance(value, bool | list | dict):
        fix = f"Make it text, or name another column with columns.{'prompt' if role in ('input', 'context') else role}."
        raise BrokenInput(where, f"the {role} is {show(value)}. {fix}")
    return str(value)


def _listed(values: Mapping[str, Any], role: str, where: str) -> list[Message]:
    return messages_of(list_of(values[role], role, where), where)


def _history(values: Mapping[str, Any], where: str) -> list[Message]:
    history = list_of(values.get("history") or None, "history", where)
    if are_messages(history):
        return messages_of(history, where)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise BrokenInput(where, '"history" must be a list of [instruction, output] pairs.')
    turns = [zip(("user", "assistant"), pair, strict=True) for pair in history]
    return messages_of([{"role": role, "content": text} for turn in turns for role, text in turn], where)


def _asked(values: Mapping[str, Any], where: str) -> list[Message]:
    if are_messages(values.get("prompt")):
        if more := [role for role in ("input", "context") if values.get(role)]:
            raise BrokenInput(where, f'has "{more[0]}" beside a prompt of messages. Put it in one of them.')
        messages = _listed(values, "prompt", where)
        return [
            message | {"weight": 0} if message["role"] == "assistant" else message for message in messages
        ]
    if "prompt" not in values:
        return []
    texts = (text_of(values, role, where) for role in ("prompt", "input", "context") if role in values)
    return [{"role": "user", "content": "\n\n".join(filter(None, texts))}]


def _answer(values: Mapping[str, Any], asked: list[Message], where: str) -> list[Message]:
    if not (has_messages(values) and are_messages(values.get("completion"))):
        has_one = "completion" in values
        return [{"role": "assistant", "content": text_of(values, "completion", where)}] if has_one else []
    messages = _listed(values, "completion", where)
    # In preference data, `chosen` often holds the prompt as well.
    said, repeated = ([(m["role"], m["content"]) for m in part] for part in (asked, messages[: len(asked)]))
    return messages[len(asked) :] if said == repeated else messages
