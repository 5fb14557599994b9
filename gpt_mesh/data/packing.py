"""Fitting examples into sequences."""

import array
from collections.abc import Iterator

import numpy as np

from gpt_mesh.data.batches import Batch
from gpt_mesh.data.cache import digest
from gpt_mesh.data.formats.examples import ExampleFile
from gpt_mesh.data.stream import Stream


class ExampleStream(Stream):
    """Sequences of whole examples: as many as fit if `packed`, and else one each. It holds no ids."""

    def __init__(self, file: ExampleFile, n_ctx: int, packed: bool) -> None:
        super().__init__(file.name, [file])
        self._file = file
        windows, rows, room = array.array("q"), array.array("q"), 0
        for count, window in enumerate(_windows(file, n_ctx)):
            if not packed or window[1] > room:
                rows.append(count)
                room = n_ctx + 1
            windows.extend(window)
            room -= window[1]
        self._windows = np.frombuffer(windows, np.int64).reshape(-1, 3)
        self._rows = np.append(rows, len(self._windows))  # The first window of each.
        self.tokens, self.checksum = len(rows) * n_ctx + 1, digest(file.checksum, packed)

    def sequences(self, first: int, stop: int, n_ctx: int, n_vocab: int) -> Batch:
        ids = np.zeros((stop - first, n_ctx + 1), np.int32)
        counts, firsts = np.zeros((2, *ids.shape), bool)
        for row in range(stop - first):
            at = 0
            for start, length, context in self._windows[slice(*self._rows[first + row :][:2])].tolist():
                span = row, slice(at, at + length)
                ids[span], counts[span] = self._file.read_counted(start, start + length)
                counts[row, at : at + context], firsts[row, at] = False, True
                at += length
        return {"ids": ids, "weights": counts[:, 1:], "firsts": firsts[:, :-1]}


def _windows(file: ExampleFile, n_ctx: int) -> Iterator[tuple[int, int, int]]:
    """The examples in parts of at most n_ctx + 1 ids, in which each counted id is a target once.

    Each part has a start, a length, and a number of ids at its start that no longer count.
    What follows the last counted id changes no loss, and is left out.
    """
    for offset, need in zip(map(int, file.starts[:-1]), map(int, file.needs), strict=True):
        if need <= n_ctx:
            yield offset, need + 1, 0
            continue
        targets, done = np.flatnonzero(file.read_counted(offset, offset + need + 1)[1]), 0
        while done < len(targets):
            # A part ends with the example if it can, but gives its first target half a sequence of context.
            target = int(targets[done])
            start = max(0, min(need - n_ctx, target - max(1, n_ctx // 2)))
            done = int(targets.searchsorted(start + n_ctx, "right"))
            yield offset + start, int(targets[done - 1]) + 1 - start, target - start
