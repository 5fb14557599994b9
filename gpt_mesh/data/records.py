"""Records that are not rows: a step packs its own, since the replies to one prompt share it."""

import json
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.config.objective import PREFERENCES
from gpt_mesh.data.batches import check_id
from gpt_mesh.data.cache import digest
from gpt_mesh.data.formats.examples import ExampleFile
from gpt_mesh.data.stream import Stream


class Ranked(NamedTuple):
    """A preference. For each reply, its ids and whether each counts."""

    ids: np.ndarray  # The prompt's.
    chosen: tuple[np.ndarray, np.ndarray]
    rejected: tuple[np.ndarray, np.ndarray]


class Prompted(NamedTuple):
    ids: np.ndarray
    is_chat: bool
    prompt: str | list[dict[str, Any]]
    answer: str | None
    columns: dict[str, Any]
    where: str


def lengths_of(needs: np.ndarray, kind: str) -> np.ndarray:
    """The `n_ctx` that each record needs, from those of its two examples."""
    return needs[::2] + 1 + (needs[1::2] if kind == PREFERENCES else 0)


class RecordStream(Stream):
    """The records that fit in a row. It counts each as a sequence, and holds no ids."""

    def __init__(self, file: ExampleFile, n_ctx: int, kind: str) -> None:
        super().__init__(file.name, [file])
        self._file, self._kind = file, kind
        lengths = lengths_of(file.needs, kind)
        self._fitting = np.flatnonzero(lengths <= n_ctx)
        self.count, self.unpadded_tokens = len(self._fitting), int(lengths[self._fitting].sum())
        self.tokens, self.checksum = self.count * n_ctx + 1, digest(file.checksum, kind)

    def record(self, index: int, n_vocab: int) -> Ranked | Prompted:
        file, first = self._file, 2 * int(self._fitting[index])
        start, middle, stop = file.starts[first : first + 3].tolist()
        ids, counts = file.read_counted(start, start + int(file.needs[first]) + 1)
        check_id(self.name, int(ids.max()), n_vocab)
        if self._kind != PREFERENCES:
            *fields, where = json.loads(file.read(middle, stop).astype(np.uint8).tobytes())
            return Prompted(ids, *fields, f"{self.name}, {where}")  # type: ignore[call-arg]
        rejected, size = (
            file.read_counted(middle + 1, middle + int(file.needs[first + 1]) + 1),
            np.argmax(counts),
        )
        check_id(self.name, int(rejected[0].max()), n_vocab)
        return Ranked(ids[:size], (ids[size:], counts[size:]), rejected)
