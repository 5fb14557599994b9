"""Texts of different lengths side by side in rows, so that little of a pass goes to padding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpt_mesh.placement.boundaries import Boundaries

# Longer rows would leave less padding, but attention costs more in them.
ROW_TOKENS = 256


class Text(NamedTuple):
    ids: Sequence[int]
    boundaries: Boundaries


class Span(NamedTuple):
    text: int  # Its index among the texts.
    start: int
    stop: int


Row = list[Span]


def pack(lengths: Sequence[int], width: int) -> list[Row]:
    """Each text, the longest first, goes to the fullest row that has room. One above `width` stays alone."""
    rows: list[Row] = []
    by_room: dict[int, list[Row]] = {}
    for text in sorted(range(len(lengths)), key=lambda text: -lengths[text]):
        length = lengths[text]
        room = min((room for room, some in by_room.items() if some and room >= length), default=None)
        if room is None:
            rows.append(row := [])
        else:
            row = by_room[room].pop()
        start = used(row)
        row.append(Span(text, start, start + length))
        by_room.setdefault(max(0, width - used(row)), []).append(row)
    return rows


def used(row: Row) -> int:
    return row[-1].stop if row else 0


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
