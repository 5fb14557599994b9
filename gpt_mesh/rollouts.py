"""Drawing replies to records' prompts from a model as it stands, and rewarding them."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from gpt_mesh.config import ModelSettings
from gpt_mesh.console import ProgressBar
from gpt_mesh.data.records import Prompted
from gpt_mesh.errors import Halt
from gpt_mesh.loaded import Model
from gpt_mesh.rewards import Reply, rewards_of
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.sample import Sample

_SHOWN = 8
_AT_ONCE = 256


def samples_of(model: Model, record: Prompted, context: int, most: int, **options: Any) -> list[Sample]:
    """The prompt and all but the last token of a reply fit `context`."""
    prompt = model.continuations.prompts.of_ids(record.ids.tolist(), record.is_chat)
    room = min(context, model.placed.context) + 1 - len(record.ids)
    return model.samples_of(prompt, SamplingOptions(max_new_tokens=max(1, min(most, room)), **options))


def rewarded(model: Model, settings: ModelSettings, pairs: Sequence[tuple[Prompted, Sample]]) -> np.ndarray:
    """Draws the samples. Only the first process calls the reward functions, so that all get the same rewards."""
    model.drawn([sample for _, sample in pairs])
    mesh, rewards, fault = model.placed.mesh, np.zeros(len(pairs)), None
    if mesh.devices.is_chief:
        try:
            replies = [Reply(record, sample.text, sample.ids) for record, sample in pairs]
            rewards = rewards_of(replies, settings.rewards)
        except Halt as error:
            fault = error
    failed, *shared = mesh.sum_over_processes(fault is not None, *rewards)
    if failed:
        raise fault or Halt("A reward function failed. The first host's output names the record.")
    return np.array(shared, np.float32).astype(float)  # As rounded by several processes, also in one.


def evaluate(model: Model, settings: ModelSettings, records: Iterable[Prompted]) -> dict[str, Any]:
    """Answers each prompt greedily. `settings` name the reward. The loss is its negative, so that lower is better."""
    rest, rewards, lengths = iter(records), list[float](), list[int]()
    shown: list[dict[str, Any]] = []
    with ProgressBar("Answering", None, unit=" prompts") as progress:
        while some := list(itertools.islice(rest, _AT_ONCE)):
            limits = model.placed.context, settings.rollout_tokens
            pairs = [(record, samples_of(model, record, *limits, temperature=0)[0]) for record in some]
            rewards += (own := rewarded(model, settings, pairs).tolist())
            lengths += [len(sample.ids) for _, sample in pairs]
            shown += [
                {"prompt": record.prompt, "reply": sample.text, "answer": record.answer, "reward": reward}
                for (record, sample), reward in zip(pairs[: _SHOWN - len(shown)], own, strict=False)
            ]
            progress.advance(len(some))
    mean = mean_of(np.array(rewards))
    return {
        "task": "reward",
        "reward": mean,
        "loss": 0.0 - mean,
        "reply_tokens": float(np.mean(lengths)),
        "prompts": len(rewards),
        "protocol": f"one greedy reply of at most {settings.rollout_tokens} tokens to each prompt",
        "rollouts": shown,
    }


def mean_of(rewards: np.ndarray) -> float:
    """Of those that a function had an opinion on."""
    scored = rewards[~np.isnan(rewards)]
    return float(scored.mean()) if scored.size else 0.0
