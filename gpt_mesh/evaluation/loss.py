"""Held-out loss."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpt_mesh.data import Batch
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation.scorer import Scorer


def held_out_loss(scorer: Scorer, batches: Iterable[Batch], eos_id: int | None) -> dict[str, Any]:
    """The loss travels as a sum and a count, so that any batch size gives the same figure."""
    total, count = 0.0, 0
    for batch in batches:
        counted = batch.weights > 0
        total += float(scorer.score(batch.ids, eos_id)[0][counted].sum(dtype=np.float64))
        count += int(counted.sum())
    if not count:
        raise InputError("There is nothing to evaluate: the data holds no sequence.")
    loss = total / count
    return {"task": "loss", "loss": loss, "perplexity": math.exp(min(loss, 700)), "tokens": count}
