"""One sample as it grows: when it ends, and how much of its text is settled."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpt_mesh.sampling.options import ALTERNATIVES, SamplingOptions
from gpt_mesh.sampling.prompts import EncodedPrompt
from gpt_mesh.tokenizer import Tokenizer


@dataclass(eq=False)
class Sample:
    prompt: EncodedPrompt
    key: tuple[int, ...]
    tokenizer: Tokenizer
    options: SamplingOptions
    alternatives: int = 0  # How many of the likeliest tokens to list at each place, with `options.logprobs`.
    is_tempered: bool = False  # Whether its log-probabilities are those at its temperature.
    is_kept: bool = False  # Whether a later prompt is likely to go on from it, as in a chat.
    is_cancelled: bool = False  # Any thread may set it.
    ids: list[int] = field(default_factory=list)
    end_id: int | None = None  # The token that ended it, if one did.
    logprobs: list[float] = field(default_factory=list)  # Of `ids`, and then of `end_id`.
    likeliest: list[dict[int, float]] = field(default_factory=list)
    _has_stop: bool = False
    _shown: int = 0

    @property
    def remaining(self) -> int:
        has_ended = self._has_stop or self.end_id is not None or self.is_cancelled
        return 0 if has_ended else self.options.max_new_tokens - len(self.ids)

    @property
    def size(self) -> int:
        return len(self.prompt.ids) + len(self.ids)

    @property
    def all_ids(self) -> list[int]:
        return self.prompt.ids + self.ids

    @property
    def text(self) -> str:
        text = self._decoded()
        return text[: min([text.index(stop) for stop in self.options.stop if stop in text], default=None)]

    @property
    def finish_reason(self) -> str:
        return "stop" if self._has_stop or self.end_id is not None else "length"

    def append(self, record: np.ndarray) -> None:
        """Takes its row of what `Decoder.extend` returns."""
        for token, logprob, *others in record[record[:, 0] >= 0].tolist():
            if not self.remaining:
                return
            self.logprobs.append(logprob)
            if token in self.prompt.end_ids:
                self.end_id = int(token)
                return
            self.ids.append(int(token))
            if self.alternatives:
                ids = map(int, others[: self.alternatives])
                self.likeliest.append(dict(zip(ids, others[ALTERNATIVES:], strict=False)))
            self._has_stop = bool(self.options.stop) and any(
                map(self._decoded().__contains__, self.options.stop)
            )

    def fresh_text(self) -> str:
        """What can be shown since the last call: not half a character, nor what may become a stop string."""
        text = self.text
        if self.remaining:
            text = text.rstrip("\ufffd")
            held = [n for stop in self.options.stop for n in range(1, len(stop)) if text.endswith(stop[:n])]
            text = text[: len(text) - max(held, default=0)]
        fresh, self._shown = text[self._shown :], max(self._shown, len(text))
        return fresh

    def count_within(self, text: str) -> int:
        """The fewest of its first tokens that hold this start of its text."""
        count = len(self.ids)
        while count and self._decoded(count - 1).startswith(text):
            count -= 1
        return count

    def result(self) -> dict[str, Any]:
        text = self.text
        count = self.count_within(text) if self._has_stop else len(self.ids)
        result = {"prompt": self.prompt.given, "text": text, "ids": self.ids[:count]}
        logprobs = {"logprobs": self.logprobs[:count]} if self.options.logprobs else {}
        return result | logprobs | {"finish_reason": self.finish_reason}

    def _decoded(self, count: int | None = None) -> str:
        decode = self.tokenizer.decode_continuation if self.prompt.is_continued else self.tokenizer.decode
        return decode(self.ids[:count])
