"""Best-fit packing of lengths into rows."""

import bisect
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
    rooms: list[int] = []  # Those that some row has, in order.
    for text in sorted(range(len(lengths)), key=lambda text: -lengths[text]):
        length = lengths[text]
        if (index := bisect.bisect_left(rooms, length)) == len(rooms):
            rows.append(row := [])
        else:
            row = by_room[rooms[index]].pop()
            if not by_room[rooms[index]]:
                del by_room[rooms.pop(index)]
        start = used(row)
        row.append(Span(text, start, start + length))
        if (room := max(0, width - used(row))) not in by_room:
            bisect.insort(rooms, room)
        by_room.setdefault(room, []).append(row)
    return rows


def used(row: Row) -> int:
    return row[-1].stop if row else 0
