"""The order of a stream's sequences: a function of the seed and the epoch, open at any position.

Neighbouring sequences form a block, which is one large read. Each epoch permutes the blocks, groups them
into windows, and permutes the sequences within each window. `StripedOrder` then takes a window's blocks in turn.
"""

import functools
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from gpt_mesh import files
from gpt_mesh.data.batches import Batch, put, rows_of
from gpt_mesh.data.cache import digest
from gpt_mesh.data.stream import Stream

BLOCK_TOKENS = 1 << 18
WINDOW_BLOCKS = 64
_LEAST_STRIPED_BLOCKS = 16  # A smaller stream is read once and kept, so there is nothing to share out.


def count_sequences(stream: Stream, n_ctx: int) -> int:
    """Sequence i is ids i * n_ctx to (i + 1) * n_ctx inclusive, so each id is a target once."""
    return max(0, stream.tokens - 1) // n_ctx


def is_worth_striping(stream: Stream) -> bool:
    return stream.tokens >= _LEAST_STRIPED_BLOCKS * BLOCK_TOKENS


def spread(numbers: np.ndarray) -> np.ndarray:
    """Van der Corput's sequence: any consecutive numbers get fractions that lie evenly between 0 and 1."""
    return sum(((numbers >> bit & 1) / (2 << bit) for bit in range(16)), np.zeros(len(numbers)))


