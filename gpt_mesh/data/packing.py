"""Fitting examples into sequences."""

import array
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpt_mesh.data import bins
from gpt_mesh.data.batches import Batch
from gpt_mesh.data.cache import digest
from gpt_mesh.data.formats.examples import ExampleFile
from gpt_mesh.data.stream import Stream

# Stored runs depend on these three.
_POOL_TOKENS, _POOL_ROWS = 1 << 20, 64  # Examples are packed a pool at a time, of the larger of these sizes.
_LEAST_SHARED = 8


class Window(NamedTuple):
    """An example, or a part of one that is too long."""

    start: int
    length: int
    context: int  # The ids at its start that counted in an earlier part.
    shared: int = 0  # The ids at its start that it reads from the first example of its row.


class Packing(NamedTuple):
    """How examples come into rows. By default each has its own."""

    joins: bool = False
    reorders: bool = False  # By best fit. Otherwise a row ends when the next example does not fit.
    shares_prefixes: bool = False  # It needs the other two.


ALONE = Packing()


class ExampleStream(Stream):
    """Sequences of whole examples. It holds no ids."""

    def __init__(self, file: ExampleFile, n_ctx: int, packing: Packing) -> None:
        super().__init__(file.name, [file])
        self._file, is_fitted = file, packing.joins and packing.reorders
        windows, rows = array.array("q"), array.array("q")
        for row in (_best_fit if is_fitted else _in_order)(file, n_ctx, packing):
            rows.append(len(windows) // len(Window._fields))
            windows.extend(number for window in row for number in window)
        self._windows = np.frombuffer(windows, np.int64).reshape(-1, len(Window._fields))
        self._rows = np.append(rows, len(self._windows))  # The first window of each.
        self.tokens, self.shares_prefixes = len(rows) * n_ctx + 1, bool(self._windows[:, -1].any())
        self.checksum = digest(file.checksum, packing.joins, *["best fit", self.shares_prefixes] * is_fitted)

    def sequences(self, first: int, stop: int, n_ctx: int, n_vocab: int) -> Batch:
        ids, shared = np.zeros((2, stop - first, n_ctx + 1), np.int32)
        counts, firsts = np.zeros((2, *ids.shape), bool)
        for row in range(stop - first):
            at = 0
            for start, length, context, skipped in self._windows[
                slice(*self._rows[first + row :][:2])
            ].tolist():
                span = row, slice(at, at + length - skipped)
                ids[span], counts[span] = self._file.read_counted(start + skipped, start + length)
                counts[row, at : at + max(0, context - skipped)] = False
                firsts[row, at], shared[row, at] = True, skipped
                at += length - skipped
        batch = {"ids": ids, "weights": counts[:, 1:], "firsts": firsts[:, :-1]}
        return batch | ({"shared": shared[:, :-1]} if self.shares_prefixes else {})


def _in_order(file: ExampleFile, n_ctx: int, packing: Packing) -> Iterator[list[Window]]:
    row: list[Window] = []
    room = 0
    for window in _windows(file, n_ctx):
        if not packing.joins or window.length > room:
            yield from [row] if row else []
            row, room = [], n_ctx + 1
        row.append(window)
        room -= window.length
    yield from [row] if row else []


def _best_fit(file: ExampleFile, n_ctx: int, packing: Packing) -> Iterator[list[Window]]:
    for pool in _pools(file, n_ctx):
        rows = []
        for shared, windows in _families(file, pool, n_ctx) if packing.shares_prefixes else [(0, pool)]:
            for row in bins.pack([window.length - shared for window in windows], n_ctx + 1 - shared):
                root, *others = sorted(windows[span.text] for span in row)
                rows.append([root, *(Window(*window[:3], shared) for window in others)])
        yield from sorted(rows)


def _pools(file: ExampleFile, n_ctx: int) -> Iterator[list[Window]]:
    pool: list[Window] = []
    for window in _windows(file, n_ctx):
        if pool and window.start - pool[0].start >= max(_POOL_TOKENS, _POOL_ROWS * n_ctx):
            yield pool
            pool = []
        pool.append(window)
    yield pool


def _families(file: ExampleFile, pool: list[Window], n_ctx: int) -> Iterator[tuple[int, list[Window]]]:
    """The windows in groups, each with the number of ids that all of it start with, such as a system prompt."""
    first = pool[0].start
    ids, counts = file.read_counted(first, pool[-1].start + pool[-1].length)
    prompts = {}  # Without the last id, whose target counts.
    for window in pool:
        start = window.start - first
        target = window.context + int(counts[start + window.context : start + window.length].argmax())
        prompts[window] = ids[start : start + max(0, target - 1)].tobytes()

    def common(windows: list[Window]) -> int:
        texts = [prompts[window] for window in windows]
        low, high = (np.frombuffer(text, ids.dtype) for text in (min(texts), max(texts)))
        size = min(len(low), len(high))
        return int(np.append(low[:size] != high[:size], True).argmax())

    of_all, size = common(pool), 1 << n_ctx.bit_length()
    while (size := size // 2) >= max(_LEAST_SHARED, of_all):
        by_start = defaultdict(list)
        for window, prompt in prompts.items():
            if len(prompt) >= size * ids.itemsize:
                by_start[prompt[: size * ids.itemsize]].append(window)
        for family in by_start.values():
            # A family has rows of its own, and may leave one nearly empty.
            if len(family) > 1 and ((shared := common(family)) - of_all) * (len(family) - 1) > 2 * n_ctx:
                yield shared, family
                for window in family:
                    del prompts[window]
    if rest := list(prompts):
        yield (shared if (shared := common(rest)) >= _LEAST_SHARED else 0), rest


def _windows(file: ExampleFile, n_ctx: int) -> Iterator[Window]:
    """The examples in parts of at most n_ctx + 1 ids, in which each counted id is a target once.

    What follows the last counted id changes no loss, and is left out.
    """
    for offset, need in zip(map(int, file.starts[:-1]), map(int, file.needs), strict=True):
        if need <= n_ctx:
            yield Window(offset, need + 1, 0)
            continue
        targets, done = np.flatnonzero(file.read_counted(offset, offset + need + 1)[1]), 0
        while done < len(targets):
            # A part ends with the example if it can, but gives its first target half a sequence of context.
            target = int(targets[done])
            start = max(0, min(need - n_ctx, target - max(1, n_ctx // 2)))
            done = int(targets.searchsorted(start + n_ctx, "right"))
            yield Window(offset + start, int(targets[done - 1]) + 1 - start, target - start)
