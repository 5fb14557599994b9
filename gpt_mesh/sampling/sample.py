"""One sample as it grows: when it ends, and how much of its text is settled."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.prompts import EncodedPrompt
from gpt_mesh.tokenizer import Tokenizer


@dataclass
class Sample:
    prompt: EncodedPrompt
    key: tuple[int, ...]
    tokenizer: Tokenizer
    options: SamplingOptions
    ids: list[int] = field(default_factory=list)
    ended: bool = False
    _shown: int = 0

    @property
    def remaining(self) -> int:
        return 0 if self.ended else self.options.max_new_tokens - len(self.ids)

    @property
    def all_ids(self) -> list[int]:
        return self.prompt.ids + self.ids

    @property
    def text(self) -> str:
        text = self._decoded()
        return text[: min([text.index(stop) for stop in self.options.stop if stop in text], default=None)]

    def append(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not self.remaining:
                return
            if token in self.prompt.end_ids:
                self.ended = True
                return
            self.ids.append(int(token))
            self.ended = bool(self.options.stop) and self.text != self._decoded()

    def fresh_text(self) -> str:
        """What can be shown since the last call: not half a character, nor what may become a stop string."""
        text = self.text
        if self.remaining:
            text = text.rstrip("\ufffd")
            held = [n for stop in self.options.stop for n in range(1, len(stop)) if text.endswith(stop[:n])]
            text = text[: len(text) - max(held, default=0)]
        fresh, self._shown = text[self._shown :], max(self._shown, len(text))
        return fresh

    def result(self) -> dict[str, Any]:
        text, count = self.text, len(self.ids)
        # Tokens that hold only a stop string go with it.
        while text != self._decoded() and count and self._decoded(count - 1).startswith(text):
            count -= 1
        return {"prompt": self.prompt.given, "text": text, "ids": self.ids[:count]}

    def _decoded(self, count: int | None = None) -> str:
        decode = self.tokenizer.decode_continuation if self.prompt.is_continued else self.tokenizer.decode
        return decode(self.ids[:count])
