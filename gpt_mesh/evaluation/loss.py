"""The loss of held-out data, in windows that are disjoint or that slide."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gpt_mesh.console import ProgressBar
from gpt_mesh.data import Batch
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation.objective import ObjectiveScorer
from gpt_mesh.evaluation.request import Request
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.placement.model import document_starts
from gpt_mesh.tokenizer import Tokenizer

# n_ctx + 1 ids, whether each but the first is scored, and whether they are a pair or a conversation.
Window = tuple[np.ndarray, np.ndarray, bool]


def held_out_loss(
    scorer: Scorer,
    batches: Iterable[Batch],
    request: Request,
    tokenizer: Tokenizer | None,
    eos_id: int | None,
) -> dict[str, Any]:
    """The loss travels as a sum and a count, so that any batch size gives the same figure."""
    n_ctx, total, count, size = scorer.model.settings.n_ctx, 0.0, 0, 0
    byte_lengths = _byte_lengths(tokenizer) if tokenizer else None
    with ProgressBar("Scoring", None, unit=" tokens") as progress:
        for group in _groups(batches, request):
            ids, counted, is_example = map(np.stack, zip(*group, strict=True))
            used = np.flatnonzero(counted.any(0))[-1] + 1  # A short text does not pay for a long context.
            ids, counted = ids[:, : used + 1], counted[:, :used]
            firsts = is_example[:, None] & (np.arange(used) == 0)
            total += float(scorer.score(ids, eos_id, firsts)[0][counted].sum(dtype=np.float64))
            targets = ids[:, 1:][counted]
            count += len(targets)
            if byte_lengths is not None:
                size += int(byte_lengths[targets[targets < len(byte_lengths)]].sum())
            progress.reach(count, f"loss {total / count:.4f}")
    if not count:
        raise InputError("There is nothing to evaluate: the data holds no sequence.")
    return {
        "task": "loss",
        **loss_fields(total / count, count),
        "bits_per_byte": total / math.log(2) / size if size else None,
        "protocol": _windows(request, n_ctx),
    }


def objective_loss(
    scorer: ObjectiveScorer, batches: Iterable[Batch], request: Request, eos_id: int | None
) -> dict[str, Any]:
    """The masked loss or the entmax loss, as in training. Neither gives the probability of a text."""
    settings, total, count, windows = scorer.model.settings, 0.0, 0, 0
    with ProgressBar("Scoring", None, unit=" tokens") as progress:
        for group in _groups(batches, request):
            ids, counted, is_example = map(np.stack, zip(*group, strict=True))
            firsts = is_example[:, None] & (np.arange(settings.n_ctx) == 0)
            losses, scored = scorer.losses(
                ids, counted, document_starts(ids[:, :-1], eos_id, firsts), windows
            )
            total += float(losses[scored].sum(dtype=np.float64))
            count, windows = count + int(scored.sum()), windows + len(ids)
            progress.reach(count, f"loss {total / max(1, count):.4f}")
    if not count:
        problem = "no token was masked. Give more data" if windows else "the data holds no sequence"
        raise InputError(f"There is nothing to evaluate: {problem}.")
    loss = "the entmax loss" if settings.entmax_loss else "cross-entropy"
    tokens = "masked" if settings.mlm_training else "next"
    return {
        "task": "loss",
        **loss_fields(total / count, count),
        **({"perplexity": None} if settings.entmax_loss else {}),
        "bits_per_byte": None,
        "protocol": f"{loss} of the {tokens} tokens, in {_windows(request, settings.n_ctx)}",
    }


def loss_fields(loss: float, tokens: int) -> dict[str, Any]:
    return {"loss": float(loss), "perplexity": math.exp(min(loss, 700)), "tokens": int(tokens)}


def _windows(request: Request, n_ctx: int) -> str:
    if request.stride in (None, n_ctx):
        return f"disjoint windows of {n_ctx} tokens"
    return f"windows of {n_ctx} tokens that slide by {request.stride}; each token is scored once"


@functools.lru_cache(maxsize=1)
def _byte_lengths(tokenizer: Tokenizer) -> np.ndarray:
    return tokenizer.byte_lengths()


def _groups(batches: Iterable[Batch], request: Request) -> Iterator[list[Window]]:
    """The windows that have something to score, a batch's worth at a time."""
    chosen = itertools.islice(batches, request.steps)
    if (first := next(chosen, None)) is None:
        return
    rows: Iterator[Window] = (
        (ids, batch.weights[row] > 0, batch.firsts is not None and batch.firsts[row, 0])
        for batch in itertools.chain([first], chosen)
        for row, ids in enumerate(batch.ids)
    )
    rows = _slid(rows, request.stride) if request.stride else rows
    windows = itertools.islice((window for window in rows if window[1].any()), request.limit)
    while group := list(itertools.islice(windows, len(first.ids))):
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
