"""Opening compressed files and archives, nested to any usual depth. Nothing is extracted by name."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple

import zstandard

from gpt_mesh.text.inputs import COMPRESSED, natural_order, wanted
from gpt_mesh.text.reading import BrokenInput, Fragment, Reading

_HEAD = 4096
_MAX_DEPTH = 8
_FAULTS = (
    OSError,
    EOFError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
    zstandard.ZstdError,
)


class Member(NamedTuple):
    """A plain file, out of whatever held it. `head` is a copy of the stream's first bytes."""

    name: str
    extension: str
    head: bytes
    stream: IO[bytes]


def read_members(
    stream: IO[bytes],
    name: str,
    reading: Reading,
    read: Callable[[Member, Reading], Iterator[Fragment]],
    depth: int = 0,
) -> Iterator[Fragment]:
    """Applies `read` to each plain file in the stream. Containers are told by content, not by name."""
    try:
        with reporting_faults(name):
            head, stream = _peek(stream)
            while (decompress := _decompressor(head)) and depth < _MAX_DEPTH:
                head, stream = _peek(decompress(stream), rewind=False)
                depth += 1
            if depth >= _MAX_DEPTH:
                raise BrokenInput(name, f"archives are nested more than {_MAX_DEPTH} deep. Unpack it first.")
            if entries := _archive(head):
                for inner, content in entries(stream, name, reading):
                    yield from read_members(content, f"{name}/{inner}", reading, read, depth + 1)
            else:
                yield from read(Member(name, _extension(name), head, stream), reading)
    except BrokenInput as error:
        reading.broken_file(error)
        yield Fragment("")  # Ends a document that the fault cut short.


def is_container(head: bytes) -> bool:
    return bool(_decompressor(head) or _archive(head))


@contextlib.contextmanager
def reporting_faults(name: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError) as error:
        raise BrokenInput(name, f"cannot be read ({error.strerror or error}).") from None
    except _FAULTS as error:
        raise BrokenInput(name, f"is cut short or damaged ({error}). Copy or download it again.") from None


@contextlib.contextmanager
def seekable(stream: IO[bytes]) -> Iterator[IO[bytes]]:
    """Zip and Parquet keep their index at the end, so a stream of either goes through a temporary file."""
    if stream.seekable():
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy


def _extension(name: str) -> str:
    suffixes = re.findall(r"\.[^./]+", name.lower().rpartition("/")[2])
    return next((suffix for suffix in reversed(suffixes) if suffix not in COMPRESSED), "")


def _peek(stream: IO[bytes], rewind: bool = True) -> tuple[bytes, IO[bytes]]:
    head = stream.read(_HEAD)
    if rewind and stream.seekable():
        stream.seek(-len(head), io.SEEK_CUR)
        return head, stream
    return head, _chunk_stream(_replay(head, stream))


def _replay(head: bytes, stream: IO[bytes]) -> Iterator[bytes]:
    yield head
    while chunk := stream.read(1 << 16):
        yield chunk


def _decompressor(head: bytes) -> Callable[[IO[bytes]], Any] | None:
    if head.startswith(b"\x1f\x8b\x08"):
        return gzip.open
    if head.startswith(b"\xfd7zXZ\x00"):
        return lzma.open
    if re.match(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", head):
        return bz2.open
    if re.match(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", head):
        return lambda stream: _chunk_stream(_zstd_chunks(stream))
    return None


def _zstd_chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Frame by frame, because the library's own reader takes a cut-off file for a whole one."""
    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
    frame = None
    while content := stream.read(2048):  # Little at a time: 2 kB can unpack to 64 MB.
        while content:
            frame = frame or decompressor.decompressobj()
            yield frame.decompress(content)
            content, frame = (frame.unused_data, None) if frame.eof else (b"", frame)
    if frame is not None:
        raise EOFError("it ends inside a frame")


_Entries = Iterator[tuple[str, IO[bytes]]]


def _archive(head: bytes) -> Callable[[IO[bytes], str, Reading], _Entries] | None:
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _zip_entries
    return _tar_entries if head[257:263] in (b"ustar\x00", b"ustar ") and b"\x00" in head[:257] else None


def _zip_entries(stream: IO[bytes], name: str, reading: Reading) -> _Entries:
    with seekable(stream) as file, zipfile.ZipFile(file) as archive:
        if "[Content_Types].xml" in archive.namelist():
            raise BrokenInput(name, "this is an Office document. Save it as text or CSV.")
        for entry in sorted(archive.infolist(), key=lambda entry: natural_order(entry.filename)):
            where = f"{name}/{entry.filename}"
            if entry.is_dir() or not wanted(entry.filename, where, reading.tally):
                continue
            try:
                content = archive.open(entry)
            except RuntimeError:
                reading.broken_file(
                    BrokenInput(where, "is encrypted or packed in a rare way. Unzip it first.")
                )
                continue
            with content:
                yield entry.filename, _chunk_stream(_replay(b"", content))


def _tar_entries(stream: IO[bytes], name: str, reading: Reading) -> _Entries:
    ended = False

    class StrictInfo(tarfile.TarInfo):
        """`tarfile` takes a damaged or missing header for the end of the archive."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal ended
            try:
                entry = super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                ended = ended or str(error) == "end of file header"
                if not ended or str(error) not in ("end of file header", "empty header"):
                    raise tarfile.ReadError(error) from None
                raise
            ended = False
            return entry

    with tarfile.open(fileobj=stream, mode="r|", tarinfo=StrictInfo, ignore_zeros=True) as archive:
        while entry := archive.next():
            archive.members.clear()  # type: ignore[attr-defined]  # It would remember millions of them.
            where = f"{name}/{entry.name}"
            if entry.isdir() or not wanted(entry.name, where, reading.tally):
                continue
            if entry.isfile() and (content := archive.extractfile(entry)):
                yield entry.name, _chunk_stream(_replay(b"", content))
            else:
                reading.tally.skip("links in archives", where)


def _chunk_stream(chunks: Iterator[bytes]) -> IO[bytes]:
    return io.BufferedReader(_Chunks(chunks), 1 << 16)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count
