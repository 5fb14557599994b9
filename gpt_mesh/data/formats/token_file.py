"""A token file of any format, as an array of ids with random access."""

import dataclasses
import hashlib
from collections.abc import Callable, Iterator

import google_crc32c
import numpy as np

from gpt_mesh import files
from gpt_mesh.data.cache import digest
from gpt_mesh.errors import InputError, unreadable

CHUNK_TOKENS = 1 << 22
# Gives the ids from a start up to a stop, a range that is not empty.
Reader = Callable[[int, int], np.ndarray]


@dataclasses.dataclass(frozen=True)
class TokenFile:
    name: str  # Its path, or what the user called it.
    format: str
    tokens: int
    read: Reader
    checksum: str = ""  # Stands for the content.
    max_id: int = 0  # The largest id that is known to be in it.

    def chunks(self) -> Iterator[np.ndarray]:
        for start in range(0, self.tokens, CHUNK_TOKENS):
            yield self.read(start, min(start + CHUNK_TOKENS, self.tokens))


def damaged(path: str, problem: object) -> InputError:
    return InputError(f"{path}: not a usable token file: {problem}. Copy it again, or tokenize again.")


def read_range(path: str, offset: int, length: int) -> bytes:
    try:
        content = files.read_at(path, offset, length)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(content) < length:
        raise damaged(path, f"it is cut short before byte {offset + length:,}")
    return content


def in_memory(name: str, ids: np.ndarray) -> TokenFile:
    checksum = hashlib.sha256(ids.astype("<u4").data).hexdigest()
    return TokenFile(name, "text", len(ids), lambda start, stop: ids[start:stop], checksum, int(ids.max()))


def flat_reader(path: str, dtype: str, offset: int = 0) -> Reader:
    """For ids of one width, which start at byte `offset`."""
    width = np.dtype(dtype).itemsize

    def read(start: int, stop: int) -> np.ndarray:
        ids = np.frombuffer(read_range(path, offset + start * width, (stop - start) * width), dtype)
        if ids.dtype.kind == "i" and ids.min() < 0:
            raise damaged(path, f"it holds the id {ids.min()}")
        return ids

    return read


def block_reader(path: str, blocks: np.ndarray, decode: Callable, offset: int = 0) -> Reader:
    """For a file with an index: the bytes, tokens and CRC-32C of each block, in order from `offset`."""
    sizes, counts, crcs = blocks.T
    offsets, starts = offset + np.append(0, sizes.cumsum()), np.append(0, counts.cumsum())

    def read(start: int, stop: int) -> np.ndarray:
        first, last = int(np.searchsorted(starts, start, "right")) - 1, int(np.searchsorted(starts, stop))
        content, parts = read_range(path, int(offsets[first]), int(offsets[last] - offsets[first])), []
        for index in range(first, last):
            begin, end = offsets[index : index + 2]
            block = content[begin - offsets[first] : end - offsets[first]]
            if google_crc32c.value(block) != crcs[index]:
                raise damaged(path, f"bytes {begin:,} to {end:,} fail their checksum")
            try:
                parts.append(decode(block))
            except ValueError as error:
                raise damaged(path, error) from None
            if len(parts[-1]) != counts[index]:
                raise damaged(path, f"bytes {begin:,} to {end:,} do not hold what its index says")
        return np.concatenate(parts)[start - starts[first] : stop - starts[first]]

    return read


def with_separators(file: TokenFile, places: np.ndarray, eos_id: int) -> TokenFile:
    """The file with an end-of-text id put in at each of `places`."""
    positions = places + np.arange(len(places))

    def read(start: int, stop: int) -> np.ndarray:
        before, through = np.searchsorted(positions, [start, stop]).tolist()
        first, last = start - before, stop - through
        stored = file.read(first, last) if first < last else np.empty(0)
        return np.insert(stored.astype(np.int64), places[before:through] - first, eos_id)

    checksum = digest(file.checksum, eos_id, hashlib.sha256(places.tobytes()).hexdigest())
    tokens, max_id = file.tokens + len(places), max(file.max_id, eos_id)
    return TokenFile(file.name, file.format, tokens, read, checksum, max_id)