def permutation(count: int, *key: object) -> np.ndarray:
    """By sorting SplitMix64 hashes. NumPy's own shuffles may change with its version."""
    mixed = np.arange(count, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed += np.uint64(int(digest(*key)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ mixed >> np.uint64(shift)) * np.uint64(factor)
    return np.argsort(mixed)


class _Epoch(NamedTuple):
    blocks: np.ndarray  # In their order.
    bounds: np.ndarray  # Where in `blocks` each window starts.
    starts: np.ndarray  # The position at which each window starts.


class _Window(NamedTuple):
    start: int
    stop: int
    blocks: list[int]
    sequences: np.ndarray
    stripes: np.ndarray | None = None


class Order:
    """Reads the sequences at given positions, epoch after epoch. With no `key` they are not shuffled."""

    def __init__(self, stream: Stream, n_ctx: int, n_vocab: int, key: str | None) -> None:
        self._stream, self._n_ctx, self._n_vocab, self._key = stream, n_ctx, n_vocab, key
        self._count = count_sequences(stream, n_ctx)
        self._per_block = max(1, BLOCK_TOKENS // n_ctx)
        self._epoch = functools.lru_cache(2)(self._plan_epoch)
        self._window = functools.lru_cache(2)(self._plan_window)
        self._loaded: dict[int, Future[Batch]] = {}
        # A bucket answers slowly but serves many requests at once.
        self._pool = ThreadPoolExecutor(8 if any(files.is_url(file.name) for file in stream.files) else 1)

    def read(self, positions: np.ndarray, into: Batch, rows: np.ndarray) -> None:
        """Puts the sequences at ascending positions into these rows."""
        for window, span in self._windows_of(positions):
            blocks, within = np.divmod(window.sequences[positions[span] - window.start], self._per_block)
            needed = np.unique(blocks).tolist()
            # The next window loads during the last quarter of this one.
            ahead = window.stop - positions[span.stop - 1] <= len(window.sequences) // 4
            held = self._to_hold(window, needed, self._window_at(window.stop) if ahead else None)
            self._loaded = {
                n: self._loaded.get(n) or self._pool.submit(self._load, n) for n in dict.fromkeys(held)
            }
            for block in needed:
                chosen = np.flatnonzero(blocks == block)
                put(into, rows[span.start + chosen], rows_of(self._loaded[block].result(), within[chosen]))

    def stripes(self, positions: np.ndarray) -> np.ndarray:
        """For ascending positions, fractions by which a batch's rows may be sorted. Here any even ones will do."""
        return spread(positions)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._loaded = {}

    def _to_hold(self, window: _Window, needed: list[int], following: _Window | None) -> list[int]:
        return window.blocks + (following.blocks if following else [])

    def _windows_of(self, positions: np.ndarray) -> Iterator[tuple[_Window, slice]]:
        done = 0
        while done < len(positions):
            window = self._window_at(int(positions[done]))
            stop = int(np.searchsorted(positions, window.stop))
            yield window, slice(done, stop)
            done = stop

    def _load(self, block: int) -> Batch:
        first, stop = block * self._per_block, min(self._count, (block + 1) * self._per_block)
        return self._stream.sequences(first, stop, self._n_ctx, self._n_vocab)

    def _window_at(self, position: int) -> _Window:
        epoch, offset = divmod(position, self._count)
        return self._window(epoch, int(np.searchsorted(self._epoch(epoch).starts, offset, "right")) - 1)

    def _plan_epoch(self, epoch: int) -> _Epoch:
        count = -(-self._count // self._per_block)
        blocks = self._permutation(count, epoch)
        windows = -(-count // WINDOW_BLOCKS)
        bounds = np.arange(windows + 1) * count // windows
        sizes = np.minimum(self._per_block, self._count - blocks * self._per_block)
        return _Epoch(blocks, bounds, np.append(0, sizes.cumsum())[bounds])

    def _plan_window(self, epoch: int, index: int) -> _Window:
        order, bounds, starts = self._epoch(epoch)
        blocks = order[bounds[index] : bounds[index + 1]]
        sequences = (blocks[:, None] * self._per_block + np.arange(min(self._per_block, self._count))).ravel()
        sequences = sequences[sequences < self._count]
        sequences = sequences[self._permutation(len(sequences), epoch, index)]
        start = epoch * self._count + int(starts[index])
        return _Window(start, start + len(sequences), blocks.tolist(), sequences)

    def _permutation(self, count: int, *place: int) -> np.ndarray:
        return np.arange(count) if self._key is None else permutation(count, self._key, *place)


class StripedOrder(Order):
    """Takes a sequence from each of a window's blocks in turn, and reads only the blocks that it is asked for.

    A sequence's stripe is its block's place in the window, as a fraction. Once each batch is sorted by stripe, the
    same rows keep falling on the same blocks, so a host that has a share of the rows reads that share of the blocks.
    """

    # A window's start, and its blocks that were asked for so far.
    _used: tuple[int, frozenset[int]] = -1, frozenset()

    def stripes(self, positions: np.ndarray) -> np.ndarray:
        stripes = np.empty(len(positions))
        for window, span in self._windows_of(positions):
            assert window.stripes is not None
            stripes[span] = window.stripes[positions[span] - window.start]
        return stripes

    def _to_hold(self, window: _Window, needed: list[int], following: _Window | None) -> list[int]:
        start, used = self._used
        used = used.union(needed) if start == window.start else frozenset(needed)
        self._used = window.start, used
        # The same rows will need the blocks at the same places in the next window.
        later = following.blocks if following else []
        places = ((2 * index + 1) * len(window.blocks) // (2 * len(later)) for index in range(len(later)))
        expected = [block for block, place in zip(later, places, strict=True) if window.blocks[place] in used]
        return [*needed, *(block for block in window.blocks if block in self._loaded), *expected]

    def _plan_window(self, epoch: int, index: int) -> _Window:
        window = super()._plan_window(epoch, index)
        count, blocks = len(window.blocks), window.sequences // self._per_block
        by_block = np.argsort(blocks, kind="stable")
        sequences, blocks = window.sequences[by_block], blocks[by_block]
        rounds = np.arange(len(blocks)) - np.searchsorted(blocks, blocks)
        turns = np.argsort(window.blocks)[np.searchsorted(np.sort(window.blocks), blocks)]
        taken = np.argsort(rounds * count + turns)
        # Blocks that follow one another get places far apart, so that even a small batch has all parts of the window.
        by_place = np.argsort(spread(np.arange(count)))
        return window._replace(
            blocks=[window.blocks[turn] for turn in by_place],
            sequences=sequences[taken],
            stripes=(np.argsort(by_place)[turns[taken]] + 0.5) / count,
        )
