"""A conversation as the texts that a chat would give the model, and those that the model would have to write."""

import itertools
import re
from typing import Any, NamedTuple

from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import locality
from gpt_mesh.tokenizer.controls import Controls
from gpt_mesh.tokenizer.dialects import ANSWER, END_THINK, MARK, THINK, Dialect, has_reasoning
from gpt_mesh.tokenizer.endings import Endings
from gpt_mesh.tokenizer.sandbox import Job, Message, Refusal, Task

_TURNS_PER_JOB = 6
_THOUGHT = re.compile(rf"(?s)(?:\s*{THINK}\n?)?(.*{END_THINK}\s*)")


class Turn(NamedTuple):
    # The end token of the turn before, if `prompt` goes on from there. Otherwise "", and `prompt` is whole.
    after: str
    prompt: str
    reply: str
    end: str  # The control token that ends the reply.


def is_learned(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


class Turns:
    """Under one template."""

    def __init__(self, dialect: Dialect, controls: Controls, endings: Endings) -> None:
        self._dialect, self._controls = dialect, controls
        self.knows_think_tags, self.endings = dialect.knows_think_tags, endings

    def prompt(self, messages: list[Message], tools: list[Any] | None) -> Task[str]:
        translated = list(map(self._dialect.translate, messages))
        return (yield from self._render(translated, tools, [(len(messages), True)]))[0]

    def of(self, messages: list[Message], tools: list[Any] | None) -> Task[list[Turn]]:
        """One for each turn that is learned, and a last one, without a reply, for the whole conversation."""
        translated = list(map(self._dialect.translate, messages))
        places = [index for index, message in enumerate(messages) if is_learned(message)] + [len(messages)]
        turns = yield from self._stretch(translated, tools, places[: _TURNS_PER_JOB + 1])
        # Rendering all that comes before each turn takes quadratic time, so the middle is left out if it may be.
        reach = locality.reach(self._dialect.source) if len(turns) < len(places) else None
        while len(turns) < len(places):
            # The first of these is rendered again, to see whether the second goes on from it.
            some = places[len(turns) - 1 : len(turns) + _TURNS_PER_JOB]
            found = (
                None if reach is None else (yield from self._without_middle(translated, tools, some, reach))
            )
            if found is None:
                reach, found = None, (yield from self._stretch(translated, tools, some))
            turns += found[1:]
        return turns

    def _without_middle(
        self, messages: list[Message], tools: list[Any] | None, places: list[int], reach: int
    ) -> Task[list[Turn] | None]:
        """None where a turn needs its whole prompt, or the template objects to the gap."""
        # An even one keeps each message's place odd or even.
        gap = max(0, places[0] - 2 * reach - 1) // 2 * 2
        kept = messages[:reach] + messages[reach + gap : places[-1] + 1]
        try:
            turns = yield from self._stretch(kept, tools, [place - gap for place in places])
        except Refusal:
            return None
        return turns if not gap or all(turn.after for turn in turns[1:]) else None

    def _stretch(
        self, messages: list[Message], tools: list[Any] | None, places: list[int]
    ) -> Task[list[Turn]]:
        last = len(messages)
        wanted = [[(place, True), (min(place + 1, last), False)][place in (0, last) :] for place in places]
        cuts = list(dict.fromkeys(itertools.chain.from_iterable(wanted)))
        texts = dict(
            zip(cuts, (yield from self._render(messages[: places[-1] + 1], tools, cuts)), strict=True)
        )
        turns, seen, after = [], "", ""
        for place in places:
            if place == last:
                prompt, reply, end = texts[last, False], "", ""
            else:
                prompt, through = texts.get((place, True), ""), texts[place + 1, False]
                if place and through.startswith(prompt):
                    written = through[len(prompt) :]
                else:
                    prompt, written = yield from self._mend(messages[: place + 1], tools, prompt, through)
                reply, end = self.endings.cut(written, bool(messages[place].get("tool_calls")))
            goes_on = after and self._controls.can_cut and prompt.startswith(seen)
            turns.append(
                Turn(after, prompt[len(seen) :], reply, end) if goes_on else Turn("", prompt, reply, end)
            )
            seen, after = prompt + reply, end
        return turns

    def _mend(
        self, messages: list[Message], tools: list[Any] | None, prompt: str, through: str
    ) -> Task[tuple[str, str]]:
        """The prompt and what follows it, where a finished turn is not written as the prompt begins it."""
        (*earlier, message), whole = messages, [(len(messages), False)]
        answer = self._dialect.translate(ANSWER | {"content": MARK})
        head = (yield from self._render([*earlier, answer], tools, whole))[0].partition(MARK)[0]
        if not earlier or self._dialect.is_legacy:
            return head, through[len(head) :] if through.startswith(head) else ""
        opening, thought = "".join(self._controls.pattern.split(prompt)[-2:]), ""
        before, is_found, between = head.rpartition(opening)
        # Only the earlier turns differ.
        if is_found and self._dialect.first_head.endswith(opening + between):
            head = before + opening
        elif prompt.rstrip().endswith(THINK):  # The model has to close this before it answers.
            content = message["content"] if isinstance(message["content"], str) else ""
            if found := _THOUGHT.match(content):
                thought, answer = found[1], message | {"content": content[found.end() :]}
                (through,) = yield from self._render([*earlier, answer], tools, whole)
            else:
                closed = re.search(rf"{END_THINK}\s*$", head)
                thought = closed[0] if closed else f"\n{END_THINK}\n\n"
        elif has_reasoning(message):
            raise _unreachable(prompt)
        if not through.startswith(head):
            raise _unreachable(prompt)
        return prompt, thought + through[len(head) :]

    def _render(
        self, messages: list[Message], tools: list[Any] | None, cuts: list[tuple[int, bool]]
    ) -> Task[list[str]]:
        texts = yield Job(self._dialect.source, messages, tools, cuts)
        for text, (stop, _) in zip(texts, cuts, strict=True):
            if not text and str(messages[stop - 1]["content"] or "").strip():
                raise Refusal("it writes nothing")
        return texts


def _unreachable(prompt: str) -> InputError:
    return InputError(
        f"chat_template: a chat could not write one of the assistant's turns, since its prompt ends with "
        f"{prompt[-40:]!r} and the template begins the finished turn otherwise. If the turn has reasoning, "
        "remove that, or set chat_template to a copy that starts with {% set enable_thinking = true %}."
    )
