"""Rewards, by GRPO (Shao et al., 2024) with one update for each batch of replies, and a mean over all tokens."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpt_mesh import ops
from gpt_mesh.data.groups import Group, Reply
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.objectives.logprobs import OfLogprobs

_EPSILON = 1e-4


class Rollout(NamedTuple):
    ids: list[int]  # With the end token, if it drew one.
    logprobs: list[float]  # As the sampler had them.
    reward: float  # NaN if no function had an opinion.


class Reward(OfLogprobs):
    def groups(self, prompts: Sequence[np.ndarray], rollouts: Sequence[Sequence[Rollout]]) -> list[Group]:
        """Leaves out the replies that have no gradient. The others' advantages make up for their tokens."""
        kept = [
            [pair for pair in zip(own, _advantages(own), strict=True) if pair[1] or self.settings.kl_weight]
            for own in rollouts
        ]
        share = sum(len(one.ids) for own in kept for one, _ in own) / sum(
            len(x.ids) for own in rollouts for x in own
        )
        return [
            Group(
                prompt,
                [Reply(x.ids, {"weights": 1, "advantage": a * share, "drawn": x.logprobs}) for x, a in own],
            )
            for prompt, own in zip(prompts, kept, strict=True)
        ]

    def head(self, head: ops.Head) -> ops.Head:
        """At the temperature of the rollouts."""
        factor = 1 / self.settings.rollout_temperature
        bias = None if head.bias is None else ops.scale(head.bias, factor)
        return replace(
            head,
            hidden=ops.scale(head.hidden, factor),
            bias=bias,
            softcap=head.softcap and head.softcap * factor,
        )

    def columns(self, graph: ops.Graph, dims: list[mtf.Dimension]) -> dict[str, mtf.Tensor]:
        return super().columns(graph, dims) | {"weights": graph.input("weights", dims, tf.float32)}

    def function(self, logprobs: tf.Tensor, columns: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        counts = columns["weights"] > 0
        logprobs = tf.where(counts, logprobs, 0.0)
        ratios = tf.exp(logprobs - tf.stop_gradient(logprobs))  # 1, with the gradient of the log-probability.
        losses, gaps = -columns["advantage"] * ratios, tf.abs(logprobs - columns["drawn"])
        if not self.settings.kl_weight:
            return [losses, gaps]
        k = tf.where(counts, -columns["reference"], 0.0) - logprobs
        divergences = (tf.exp(k) - k - 1) * ratios
        return [losses + self.settings.kl_weight * divergences, gaps, divergences]


def _advantages(group: Sequence[Rollout]) -> np.ndarray:
    rewards = np.array([rollout.reward for rollout in group])
    scored = rewards[~np.isnan(rewards)]
    if len(set(scored)) < 2:
        return np.zeros(len(group))
    return np.nan_to_num((rewards - scored.mean()) / (scored.std(ddof=1) + _EPSILON))
