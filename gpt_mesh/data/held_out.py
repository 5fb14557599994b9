"""Held-out data as batches, and each source's part in the held-out loss."""

from collections.abc import Iterator
from typing import NamedTuple

from gpt_mesh.data.batches import Batches, blank, put, rows_of
from gpt_mesh.data.order import BLOCK_TOKENS
from gpt_mesh.data.records import Prompted, Ranked, RecordStream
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
        """Once, in order. A batch may have fewer rows, and padding of weight 0 fills a stream's last one."""
        for stream in self.streams:
            stream.check_ids(n_vocab)
        step = max(1, BLOCK_TOKENS // (self.n_ctx * batch_size)) * batch_size
        for stream in self.streams:
            for first in range(0, count := self._count(stream), step):
                part = stream.sequences(first, min(count, first + step), self.n_ctx, n_vocab)
                put(block := blank(len(part["ids"]), self.n_ctx, "firsts" in part), slice(None), part)
                for start in range(0, len(block["ids"]), batch_size):
                    yield rows_of(block, slice(start, start + batch_size))

    def records(self, n_vocab: int) -> Iterator[Ranked | Prompted]:
        for stream in self.streams:
            assert isinstance(stream, RecordStream)
            yield from (stream.record(index, n_vocab) for index in range(stream.count))

    def _count(self, stream: Stream) -> int:
        return -(-(stream.tokens - 1) // self.n_ctx)
