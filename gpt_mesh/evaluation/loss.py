"""The loss of held-out data, in windows that are disjoint or that slide."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.console import ProgressBar
from gpt_mesh.data.batches import Batches
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation.objective import ObjectiveScorer
from gpt_mesh.evaluation.request import Request
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.placement.model import document_starts
from gpt_mesh.tokenizer import Tokenizer

# n_ctx + 1 ids, whether each but the first is scored, and whether they are a pair or a conversation.
Window = tuple[np.ndarray, np.ndarray, bool]


class Source(NamedTuple):
    name: str
    weight: float  # Against those of the other sources.
    sequences: int
    batch_size: int
    batches: Batches


class _Sums(NamedTuple):
    loss: float
    tokens: int
    bytes: int = 0


# Scores a group of windows. It is given their ids, targets and firsts, and the number of windows before them.
_Score = Callable[[np.ndarray, np.ndarray, np.ndarray, int], _Sums]


def held_out_loss(
    scorer: Scorer,
    sources: Sequence[Source],
    request: Request,
    tokenizer: Tokenizer | None,
    eos_id: int | None,
) -> dict[str, Any]:
    byte_lengths = _byte_lengths(tokenizer) if tokenizer else np.empty(0, int)

    def score(ids: np.ndarray, counted: np.ndarray, firsts: np.ndarray, _: int) -> _Sums:
        used = np.flatnonzero(counted.any(0))[-1] + 1  # A short text does not pay for a long context.
        ids, counted = ids[:, : used + 1], counted[:, :used]
        losses, targets = scorer.score(ids, eos_id, firsts[:, :used])[0][counted], ids[:, 1:][counted]
        size = byte_lengths[targets[targets < len(byte_lengths)]].sum()
        return _Sums(float(losses.sum(dtype=np.float64)), len(targets), int(size))

    return _evaluate(score, sources, request, _windows(request, scorer.model.settings.n_ctx))


def objective_loss(
    scorer: ObjectiveScorer, sources: Sequence[Source], request: Request, eos_id: int | None
) -> dict[str, Any]:
    """The masked loss or the entmax loss, as in training. Neither gives the probability of a text."""
    settings = scorer.model.settings

    def score(ids: np.ndarray, counted: np.ndarray, firsts: np.ndarray, before: int) -> _Sums:
        losses, scored = scorer.losses(ids, counted, document_starts(ids[:, :-1], eos_id, firsts), before)
        return _Sums(float(losses[scored].sum(dtype=np.float64)), int(scored.sum()))

    loss = "the entmax loss" if settings.entmax_loss else "cross-entropy"
    tokens = "masked" if settings.mlm_training else "next"
    protocol = f"{loss} of the {tokens} tokens, in {_windows(request, settings.n_ctx)}"
    return _evaluate(score, sources, request, protocol) | (
        {"perplexity": None} if settings.entmax_loss else {}
    )


def _evaluate(score: _Score, sources: Sequence[Source], request: Request, protocol: str) -> dict[str, Any]:
    """The weighted mean of the sources' losses. Each travels as a sum, so any batch size gives the same figure."""
    sums, windows = _score_each(score, sources, request)
    scored = [(source, sums[source.name]) for source in sources if sums[source.name].tokens]
    if not scored:
        problem = "no token was masked. Give more data" if windows else "the data holds no sequence"
        raise InputError(f"There is nothing to evaluate: {problem}.")
    total = sum(source.weight for source, _ in scored)
    loss = sum(source.weight / total * (own.loss / own.tokens) for source, own in scored)
    size = sum(source.weight / total * (own.bytes / own.tokens) for source, own in scored)
    result = {
        "task": "loss",
        **loss_fields(loss, sum(own.tokens for _, own in scored)),
        "bits_per_byte": loss / math.log(2) / size if size else None,
        "protocol": protocol,
    }
    if len(sources) > 1:
        result["protocol"] += "; each source by its weight"
        result["sources"] = {source.name: own.loss / own.tokens for source, own in scored}
    return result


