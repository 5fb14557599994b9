"""An Estimator as a model of lm-evaluation-harness. Needs the extra `harness`."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from gpt_mesh.errors import InputError
from gpt_mesh.estimator import Estimator
from gpt_mesh.tokenizer import Tokenizer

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
        self._estimator = estimator

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        model = self._estimator.model.continuations
        scores = model.score([model.together(*request.args) for request in requests])
        return list(zip(scores.log_likelihood.tolist(), scores.is_greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        model = self._estimator.model.continuations
        return model.score([model.apart("", request.args[0]) for request in requests]).log_likelihood.tolist()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        prompts, context = self._estimator.model.continuations.prompts, self._estimator.config.context
        alike, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            alike[repr(request.args[1])].append(index)
        for indices in alike.values():
            options = _options(requests[indices[0]].args[1])
            # A context leaves room for the new tokens, unless they would take all of it.
            room = context - options["max_new_tokens"]
            repeats = defaultdict(list)
            for index in indices:
                ids = prompts.encode(requests[index].args[0])
                repeats[tuple(ids[-room:] if room > 0 else ids)].append(index)
            # A task that repeats a request wants different samples.
            count = max(map(len, repeats.values())) if options["temperature"] else 1
            results = self._estimator.predict(list(repeats), num_samples=count, **options)
            for number, same in enumerate(repeats.values()):
                for turn, index in enumerate(same):
                    texts[index] = _text(results[number * count + turn % count], prompts.tokenizer)
        return texts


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
