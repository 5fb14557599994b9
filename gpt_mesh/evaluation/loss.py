"""The loss of held-out data, in windows that are disjoint or that slide."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.console import ProgressBar
from gpt_mesh.data.batches import Batch, Batches
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation.request import Request
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.ops.random import key_of
from gpt_mesh.tokenizer import Tokenizer

_Window = dict[str, np.ndarray]  # One row of a batch.


class HeldOutRows(NamedTuple):
    name: str
    weight: float  # Against those of the other sources.
    sequences: int
    batch_size: int
    batches: Batches


def held_out_loss(
    scorer: Scorer, sources: Sequence[HeldOutRows], request: Request, tokenizer: Tokenizer | None, seed: int
) -> dict[str, Any]:
    """The weighted mean of the sources' losses. Each travels as a sum, so any batch size gives the same figure."""
    objective, settings = scorer.objective, scorer.model.settings
    gives_bits = objective.has_perplexity and settings.is_causal
    byte_lengths = _byte_lengths(tokenizer) if tokenizer and gives_bits else np.empty(0, int)
    byte_lengths = np.pad(byte_lengths, (0, max(0, settings.vocab_size - len(byte_lengths))))

    def score(batch: Batch, before: int) -> np.ndarray:
        """The tokens that count and their weights; then weighted sums of their bytes, their loss and its metrics."""
        columns, values = scorer.losses(batch, key_of(seed, "evaluation"), before)
        counts = columns["weights"] > 0
        weights = columns["weights"][counts].astype(np.float64)
        sums = [(weights * x[counts]).sum() for x in (byte_lengths[columns["targets"]], *values)]
        return np.array([len(weights), weights.sum(), *sums])

    sums = _score_each(score, sources, request)
    if not (scored := [source for source in sources if source.name in sums and sums[source.name][0]]):
        problem = "no token was masked. Give more data" if sums else "the data holds no token that counts"
        raise InputError(f"There is nothing to evaluate: {problem}.")
    means = {source.name: sums[source.name][2:] / sums[source.name][1] for source in scored}
    size, loss, *metrics = np.average(list(means.values()), 0, [source.weight for source in scored]).tolist()
    windows = f"disjoint windows of {settings.n_ctx} tokens"
    if request.stride not in (None, settings.n_ctx):
        windows = (
            f"windows of {settings.n_ctx} tokens that slide by {request.stride}; each token is scored once"
        )
    result = {
        "task": "loss",
        **loss_fields(loss, sum(own[0] for own in sums.values())),
        **({} if objective.has_perplexity else {"perplexity": None}),
        "bits_per_byte": loss / math.log(2) / size if size else None,
        **dict(zip(objective.declared.metrics, metrics, strict=True)),
        "protocol": objective.protocol.format(windows),
    }
    if len(sources) > 1:
        result["protocol"] += "; each source by its weight"
        result["sources"] = {name: float(own[1]) for name, own in means.items()}
    return result


def _score_each(
    score: Callable[[Batch, int], np.ndarray], sources: Sequence[HeldOutRows], request: Request
) -> dict[str, np.ndarray]:
    """The sums of each source that has a window. `steps` and `limit` are shared out by weight.

    The sources that would run out go first, so that the others take over what they leave.
    """
    sums: dict[str, np.ndarray] = {}
    waiting, rows_done, windows_done = sorted(sources, key=lambda one: one.sequences / one.weight), 0, 0
    with ProgressBar("Scoring", None, unit=" tokens") as progress:
        for index, source in enumerate(waiting):
            share, windows = source.weight / sum(later.weight for later in waiting[index:]), 0
            rows = request.steps and max(1, round((request.steps * source.batch_size - rows_done) * share))
            limit = request.limit and max(1, round((request.limit - windows_done) * share))
            for batch in _batches(source, rows, limit, request.stride):
                new, windows = score(batch, windows), windows + len(batch["ids"])
                own = sums[source.name] = sums.get(source.name, 0) + new
                progress.reach(progress.n + int(new[0]), f"loss {own[3] / (own[1] or 1):.4f}")
            windows_done, rows_done = windows_done + windows, rows_done + min(rows or 0, source.sequences)
    return sums


def loss_fields(loss: float, tokens: int) -> dict[str, Any]:
    return {"loss": float(loss), "perplexity": math.exp(min(loss, 700)), "tokens": int(tokens)}


@functools.lru_cache(maxsize=1)
def _byte_lengths(tokenizer: Tokenizer) -> np.ndarray:
    return tokenizer.byte_lengths()


def _batches(source: HeldOutRows, rows: int | None, limit: int | None, stride: int | None) -> Iterator[Batch]:
    """Of the windows that have something to score."""
    every = (
        _window(ids, batch["weights"][row]) | {name: x[row] for name, x in batch.items()}
        for batch in source.batches
        for row, ids in enumerate(batch["ids"])
    )
    chosen = _slid(itertools.islice(every, rows), stride) if stride else itertools.islice(every, rows)
    windows = itertools.islice((window for window in chosen if window["weights"].any()), limit)
    while group := list(itertools.islice(windows, source.batch_size)):
        yield {name: np.stack([window[name] for window in group]) for name in group[0]}


def _slid(rows: Iterable[_Window], stride: int) -> Iterator[_Window]:
    """Rows that follow one another in a text, cut again so that each token has more context."""
    ids, weights, n_ctx = np.empty(0, np.int32), np.empty(0, np.float32), 0
    last = None  # The id that the next row starts with if it is of the same text.

    def rest() -> Iterator[_Window]:
        if weights.any():
            yield _window(np.pad(ids, (0, n_ctx + 1 - len(ids))), np.pad(weights, (0, n_ctx - len(weights))))

    for row in rows:
        n_ctx = len(row["weights"])
        if row["firsts"][0]:  # An example has all of its context already.
            yield row
            continue
        if row["ids"][0] != last:
            yield from rest()
            ids, weights = row["ids"][:1], weights[:0]
        ids, weights = np.append(ids, row["ids"][1:]), np.append(weights, row["weights"])
        last = row["ids"][-1] if row["weights"][-1] else None
        while len(weights) >= n_ctx:
            yield _window(ids[: n_ctx + 1], weights[:n_ctx].copy())
            weights[:n_ctx] = 0
            ids, weights = ids[stride:], weights[stride:]
    yield from rest()


def _window(ids: np.ndarray, weights: np.ndarray) -> _Window:
    """Of plain text."""
    return {"ids": ids, "weights": weights, "firsts": np.zeros(len(weights), bool)}
