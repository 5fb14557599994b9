"""Batches for the objectives whose replies share a prompt. Every process packs the same rows, and takes its own."""

import itertools
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpt_mesh import rollouts
from gpt_mesh.data import Corpus
from gpt_mesh.data.batches import Batches
from gpt_mesh.data.cache import digest
from gpt_mesh.data.groups import Group, packed
from gpt_mesh.objectives.preference import Preference
from gpt_mesh.objectives.reward import Reward, Rollout
from gpt_mesh.training.hooks.observer import Observer
from gpt_mesh.training.state import TrainState


class Grouped(Observer):
    """It also adds to each step's metrics what only the host knows."""

    def __init__(self, state: TrainState, corpus: Corpus) -> None:
        self._state, self._corpus, self._objective = state, corpus, state.model.scorer.objective
        self._pending: deque[tuple[int, dict[str, float]]] = (
            deque()
        )  # For each batch that has been given out.
        self.needs_weights = isinstance(self._objective, Reward)

    def batches(self) -> Batches:
        state, config = self._state, self._state.config
        share = state.mesh.layout.share(config.rows)
        # The devices take rows in turn, so that each needs as few micro-batches as can be.
        turns = np.argsort(np.argsort(np.arange(config.rows) % share, kind="stable"))[
            state.trainer.local_rows
        ]
        for position in itertools.count(
            state.progress.position, 0 if config.data.overfit_batch else config.batch_size
        ):
            groups, metrics = self._groups(position)
            batch = packed(groups, config.model.n_ctx, self._objective.declared.token_columns)
            self._pending.append((count := len(batch["ids"]), metrics))
            spare = {name: np.zeros((1, *x.shape[1:]), x.dtype) for name, x in batch.items()}
            yield {
                name: np.concatenate([x, spare[name]])[np.minimum(turns, count)] for name, x in batch.items()
            }

    def measure(self, metrics: dict[str, Any]) -> dict[str, Any]:
        rows, own = self._pending.popleft()
        return own | {
            "tokens_per_second": metrics["tokens_per_second"] * max(rows, 1) / self._state.config.batch_size
        }

    def _groups(self, position: int) -> tuple[list[Group], dict[str, float]]:
        config, objective = self._state.config, self._objective
        records: Sequence[Any] = self._corpus.records(
            position, config.batch_size, n_vocab=config.model.vocab_size
        )
        if isinstance(objective, Preference):
            return list(map(objective.group, records)), {}
        assert isinstance(objective, Reward)
        settings, model, pairs = config.model, self._state.model, []
        options = {
            "num_samples": settings.rollouts,
            "temperature": settings.rollout_temperature,
            "logprobs": True,
        }
        for place, record in enumerate(records, position):
            seed = int(digest(config.run.seed, "rollouts", place)[:15], 16)
            for sample in rollouts.samples_of(
                model, record, settings.n_ctx, settings.rollout_tokens, seed=seed, **options
            ):
                sample.is_tempered = True
                pairs.append((record, sample))
        rewards = rollouts.rewarded(model, settings, pairs)
        drawn = [
            Rollout(sample.ids + ([] if sample.end_id is None else [sample.end_id]), sample.logprobs, reward)
            for (_, sample), reward in zip(pairs, rewards, strict=True)
        ]
        each = [drawn[first : first + settings.rollouts] for first in range(0, len(drawn), settings.rollouts)]
        metrics = {
            "reward": rollouts.mean_of(rewards),
            "reply_tokens": float(np.mean([len(one.ids) for one in drawn])),
        }
        return objective.groups([record.ids for record in records], each), metrics
