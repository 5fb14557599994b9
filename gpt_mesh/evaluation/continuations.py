"""How likely one text is after another: what every benchmark asks of a model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpt_mesh.console import ProgressBar
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.sampling.prompts import Prompts

IdPair = tuple[list[int], list[int]]


class Scores(NamedTuple):
    """Arrays with one entry for each continuation."""

    log_likelihood: np.ndarray
    is_greedy: np.ndarray
    tokens: np.ndarray


@dataclass(frozen=True)
class Continuations:
    scorer: Scorer
    prompts: Prompts

    def apart(self, context: str, continuation: str) -> IdPair:
        return self.prompts.pair(context, continuation)

    def together(self, context: str, continuation: str) -> IdPair:
        """lm-evaluation-harness's way: the whole is encoded, and cut after as many ids as the context has."""
        if not context.strip():
            return self.apart("", context + continuation)
        before = self.prompts.encode(context.rstrip())
        return before, self.prompts.encode(context + continuation)[len(before) :]

    def score(self, pairs: Sequence[IdPair]) -> Scores:
        """Each token is scored once. A context loses its start where it does not fit."""
        most = self.scorer.model.context
        owners, windows, counts = [], [], []
        for index, (context, continuation) in enumerate(pairs):
            ids = context + continuation
            for start in range(len(context), len(ids), most):
                stop = min(start + most, len(ids))
                owners.append(index)
                windows.append(ids[max(0, stop - most - 1) : stop])
                counts.append(stop - start)
        tokens = np.array([len(continuation) for _, continuation in pairs])
        scores = Scores(np.zeros(len(pairs)), np.ones(len(pairs), bool), tokens)
        with ProgressBar("Scoring", len(windows), unit=" texts") as progress:
            for window, losses, hits in self.scorer.score_ends(windows, counts):
                scores.log_likelihood[owners[window]] -= losses.sum(dtype=np.float64)
                scores.is_greedy[owners[window]] &= hits.all()
                progress.advance(1)
        return scores
