"""An Estimator as a model of lm-evaluation-harness. Needs the extra `harness`."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any

from gpt_mesh.documents.conversations import Conversation
from gpt_mesh.errors import InputError
from gpt_mesh.estimator import Estimator
from gpt_mesh.evaluation.continuations import IdPair
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.controls import NONCE
from gpt_mesh.tokenizer.conventions import DEFAULT
from gpt_mesh.tokenizer.encoding import Encoder
from gpt_mesh.tokenizer.templates import source_for

try:
    from lm_eval.api.model import LM
    from lm_eval.models.utils import normalize_gen_kwargs
except ImportError:
    raise ImportError("This needs lm-evaluation-harness. Run: pip install 'gpt-mesh[harness]'") from None

_RENAMED = {"until": "stop", "max_gen_toks": "max_new_tokens"}


class HarnessModel(LM):
    """Pass one as `model` to `lm_eval.simple_evaluate`."""

    def __init__(self, estimator: Estimator) -> None:
        super().__init__()
        estimator.config.model.require_causal("HarnessModel", "Use Estimator.evaluate for its masked loss.")
        self._estimator, self._encoder = estimator, Encoder(estimator.inputs.data.tokenizer)
        self._chats: set[str] = set()  # What the template wrote. Only there are control tokens read as such.

    @property
    def tokenizer_name(self) -> str:
        """It keys the harness's cache of requests, whose chats another process would not know as its own."""
        return f"gpt-mesh-{NONCE}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str) and chat_template != DEFAULT:
            raise InputError(
                "apply_chat_template: takes True. For another template, set the key chat_template."
            )
        return source_for(self._encoder.tokenizer, has_tools=False) if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt`, the last message is the start of the reply."""
        messages, reply = list(chat_history), ""
        if not add_generation_prompt and messages[-1]["role"] == "assistant":
            reply = messages.pop()["content"]
        self._chats.add(text := self._encoder.chat_text(Conversation(messages), reply))
        return text

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        model = self._estimator.model.continuations

        def pair(context: str, continuation: str) -> IdPair:
            if context not in self._chats:
                return model.together(context, continuation)
            before = self._encoder.templated(context.rstrip())
            return before, self._encoder.templated(context, continuation)[len(before) :]

        scores = model.score([pair(*request.args) for request in requests])
        return list(zip(scores.log_likelihood.tolist(), scores.is_greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        model = self._estimator.model.continuations
        return model.score([model.apart("", request.args[0]) for request in requests]).log_likelihood.tolist()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        model, samples = self._estimator.model, []
        turns: Counter[tuple] = Counter()
        for text, given in (request.args for request in requests):
            options, is_chat = self._estimator.sampling_options(_options(given)), text in self._chats
            ids = self._encoder.templated(text) if is_chat else model.continuations.prompts.encode(text)
            # A context leaves room for the new tokens, unless they would take all of it.
            room = model.placed.context - options.max_new_tokens
            prompt = model.continuations.prompts.of_ids(ids[-room:] if room > 0 else ids, is_chat)
            # A task that repeats a request wants different samples.
            turns[same := (options, *prompt.ids)] += 1
            samples.append(
                model.samples_of(prompt, dataclasses.replace(options, num_samples=turns[same]))[-1]
            )
        return [_text(result, self._encoder.tokenizer) for result in model.drawn(samples)]


def _text(result: dict[str, Any], tokenizer: Tokenizer) -> str:
    """As the harness decodes a sample: apart from its prompt, and without special tokens."""
    start_of_stop = tokenizer.decode_continuation(result["ids"])[len(result["text"]) :]
    return tokenizer.decode_as_transformers(result["ids"]).removesuffix(start_of_stop)


def _options(given: dict[str, Any]) -> dict[str, Any]:
    options = {_RENAMED.get(key, key): value for key, value in normalize_gen_kwargs(given).items()}
    if options.pop("num_beams", 1) != 1:
        raise InputError("num_beams: beam search is not supported. Set it to 1 in gen_kwargs.")
    samples = options.pop("do_sample", bool(options.get("temperature")))
    stops = options.get("stop") or []
    options["stop"] = [stop for stop in ([stops] if isinstance(stops, str) else stops) if stop]
    return options | {"temperature": options.get("temperature", 1.0) if samples else 0}
