"""Best-fit packing of lengths into rows."""

from collections.abc import Sequence
from typing import NamedTuple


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
