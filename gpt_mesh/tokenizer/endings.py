"""The control tokens at which a model stops speaking, as its template shows them."""

import functools
import re

from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer.dialects import ANSWER, CALL, MARK, QUESTION, REASONING, RESULT, Dialect
from gpt_mesh.tokenizer.sandbox import Message

_ANSWER = ANSWER | {"content": MARK}


class Endings:
    def __init__(self, dialect: Dialect, controls: re.Pattern[str], eos_token: str) -> None:
        self._dialect, self._controls, self._eos_token = dialect, controls, eos_token

    @functools.cached_property
    def of_answer(self) -> str | None:
        return self._own or self._opening(_ANSWER, QUESTION)

    @functools.cached_property
    def of_call(self) -> str | None:
        """Where it stops to wait for a tool's result."""
        if not self._own:
            return self._opening(CALL, RESULT) or self.of_answer
        one = self._controls.findall(self._after(CALL))
        if not one or self._own in one:
            return self._own
        # A token that stands between two calls ends nothing.
        two = self._controls.findall(self._after(CALL | {"tool_calls": [*CALL["tool_calls"]] * 2}))
        return one[-1] if two.count(one[-1]) <= 1 else self._own

    def cut(self, written: str, has_calls: bool) -> tuple[str, str]:
        """What the template wrote of a turn, through the token at which the model stops, and that token."""
        if not self._own and (end := self.of_call if has_calls else self.of_answer):
            return written + end, end
        found = self._controls.findall(written) if self._own else []
        if self._own in found:
            end = self._own
        elif has_calls and not self._dialect.is_legacy:
            end = self.of_call if self.of_call in found else None
        else:
            end = found[-1] if found else None
        if not end:
            what = "a tool call with no end token" if found else "the assistant's turn with no special token"
            raise InputError(
                f"chat_template: the template ends {what}, so the model could not learn "
                "to stop. Put {{ eos_token }} there, or set chat_template=chatml."
            )
        return written[: written.rindex(end) + len(end)], end

    @functools.cached_property
    def _own(self) -> str | None:
        """Some templates, such as GLM's, have none: their model stops at the token that opens the next turn."""
        written = self._dialect.render(*map(self._dialect.translate, [QUESTION, _ANSWER])).partition(MARK)[2]
        found = self._controls.findall(written)
        if len(found) < 2 or self._dialect.is_legacy:
            return found[0] if found else None
        # One token may close the text, and the next one the turn.
        closes_turn = self._after(_ANSWER, QUESTION).startswith(found[0] + found[1])
        reasoning = self._after(ANSWER | {REASONING: MARK})
        is_inner = found[1] == self._eos_token or reasoning.count(found[0]) > reasoning.count(found[1])
        return found[1] if closes_turn and is_inner else found[0]

    def _opening(self, answer: Message, following: Message) -> str | None:
        """The control token that opens the message after the assistant's, if one does."""
        own, longer = self._after(answer), self._after(answer, following)
        found = self._controls.match(longer, len(own)) if longer.startswith(own) else None
        return found[0] if found else None

    def _after(self, *messages: Message) -> str:
        """What follows the first mark, when these follow a question."""
        return self._dialect.attempt(*map(self._dialect.translate, [QUESTION, *messages])).partition(MARK)[2]