def _score_each(score: _Score, sources: Sequence[Source], request: Request) -> tuple[dict[str, _Sums], int]:
    """Each source's sums, and the windows in all. `steps` and `limit` are shared out by weight.

    The sources that would run out go first, so that the others take over what they leave.
    """
    sums, rows_done, windows_done = {}, 0, 0
    waiting = sorted(sources, key=lambda source: source.sequences / source.weight)
    with ProgressBar("Scoring", None, unit=" tokens") as progress:
        for index, source in enumerate(waiting):
            share = source.weight / sum(later.weight for later in waiting[index:])
            rows = request.steps and max(1, round((request.steps * source.batch_size - rows_done) * share))
            limit = request.limit and max(1, round((request.limit - windows_done) * share))
            own, windows = _Sums(0.0, 0), 0
            for group in _groups(source, rows, limit, request.stride):
                ids, counted, is_example = map(np.stack, zip(*group, strict=True))
                firsts = is_example[:, None] & (np.arange(counted.shape[1]) == 0)
                new = score(ids, counted, firsts, windows)
                own, windows = _Sums(*map(operator.add, own, new)), windows + len(group)
                progress.reach(progress.n + new.tokens, f"loss {own.loss / max(1, own.tokens):.4f}")
            sums[source.name], windows_done = own, windows_done + windows
            rows_done += min(rows or 0, source.sequences)
    return sums, windows_done


def loss_fields(loss: float, tokens: int) -> dict[str, Any]:
    return {"loss": float(loss), "perplexity": math.exp(min(loss, 700)), "tokens": int(tokens)}


def _windows(request: Request, n_ctx: int) -> str:
    if request.stride in (None, n_ctx):
        return f"disjoint windows of {n_ctx} tokens"
    return f"windows of {n_ctx} tokens that slide by {request.stride}; each token is scored once"


@functools.lru_cache(maxsize=1)
def _byte_lengths(tokenizer: Tokenizer) -> np.ndarray:
    return tokenizer.byte_lengths()


def _groups(
    source: Source, rows: int | None, limit: int | None, stride: int | None
) -> Iterator[list[Window]]:
    """The windows that have something to score, a batch's worth at a time."""
    every: Iterator[Window] = (
        (ids, batch.weights[row] > 0, batch.firsts is not None and batch.firsts[row, 0])
        for batch in source.batches
        for row, ids in enumerate(batch.ids)
    )
    chosen = _slid(itertools.islice(every, rows), stride) if stride else itertools.islice(every, rows)
    windows = itertools.islice((window for window in chosen if window[1].any()), limit)
    while group := list(itertools.islice(windows, source.batch_size)):
        yield group


def _slid(rows: Iterable[Window], stride: int) -> Iterator[Window]:
    """Rows that follow one another in a text, cut again so that each token has more context."""
    ids, counted = np.empty(0, np.int32), np.empty(0, bool)
    last = None  # The id that the next row starts with if it is of the same text.
    for row, weights, is_example in rows:
        n_ctx = len(weights)
        if is_example:  # It has all of its context already.
            yield row, weights, True
            continue
        if row[0] != last:
            yield from _rest(ids, counted, n_ctx)
            ids, counted = row[:1], counted[:0]
        ids, counted = np.append(ids, row[1:]), np.append(counted, weights)
        last = row[-1] if weights[-1] else None
        while len(counted) >= n_ctx:
            yield ids[: n_ctx + 1], counted[:n_ctx].copy(), False
            counted[:n_ctx] = False
            ids, counted = ids[stride:], counted[stride:]
    if len(ids):
        yield from _rest(ids, counted, n_ctx)


def _rest(ids: np.ndarray, counted: np.ndarray, n_ctx: int) -> Iterator[Window]:
    if counted.any():
        yield np.pad(ids, (0, n_ctx + 1 - len(ids))), np.pad(counted, (0, n_ctx - len(counted))), False
