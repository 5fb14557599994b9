"""A tensor bundle's index, without TensorFlow: writing one, and checking the data against one."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import google_crc32c

from gpt_mesh import files
from gpt_mesh.checkpoint.native import wire
from gpt_mesh.checkpoint.source import DamagedError
from gpt_mesh.config import limits
from gpt_mesh.console import ProgressBar

# The fields of BundleHeaderProto and BundleEntryProto.
_SHARDS, _VERSION = 1, 3
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)
_FLOAT32 = 1
_CHUNK_BYTES = 1 << 20


class Stored(NamedTuple):
    """A region of a float32 tensor, and its place in the data file."""

    name: str
    shape: tuple[int, ...]
    region: tuple[slice, ...]
    offset: int
    size: int
    crc: int


def data_path(prefix: str, shard: int = 0, shards: int = 1) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


def index_of(pieces: Iterable[Stored]) -> bytes:
    """The index of a bundle that has one data file."""
    entries = {b"": wire.field(_SHARDS, 1) + wire.field(_VERSION, wire.field(1, 1))}
    for piece in pieces:
        name, sizes = piece.name.encode(), tuple(span.stop - span.start for span in piece.region)
        entry = _described(sizes) + wire.field(_OFFSET, piece.offset) + wire.field(_SIZE, piece.size)
        entry += wire.fixed_field(_CRC, wire.masked(piece.crc))
        if sizes == piece.shape:
            entries[name] = entry
            continue
        # A slice has an entry of its own, and is listed in that of the whole tensor.
        spans = [(span.start, span.stop - span.start) for span in piece.region]
        extents = b"".join(wire.field(1, wire.field(1, start) + wire.field(2, size)) for start, size in spans)
        entries[name] = entries.get(name, _described(piece.shape)) + wire.field(_SLICES, extents)
        entries[_slice_key(name, spans)] = entry
    return wire.table(entries)


def verify(prefix: str) -> None:
    """Raises `DamagedError` unless all data matches its checksums."""
    shards: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    index = files.read_limited(f"{prefix}.index", limits.DATASET_INDEX_BYTES)
    try:
        header, *entries = map(wire.numbers_in, wire.values_in(index))
        for entry in entries:
            if entry.get(_SIZE):
                path = data_path(prefix, entry.get(_SHARD, 0), header[_SHARDS])
                shards[path].append((entry.get(_OFFSET, 0), entry[_SIZE], entry.get(_CRC, 0)))
    except (ValueError, IndexError, KeyError):
        raise DamagedError(f"{prefix}.index: is damaged; it is not a tensor bundle's index.") from None
    with ProgressBar("checking", sum(size for spans in shards.values() for _, size, _ in spans)) as progress:
        for path, spans in shards.items():
            if not (files.is_file(path) and _matches(path, sorted(spans), progress)):
                raise DamagedError(f"{path}: is damaged; a tensor does not match its checksum.")


def _matches(path: str, spans: list[tuple[int, int, int]], progress: ProgressBar) -> bool:
    end, length = 0, files.size(path)
    with files.open_file(path) as file:
        for offset, size, stored in spans:
            if offset < end or offset + size > length:
                return False
            end, crc = file.seek(offset) + size, 0
            for start in range(0, size, _CHUNK_BYTES):
                crc = google_crc32c.extend(crc, file.read(min(_CHUNK_BYTES, size - start)))
            if wire.masked(crc) != stored:
                return False
            progress.advance(size)
    return True


def _described(shape: tuple[int, ...]) -> bytes:
    dimensions = b"".join(wire.field(2, wire.field(1, size)) for size in shape)
    return wire.field(_DTYPE, _FLOAT32) + wire.field(_SHAPE, dimensions)


def _slice_key(name: bytes, spans: list[tuple[int, int]]) -> bytes:
    """In TensorFlow's OrderedCode: a zero, the name, the rank, and each start and length as a signed number."""
    key = b"\0" + name + b"\0\1" + bytes([1, len(spans)])
    for number in (number for span in spans for number in span):
        length = number.bit_length() // 7 + 1  # It opens with as many ones as it has bytes.
        key += (((1 << length) - 1) << 7 * length | number).to_bytes(length, "big")
    return key
