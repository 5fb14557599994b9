"""Which part of a run's text, pairs or conversations is held out."""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from gpt_mesh.data.cache import cached
from gpt_mesh.data.prepare.holdout import FEWEST_RECORDS, Holdout, dividing
from gpt_mesh.data.prepare.split_names import SplitFiles, by_name, holds_records
from gpt_mesh.data.prepare.text_batches import fitted_holdout
from gpt_mesh.documents.inputs import TFDS, Input
from gpt_mesh.documents.reading import ReadOptions
from gpt_mesh.documents.tfds import tfds_size
from gpt_mesh.tokenizer import Tokenizer

# A tenth is held out, but not more than an evaluation can use.
HELD_OUT_FRACTION = 0.1
HELD_OUT_BYTES = 4 << 20
HELD_OUT_EXAMPLES = 2000
# A mark is a letter for what is held out, and the fraction.
_EXAMPLES, _DOCUMENTS, _TAILS = "e", "d", "t"
MARK = rf"[{_EXAMPLES}{_DOCUMENTS}{_TAILS}]\d(\.\d+)?(e-\d+)?"


class Division(NamedTuple):
    mark: str = ""
    is_limited: bool = False  # Whether a new run would hold out more.


@dataclasses.dataclass(frozen=True)
class Split:
    """Files go by their names, and records by their keys.

    The fraction of keys depends on the amount of data, so a run records it as a mark. When the run goes on,
    the fraction may fall but never rises: whatever was done to the data, nothing that was trained on is held out.
    """

    holds_out: bool  # Whether to hold out a part of data that comes in one split.
    earlier: str = ""  # The mark of the run that is resumed.
    only_held_out: bool = False  # Whether data that comes in several splits is wanted only for evaluation.

    def files(self, inputs: list[Input]) -> SplitFiles:
        return by_name(inputs)

    def notes(self, inputs: list[Input]) -> list[str]:
        parts = self.files(inputs)
        return [parts.describe()] if parts.held_out else []

    def records(self, keys: np.ndarray) -> tuple[np.ndarray, Division]:
        """For each pair or conversation, whether it is held out."""
        wanted = 0.0
        if self.holds_out and len(np.unique(keys)) >= FEWEST_RECORDS:
            wanted = dividing(_halved(HELD_OUT_EXAMPLES / len(keys)), float(keys.min()), float(keys.max()))
        fraction = min(wanted, float(self.earlier[1:])) if self.earlier.startswith(_EXAMPLES) else wanted
        return keys < fraction, Division(f"{_EXAMPLES}{fraction!r}", fraction < wanted)

    def documents(
        self, inputs: list[Input], tokenizer: Tokenizer, reading: ReadOptions
    ) -> tuple[Holdout, Division]:
        holdout = wanted = _fitted(inputs, tokenizer, reading) if self.holds_out else Holdout()
        if self.earlier.startswith((_DOCUMENTS, _TAILS)):
            holdout = Holdout(min(wanted.fraction, float(self.earlier[1:])), self.earlier[0] == _TAILS)
        mark = f"{_TAILS if holdout.cuts_all else _DOCUMENTS}{holdout.fraction!r}"
        return holdout, Division(mark, holdout.fraction < wanted.fraction)


def size_of(inputs: list[Input]) -> int:
    return max(1, sum(tfds_size(one.path) if one.path.startswith(TFDS) else one.size or 0 for one in inputs))


def _halved(most: float) -> float:
    """A tenth, halved until it is at most `most`. It changes in steps, so that few edits change it."""
    return HELD_OUT_FRACTION / 2 ** max(0, math.ceil(math.log2(HELD_OUT_FRACTION / most)))


def _fitted(inputs: list[Input], tokenizer: Tokenizer, reading: ReadOptions) -> Holdout:
    most = HELD_OUT_BYTES / size_of(inputs)
    is_one_text = len(inputs) == 1 and bool(inputs[0].size) and not holds_records(inputs[0].path)
    fraction = min(HELD_OUT_FRACTION, most) if is_one_text else _halved(most)
    found = cached(
        "holdout",
        inputs,
        lambda: vars(fitted_holdout(fraction, inputs, tokenizer, reading)),
        fraction,
        reading,
    )
    return Holdout(float(found["fraction"]), bool(found["cuts_all"]))
