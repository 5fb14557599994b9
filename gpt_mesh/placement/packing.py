"""Texts of different lengths side by side in rows, so that little of a pass goes to padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpt_mesh.data.bins import Row
from gpt_mesh.placement.boundaries import Boundaries

# Longer rows would leave less padding, but attention costs more in them.
ROW_TOKENS = 256


class Text(NamedTuple):
    ids: Sequence[int]
    boundaries: Boundaries


def feeds_of(rows: Sequence[Row], texts: Sequence[Text], shape: tuple[int, int]) -> dict[str, np.ndarray]:
    """`ids`, `starts` and `origins`, with which each text is read as if alone. Padding goes on with a row's last."""
    feeds = {name: np.zeros(shape, np.int32) for name in ("ids", "starts", "origins")}
    for index, row in enumerate(rows):
        for text, start, stop in row:
            ids = feeds["ids"][index : index + 1, start:]
            ids[0, : stop - start] = texts[text].ids[: stop - start]
            for name, x in texts[text].boundaries.columns(ids).items():
                feeds[name][index, start:] = start + x[0]
    return feeds
