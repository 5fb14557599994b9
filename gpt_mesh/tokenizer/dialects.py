"""The form in which one template wants a message. Templates do not declare it, so each form is tried."""

import functools
import json
import re
from typing import Any

from gpt_mesh.tokenizer import sandbox
from gpt_mesh.tokenizer.controls import NONCE
from gpt_mesh.tokenizer.sandbox import Job, Message, Refusal, Task

REASONING = "reasoning_content"
THINK, END_THINK = "<think>", "</think>"
MARK = f"{NONCE}mark"

QUESTION = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": "a"}
_ID = "a00000000"  # Mistral's templates take nine letters and digits, and nothing else.
_FUNCTION = {"name": "f", "description": "a", "parameters": {"type": "object", "properties": {}}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": _ID, "function": {"name": "f", "arguments": {"a": MARK}}}],
}
RESULT = {"role": "tool", "name": "f", "tool_call_id": _ID, "content": "a"}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_REASONING_FIELDS = REASONING, "thinking", "reasoning", "thought"
_INLINE = re.compile(rf"(?s)\s*{THINK}\n?(.*?)\n?{END_THINK}\s*")


class Dialect:
    def __init__(self, source: str, tokens: dict[str, str], has_tools: bool, is_legacy: bool) -> None:
        self.source, self.is_legacy = source, is_legacy
        self._tokens, self._tools = tokens, _TOOLS if has_tools else None
        self.knows_think_tags = not is_legacy and (THINK in source or END_THINK in source)

    def translate(self, message: Message) -> Message:
        """From transformers' form, in which messages are read."""
        if self.is_legacy:
            return message
        if message["role"] == "developer" and not self._has_developer:
            message = message | {"role": "system"}
        if self._has_misplaced_reasoning(message) and (found := _INLINE.match(message["content"])):
            message = message | {REASONING: found[1], "content": message["content"][found.end() :]}
        if message.get(REASONING):
            message = _with_reasoning(message, self._reasoning_field or REASONING)
        if message.get("tool_calls") and self._wants_text_arguments:
            message = _with_text_arguments(message)
        return _in_parts(message) if self._wants_parts else message

    def render(self, *messages: Message, prompts: bool = False) -> str:
        """Of a made-up conversation, with made-up tools if the real ones have some."""

        def task() -> Task[str]:
            return (yield Job(self.source, list(messages), self._tools, [(len(messages), prompts)]))[0]

        return sandbox.run([task()], self._tokens)[0]

    def attempt(self, *messages: Message, prompts: bool = False) -> str:
        """Empty if the template refuses them."""
        try:
            return self.render(*messages, prompts=prompts)
        except Refusal:
            return ""

    @functools.cached_property
    def first_head(self) -> str:
        """All that precedes the content of a first answer."""
        return self.attempt(*map(self.translate, [QUESTION, ANSWER | {"content": MARK}])).partition(MARK)[0]

    @functools.cached_property
    def _wants_parts(self) -> bool:
        """Templates of models that also see images may read nothing but a list of parts."""
        asked = QUESTION | {"content": MARK}
        return MARK not in self.attempt(asked) and MARK in self.attempt(_in_parts(asked))

    @functools.cached_property
    def _has_developer(self) -> bool:
        # Many templates write out any role, though their model has never seen it.
        is_named = re.search("[\"']developer[\"']", self.source) is not None
        return is_named and MARK in self.attempt({"role": "developer", "content": MARK}, QUESTION)

    @functools.cached_property
    def _reasoning_field(self) -> str | None:
        """`content` for a template that expects reasoning there, between tags."""
        for field in _REASONING_FIELDS:
            if MARK in self._reasoned(field):
                return field
        if not self.knows_think_tags:
            return None
        thinks_first = self.attempt(QUESTION, prompts=True).rstrip().endswith(THINK)
        return (
            "content"
            if thinks_first or self._reasoned("content").partition(END_THINK)[0].count(MARK)
            else None
        )

    @functools.cached_property
    def _reads_inline(self) -> bool:
        """Whether reasoning that is written in the content is best left there."""
        if self._reasoning_field is None:
            return True
        inline, own = ("".join(self._reasoned(field).split()) for field in ("content", self._reasoning_field))
        return inline == own

    @functools.cached_property
    def _wants_text_arguments(self) -> bool:
        def is_written(call: Message) -> bool:
            text = self.attempt(QUESTION, call)
            return MARK in text and str({"a": MARK}) not in text  # Or it prints a mapping as Python does.

        return not is_written(CALL) and is_written(_with_text_arguments(CALL))

    def _has_misplaced_reasoning(self, message: Message) -> bool:
        is_inline = END_THINK in message["content"] and message["role"] == "assistant"
        return is_inline and not message.get(REASONING) and not self._reads_inline

    def _reasoned(self, field: str) -> str:
        return self.attempt(QUESTION, _with_reasoning(ANSWER | {REASONING: MARK}, field))


def has_reasoning(message: Message) -> bool:
    return any(map(message.get, _REASONING_FIELDS))


def with_function(entry: Message, **changes: Any) -> Message:
    """A tool or a call, with changes to its function."""
    return entry | {"function": entry["function"] | changes}


def _with_reasoning(message: Message, field: str) -> Message:
    rest = {key: value for key, value in message.items() if key != REASONING}
    if field == "content":
        return rest | {field: f"{THINK}\n{message[REASONING]}\n{END_THINK}\n\n{message['content']}"}
    return rest | {field: message[REASONING]}


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_text_arguments(message: Message) -> Message:
    def as_text(call: Message) -> Message:
        return with_function(call, arguments=json.dumps(call["function"]["arguments"], ensure_ascii=False))

    return message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
