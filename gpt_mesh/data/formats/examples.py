"""Encoded pairs and conversations in the cache. Only their index is held in memory.

A file has the ids as int32; then its index, as NumPy's npz; then the number of ids and the CRC-32C of all that, as
two uint64. An id that does not count is stored with its bits inverted, and an example's first id has bit 30 set
before that. The fingerprints of stored runs depend on these bytes.
"""

import collections
import dataclasses
import hashlib
import io
import itertools
import os
import struct
import weakref
from collections.abc import Callable, Iterable
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np

from gpt_mesh.data.formats.token_file import CHUNK_TOKENS, TokenFile, damaged

PAIRS, CONVERSATIONS = "prompts and completions", "conversations"
_FOOTER = struct.Struct("<QQ")
_GROUP_RECORDS = 256
_FIRST = 1 << 30
_READ_BYTES = 1 << 22


class RecordIds(NamedTuple):
    key: float
    examples: list[np.ndarray]
    is_chat: bool


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ExampleFile(TokenFile):
    """Some records' ids, end to end."""

    # As `read`, and whether each id counts.
    read_counted: Callable[[int, int], tuple[np.ndarray, np.ndarray]]
    has_firsts: bool  # False where a stored run reads its pairs as one text.
    keys: np.ndarray  # Of each record.
    starts: np.ndarray  # Of each example, and then the end of the last.
    needs: np.ndarray  # The n_ctx that each example needs: the place of its last id that counts.
    counted: int
    first_record: int  # The number of ids in the source's first record, or 0 if that is not among these.


def write(
    file: IO[bytes], records: Iterable[RecordIds], marks_firsts: bool, notes: Callable[[], list[str]]
) -> None:
    """`notes` is called once the records are through."""
    columns: dict[str, list[Any]] = collections.defaultdict(list)
    stream, crc, tokens = iter(records), 0, 0
    while group := list(itertools.islice(stream, _GROUP_RECORDS)):
        examples = [example for record in group for example in record.examples]
        ids, lengths = np.concatenate(examples, dtype="<i4"), np.array([len(one) for one in examples])
        starts = lengths.cumsum() - lengths
        if marks_firsts:
            ids[starts] &= ~_FIRST
        for name, values in {
            "keys": np.array([record.key for record in group]),
            "sizes": np.array([len(record.examples) for record in group]),
            "is_chat": np.array([record.is_chat for record in group]),
            "lengths": lengths,
            "needs": np.maximum.reduceat(np.where(ids >= 0, np.arange(len(ids)), 0), starts) - starts,
            "counted": np.add.reduceat(ids >= 0, starts, dtype=np.int32),
            "max_ids": np.maximum.reduceat(_plain(ids), starts),
        }.items():
            columns[name].append(values)
        file.write(content := ids.tobytes())
        crc, tokens = google_crc32c.extend(crc, content), tokens + len(ids)
    arrays: dict[str, Any] = {name: np.concatenate(parts) for name, parts in columns.items()}
    np.savez(index := io.BytesIO(), notes=np.array(notes(), str), **arrays)
    file.write(content := index.getvalue())
    file.write(_FOOTER.pack(tokens, google_crc32c.extend(crc, content)))
    file.flush()


class Records:
    """Reads a file through a handle of its own, so it may be deleted. Raises ValueError if it is damaged."""

    def __init__(self, file: IO[bytes]) -> None:
        self._handle = os.dup(file.fileno())
        weakref.finalize(self, os.close, self._handle)
        if (end := os.fstat(self._handle).st_size - _FOOTER.size) < 0:
            raise ValueError("it is cut short")
        (tokens, expected), crc = _FOOTER.unpack(os.pread(self._handle, _FOOTER.size, end)), 0
        for start in range(0, end, _READ_BYTES):
            crc = google_crc32c.extend(crc, os.pread(self._handle, min(_READ_BYTES, end - start), start))
        if crc != expected or 4 * tokens >= end:
            raise ValueError("it fails its checksum")
        content = os.pread(self._handle, end - 4 * tokens, 4 * tokens)
        if not content.startswith(b"PK\x03\x04"):
            raise ValueError("it has no index")
        self._index = dict(np.load(io.BytesIO(content), allow_pickle=False))
        self.keys, self.needs = self._index["keys"], self._index["needs"]
        self.notes: list[str] = self._index["notes"].tolist()

    def file(self, name: str, chosen: np.ndarray) -> ExampleFile:
        """The records for which `chosen` is true."""
        index = self._index
        taken, lengths = np.repeat(chosen, index["sizes"]), index["lengths"]
        starts, offsets = np.append(0, lengths[taken].cumsum()), (lengths.cumsum() - lengths)[taken]
        # Examples that follow one another on disk are one read.
        shifts, firsts = np.unique(offsets - starts[:-1], return_index=True)
        bounds = np.append(starts[firsts], starts[-1])

        def stored(start: int, stop: int) -> np.ndarray:
            first, last = np.searchsorted(bounds, start, "right") - 1, np.searchsorted(bounds, stop)
            edges = itertools.pairwise([start, *bounds[first + 1 : last].tolist(), stop])
            content = b"".join(
                os.pread(self._handle, 4 * (end - begin), 4 * (begin + shift))
                for (begin, end), shift in zip(edges, shifts[first:last].tolist(), strict=True)
            )
            if len(content) < 4 * (stop - start):
                raise damaged(name, "its copy in the cache was cut short during the run")
            return np.frombuffer(content, "<i4")

        def read_counted(start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
            ids = stored(start, stop)
            return _plain(ids), ids >= 0

        checksum, tokens = hashlib.sha256(), int(starts[-1])
        for start in range(0, tokens, CHUNK_TOKENS):
            checksum.update(stored(start, min(start + CHUNK_TOKENS, tokens)).data)
        return ExampleFile(
            name,
            CONVERSATIONS if index["is_chat"].any() else PAIRS,
            tokens,
            lambda start, stop: _plain(stored(start, stop)),
            checksum.hexdigest(),
            read_counted=read_counted,
            has_firsts=bool(stored(0, 1)[0] <= ~_FIRST),
            max_id=int(index["max_ids"][taken].max()),
            keys=self.keys[chosen],
            starts=starts,
            needs=self.needs[taken],
            counted=int(index["counted"][taken].sum()),
            first_record=int(starts[index["sizes"][0]]) if chosen[0] else 0,
        )


def _plain(stored: np.ndarray) -> np.ndarray:
    return np.maximum(stored, ~stored) & (_FIRST - 1)
