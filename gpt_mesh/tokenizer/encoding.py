"""The one place where prompts, pairs and conversations become the ids that a model sees.

In an example, an id that does not count in the loss is given as `~id`.
"""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.tokenizer.chats import Chats
from gpt_mesh.tokenizer.controls import Controls, Meeting, Stretch, packed, unpacked
from gpt_mesh.tokenizer.tokenizer import BatchEncoder, Tokenizer
from gpt_mesh.tokenizer.turns import Turn

_INVERTED = bytes(range(255, -1, -1))


class Encoder:
    def __init__(self, tokenizer: Tokenizer, encode_batch: BatchEncoder | None = None) -> None:
        """`encode_batch` may be a quicker way to the tokenizer's ids, for much text that is valid Unicode."""
        self.tokenizer, self._conventions = tokenizer, tokenizer.conventions
        self._controls = Controls(tokenizer, encode_batch or self._one_by_one)
        self._chats = Chats(tokenizer, self._controls)
        self._opening, self._eos = packed(self._conventions.opening), packed([tokenizer.eos_id])

    def prompt(self, text: str) -> list[int]:
        """Never empty: without an opening, a text from nothing starts at end-of-text."""
        parses = self._conventions.parse_special_tokens
        return unpacked(self._opened(packed((self._controls if parses else self.tokenizer).encode(text))))

    def pair(self, prompt: str, completion: str) -> tuple[list[int], list[int]]:
        """The ids that `prompt` gives, and those that go on from them and decode to the completion."""
        (met,) = self._controls.meet([(self._typed(prompt), self._typed(completion))])
        return unpacked(self._opened(met.first)), unpacked(met.second)

    def pair_examples(self, pairs: Sequence[Pair]) -> list[np.ndarray]:
        met = self._controls.meet([(self._typed(one.prompt), self._typed(one.completion)) for one in pairs])
        return [_array([_uncounted(self._opened(one.first)), one.second, self._eos]) for one in met]

    def chat_prompt(self, conversation: Conversation) -> list[int]:
        """The ids after which the assistant speaks. It is for the template to open the text."""
        return self.templated(self.chat_text(conversation))

    def chat_text(self, conversation: Conversation, reply: str = "") -> str:
        """The same as a text for `templated`, with the start of a reply."""
        return self._chats.prompt(conversation) + self._controls.hide(reply)

    def templated(self, text: str, plain: str = "") -> list[int]:
        """The ids of what a template wrote, and of `plain` text after it."""
        return self._controls.encode(text + self._controls.hide(plain)) or self.prompt("")

    def chat_examples(self, conversations: Sequence[Conversation]) -> list[list[np.ndarray]]:
        """Each of the assistant's turns counts, after the very ids that `chat_prompt` gives for it.

        A conversation is one example, unless the template writes a turn differently once others follow it.
        """
        cut, turns = self._controls.cut, self._chats.turns(conversations)
        texts = [(cut(one.prompt, one.after), cut(one.reply)) for one in itertools.chain.from_iterable(turns)]
        met = iter(self._controls.meet(texts))
        return [self._examples(own, list(itertools.islice(met, len(own)))) for own in turns]

    @functools.cached_property
    def turn_end_ids(self) -> list[int]:
        """The control tokens at which the assistant stops, after an answer or a tool call."""
        endings = self._chats.template(has_tools=False).endings
        ends = dict.fromkeys([endings.of_answer, endings.of_call])
        return [self._controls.ids[end] for end in ends if end]

    def end_ids(self, chat: bool) -> frozenset[int]:
        """The ids that end a sample."""
        return frozenset([*self.tokenizer.end_ids, *(self.turn_end_ids if chat else [])])

    def control_token_in(self, text: str) -> str | None:
        """A control token that this prompt or pair holds as plain text."""
        found = None if self._conventions.parse_special_tokens else self._controls.pattern.search(text)
        return found[0] if found else None

    def _examples(self, turns: list[Turn], meetings: list[Meeting]) -> list[np.ndarray]:
        examples: list[list[bytes]] = []
        # The ids of the last example, and those of its text. They differ where a token would span a cut.
        seen: list[bytes] = []
        text: list[bytes] = []
        is_same = False
        for turn, met in zip(turns, meetings, strict=True):
            text = text if turn.after else []
            if turn.after and is_same:
                new = met.first
            else:
                prompt, known = b"".join([*text, met.first]) or self._opened(b""), b"".join(seen)
                if known and prompt.startswith(known):
                    new = prompt[len(known) :]
                elif turn.reply:
                    new, seen = prompt, []
                    examples.append([])
                else:
                    break
            examples[-1] += _uncounted(new), met.second
            seen += new, met.second
            text.append(met.whole)
            is_same = bool(turn.after or met.first) and met.whole == met.first + met.second
        return list(map(_array, examples))

    def _opened(self, ids: bytes) -> bytes:
        is_typed = self._conventions.parse_special_tokens and ids.startswith(self._opening)
        return (ids if is_typed else self._opening + ids) or self._eos

    def _typed(self, text: str) -> list[Stretch]:
        return self._controls.cut(text) if self._conventions.parse_special_tokens else [("", text, "")]

    def _one_by_one(self, texts: Sequence[str]) -> list[np.ndarray]:
        return [np.array(self.tokenizer.encode(text), np.int32) for text in texts]


def ending_turns(tokenizer: Tokenizer) -> Tokenizer:
    """The tokenizer, with generation settings that also stop where its template ends a turn."""
    ends = [id_ for id_ in Encoder(tokenizer).turn_end_ids if id_ not in tokenizer.end_ids]
    if not ends:
        return tokenizer
    settings = tokenizer.conventions.generation_config | {"eos_token_id": [*tokenizer.end_ids, *ends]}
    return tokenizer.with_conventions(generation_config=settings)


def _uncounted(ids: bytes) -> bytes:
    """`~id` for each id: all of its bits are inverted."""
    return ids.translate(_INVERTED)


def _array(ids: list[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join(ids), np.int32)
