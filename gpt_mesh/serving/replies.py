"""Samples as OpenAI's choices, whole or in chunks."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from gpt_mesh.sampling.sample import Sample
from gpt_mesh.serving import tool_calls
from gpt_mesh.serving.requests import Asked

Json = dict[str, Any]


class Choice:
    """Only the engine's thread may call `advance`, since it reads the sample."""

    def __init__(self, index: int, sample: Sample, asked: Asked) -> None:
        self.index, self.sample, self._asked = index, sample, asked
        self.tokens = 0  # Those that have been given out.
        self._text, self._sent, self._offset = "", 0, 0
        given = sample.prompt.given
        self._echo = (
            (given if isinstance(given, str) else sample.tokenizer.decode(given)) if asked.echoes else ""
        )

    def advance(self) -> Json | None:
        """What is new, as an entry of `choices`. Without streaming there is only one, at the end."""
        sample, asked = self.sample, self._asked
        if sample.remaining and not asked.streams:
            return None
        self._text += sample.fresh_text()
        text, reason = self._text, None if sample.remaining else sample.finish_reason
        calls: list[Json] = []
        if asked.tool_names and reason:
            text, calls = tool_calls.split(text, asked.tool_names)
        elif asked.tool_names:
            text = text[: tool_calls.settled(text)]
        new, self._sent, self._echo = self._echo + text[self._sent :], len(text), ""
        if not (new or reason):
            return None
        first = self.tokens
        if reason:
            self.tokens = len(sample.result()["ids"])
        elif sample.options.logprobs:
            self.tokens = sample.count_within(text)
        logprobs = self._logprobs(range(first, self.tokens)) if sample.options.logprobs else None
        choice = {
            "index": self.index,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if calls else reason,
        }
        if not asked.is_chat:
            return choice | {"text": new}
        if asked.streams:
            calls = [{"index": index, **call} for index, call in enumerate(calls)]
        message = {"content": new or None, "tool_calls": calls} if calls else {"content": new}
        return choice | (
            {"delta": message} if asked.streams else {"message": {"role": "assistant", **message}}
        )

    def _logprobs(self, places: range) -> Json:
        sample = self.sample

        def entry(id_: int, logprob: float) -> Json:
            content = sample.tokenizer.bytes_of(id_)
            return {
                "token": content.decode(errors="backslashreplace"),
                "logprob": logprob,
                "bytes": [*content],
            }

        drawn = [entry(sample.ids[at], sample.logprobs[at]) for at in places]
        others = [
            [entry(*x) for x in sample.likeliest[at].items()] if sample.alternatives else [] for at in places
        ]
        if self._asked.is_chat:
            return {"content": [one | {"top_logprobs": top} for one, top in zip(drawn, others, strict=True)]}
        offsets = []
        for one in drawn:
            offsets.append(self._offset)
            self._offset += sum(
                byte & 0xC0 != 0x80 for byte in one["bytes"]
            )  # The characters that start in it.
        return {
            "tokens": [one["token"] for one in drawn],
            "token_logprobs": [one["logprob"] for one in drawn],
            "top_logprobs": [
                {x["token"]: x["logprob"] for x in [*top, one]}
                for one, top in zip(drawn, others, strict=True)
            ],
            "text_offset": offsets,
        }


def envelope(asked: Asked, model: str) -> Json:
    """The fields that a reply and all of its chunks share."""
    kind = "chat.completion" + ".chunk" * asked.streams if asked.is_chat else "text_completion"
    id_ = f"{'chatcmpl' if asked.is_chat else 'cmpl'}-{uuid.uuid4().hex}"
    return {"id": id_, "object": kind, "created": int(time.time()), "model": model}


def opening(choice: Choice) -> Json:
    """A streamed chat's first chunk."""
    delta = {"role": "assistant", "content": ""}
    return {"index": choice.index, "delta": delta, "logprobs": None, "finish_reason": None}


def usage(choices: Sequence[Choice]) -> Json:
    """A prompt counts once, however many choices it has."""
    prompts = choices[:: choices[0].sample.options.num_samples]
    read, drawn = sum(len(one.sample.prompt.ids) for one in prompts), sum(one.tokens for one in choices)
    return {"prompt_tokens": read, "completion_tokens": drawn, "total_tokens": read + drawn}
