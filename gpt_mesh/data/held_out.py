"""Held-out data as batches, and each source's part in the held-out loss."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpt_mesh.data.batches import Batches, padded, to_batch
from gpt_mesh.data.order import BLOCK_TOKENS
from gpt_mesh.data.stream import Stream


class HeldOut(NamedTuple):
    name: str
    weight: float  # Against those of the other sources.
    streams: list[Stream]
    n_ctx: int

    @property
    def sequences(self) -> int:
        return sum(map(self._count, self.streams))

    def batches(self, batch_size: int, n_vocab: int) -> Batches:
        """Once, in order. Padding of weight 0 fills the last sequence and batch."""
        for stream in self.streams:
            stream.check_ids(n_vocab)
        waiting = np.empty((0, self.n_ctx + 1), np.int32)
        for sequences in self._blocks(n_vocab):
            waiting = np.concatenate([waiting, sequences])
            while len(waiting) >= batch_size:
                yield to_batch(waiting[:batch_size])
                waiting = waiting[batch_size:]
        if len(waiting):
            yield to_batch(padded(waiting, batch_size))

    def _count(self, stream: Stream) -> int:
        return -(-(stream.tokens - 1) // self.n_ctx)

    def _blocks(self, n_vocab: int) -> Iterator[np.ndarray]:
        step = max(1, BLOCK_TOKENS // self.n_ctx)
        for stream in self.streams:
            for first in range(0, count := self._count(stream), step):
                yield stream.sequences(first, min(count, first + step), self.n_ctx, n_vocab)
