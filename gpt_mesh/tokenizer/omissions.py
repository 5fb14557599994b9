"""Finding what a template leaves out of a conversation.

A template may change a text, and a short text may be found anywhere. So each part of the conversation is
replaced by a mark of its own, and the marks are looked for. Conversations of one shape need that only once.
"""

import bisect
import re
from collections.abc import Hashable
from typing import Any, NamedTuple

from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.controls import NONCE
from gpt_mesh.tokenizer.dialects import END_THINK, REASONING, THINK, with_function
from gpt_mesh.tokenizer.sandbox import Message
from gpt_mesh.tokenizer.turns import Turn, is_learned

_MARKS = re.compile(f"{NONCE}p([0-9]+)x", re.IGNORECASE)
_TAGS = re.compile(f"({THINK}|{END_THINK})")


class _Part(NamedTuple):
    place: int  # Of its message. The tools come before all.
    name: str
    fix: str


def shape(messages: list[Message], tools: list[Any] | None) -> Hashable:
    return len(tools or ()), *map(_shape, messages)


def _shape(message: Message) -> Hashable:
    content = message["content"]
    filled = [piece if piece in (THINK, END_THINK) else bool(piece.strip()) for piece in _pieces(message)]
    if len(message) == 2 and len(filled) == 1:
        return message["role"], bool(content), filled[0]
    calls = len(message.get("tool_calls") or ())
    return message["role"], *filled, *message, is_learned(message), bool(message.get(REASONING)), calls


def _pieces(message: Message) -> list[str]:
    """Templates cut the assistant's text at these tags, and may drop any piece."""
    content = message["content"]
    return _TAGS.split(content) if END_THINK in content and message["role"] == "assistant" else [content]


class Marked:
    """A conversation with marks for its parts."""

    def __init__(self, messages: list[Message], tools: list[Any] | None) -> None:
        self._parts: list[_Part] = []
        self.tools = tools and list(map(self._tool, tools))
        self.messages = [self._message(message, place) for place, message in enumerate(messages)]

    def check_turns(self, turns: list[Turn]) -> None:
        """A turn that is learned must be in its reply, and all else in the prompt of the next such turn."""
        places = [place for place, message in enumerate(self.messages) if is_learned(message)]
        prompts, replies = [_marks(turn.prompt) for turn in turns], [_marks(turn.reply) for turn in turns]
        for mark, part in enumerate(self._parts):
            turn = bisect.bisect_left(places, part.place)
            if mark not in (replies if places[turn : turn + 1] == [part.place] else prompts)[turn]:
                raise _left_out(part)

    def check_prompt(self, prompt: str) -> None:
        """What the assistant said earlier is for the template to shorten."""
        found = _marks(prompt)
        for mark, part in enumerate(self._parts):
            if mark not in found and (part.place < 0 or self.messages[part.place]["role"] != "assistant"):
                raise _left_out(part)

    def _mark(self, place: int, name: str, fix: str) -> str:
        self._parts.append(_Part(place, name, fix))
        return f"{NONCE}p{len(self._parts) - 1}x"

    def _tool(self, tool: Message) -> Message:
        name = f'the tool "{tool["function"]["name"]:.60}"'
        return with_function(tool, name=self._mark(-1, name, "Describe the tools in a system message"))

    def _call(self, call: Message, place: int, is_first: bool) -> Message:
        name = f'the call of "{call["function"]["name"]:.60}" in message {place + 1}'
        fix = "Write the call as content" if is_first else "Give each call a message of its own"
        return with_function(call, arguments={"a": self._mark(place, name, fix)})

    def _message(self, message: Message, place: int) -> Message:
        marked, role, pieces = dict(message), message["role"], _pieces(message)
        where, calls = f"message {place + 1}", message.get("tool_calls") or []
        if calls:
            marked["tool_calls"] = [self._call(call, place, not index) for index, call in enumerate(calls)]
        if message.get(REASONING) and is_learned(message):
            marked[REASONING] = self._mark(
                place, f"the reasoning of {where}", "Remove it or move it to the content"
            )
        for index, piece in enumerate(pieces):
            is_reasoning = index < len(pieces) - 1
            if index % 2 or not piece.strip() or (is_reasoning and not is_learned(message)):
                continue
            if is_reasoning:
                name, fix = f"reasoning in the content of {where}", "Remove it"
            elif calls:
                name, fix = f"the text beside the tool call in {where}", "Remove it"
            elif role == "tool":
                name, fix = f"the tool's result in {where}", "Give it as a user's message"
            else:
                name, fix = f'{where}, whose role is "{role}"', "Move its text to a user's message"
            pieces[index] = self._mark(place, name, fix)
        return marked | {"content": "".join(pieces)}


def _marks(text: str) -> set[int]:
    return set(map(int, _MARKS.findall(text)))


def _left_out(part: _Part) -> InputError:
    return InputError(
        f"chat_template: the template leaves out {part.name}. "
        f"{part.fix}, or set chat_template to a Jinja file that has a form for it."
    )
