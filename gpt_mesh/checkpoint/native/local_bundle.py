"""Writing a large float32 state to a local disk, sooner than TensorFlow does.

Filling the page cache keeps a core busy, and writing past it keeps the disk busy. Writers of both kinds take
pieces from one queue, so each does the share that it is fast enough for.
"""

import contextlib
import errno
import mmap
import os
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np

from gpt_mesh.checkpoint.native import bundle_index, wire

_BUFFER_BYTES = 4 << 20
_BLOCK_BYTES = 4096  # What is written past the cache comes in whole blocks.
_DIRECT = getattr(os, "O_DIRECT", 0)


class Piece(NamedTuple):
    name: str
    shape: tuple[int, ...]  # Of the whole tensor.
    region: tuple[slice, ...]
    value: Any


def write(pieces: deque[Piece], prefix: str, is_direct: bool) -> None:
    """Takes pieces until none is left, and makes a bundle of those that it got."""
    stored, offset, path = [], 0, bundle_index.data_path(prefix)
    with open(path, "xb", buffering=0) as file:
        sink = _Direct(file.fileno()) if is_direct and _DIRECT else _Cached(file.fileno())
        for name, shape, region, value in _taken(pieces):
            content, crc = np.asarray(memoryview(value)).reshape(-1).view(np.uint8), 0
            for start in range(0, len(content), _BUFFER_BYTES):
                chunk = content[start : start + _BUFFER_BYTES]
                sink.write(chunk)
                crc = google_crc32c.extend(crc, chunk)
            stored.append(bundle_index.Stored(name, shape, region, offset, len(content), wire.masked(crc)))
            offset += len(content)
        sink.flush()
        file.truncate(offset)
    if not stored:
        os.remove(path)
        return
    with open(f"{prefix}.index", "xb") as index:
        index.write(bundle_index.index_of(stored))


def _taken(pieces: deque[Piece]) -> Iterator[Piece]:
    with contextlib.suppress(IndexError):
        while True:
            yield pieces.popleft()


class _Cached:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def write(self, content: np.ndarray) -> None:
        while len(content):
            content = content[self._write_some(content) :]

    def flush(self) -> None:
        """Nothing is held back."""

    def _write_some(self, content: np.ndarray) -> int:
        return os.write(self._descriptor, content.data)


class _Direct(_Cached):
    """Goes past the page cache where the file system lets it. The last block is padded."""

    def __init__(self, descriptor: int) -> None:
        super().__init__(descriptor)
        self._buffer, self._used = np.frombuffer(mmap.mmap(-1, _BUFFER_BYTES), np.uint8), 0  # It is aligned.
        with contextlib.suppress(OSError):
            self._set_flags(_DIRECT)

    def write(self, content: np.ndarray) -> None:
        while count := min(len(content), _BUFFER_BYTES - self._used):
            self._buffer[self._used : self._used + count] = content[:count]
            content, self._used = content[count:], self._used + count
            if self._used == _BUFFER_BYTES:
                self.flush()

    def flush(self) -> None:
        super().write(self._buffer[: self._used + -self._used % _BLOCK_BYTES])
        self._used = 0

    def _write_some(self, content: np.ndarray) -> int:
        try:
            return super()._write_some(content)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
        self._set_flags(0)  # The file system wants larger blocks, or none of this.
        return super()._write_some(content)

    def _set_flags(self, flags: int) -> None:
        import fcntl  # Windows has neither this nor O_DIRECT.

        fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags)
