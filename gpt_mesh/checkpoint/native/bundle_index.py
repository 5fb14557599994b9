"""A tensor bundle's index, without TensorFlow: writing and reading one, and checking the data against one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import google_crc32c

from gpt_mesh import files
from gpt_mesh.checkpoint.native import wire
from gpt_mesh.checkpoint.source import DamagedError, shape_of
from gpt_mesh.config import limits
from gpt_mesh.console import ProgressBar

# The fields of BundleHeaderProto and BundleEntryProto.
_SHARDS, _VERSION = 1, 3
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)
_FLOAT32 = 1
# By TensorFlow's numbers. A bundle cannot read slices of float16, so its bits are stored as int16.
_TYPES = {_FLOAT32: "float32", 14: "bfloat16", 5: "float16"}
_CHUNK_BYTES = 1 << 20


class Stored(NamedTuple):
    """A region of a tensor, and its place in a data file."""

    name: str
    shape: tuple[int, ...]
    region: tuple[slice, ...]
    offset: int
    size: int
    crc: int  # Masked, as it is stored.
    dtype: str = "float32"
    path: str = ""


def data_path(prefix: str, shard: int = 0, shards: int = 1) -> str:
    return f"{prefix}.data-{shard:05d}-of-{shards:05d}"


def index_of(pieces: Iterable[Stored]) -> bytes:
    """The index of a bundle that has one data file."""
    entries = {b"": wire.field(_SHARDS, 1) + wire.field(_VERSION, wire.field(1, 1))}
    for piece in pieces:
        name, sizes = piece.name.encode(), tuple(span.stop - span.start for span in piece.region)
        entry = _described(sizes) + wire.field(_OFFSET, piece.offset) + wire.field(_SIZE, piece.size)
        entry += wire.fixed_field(_CRC, piece.crc)
        if sizes == piece.shape:
            entries[name] = entry
            continue
        # A slice has an entry of its own, and is listed in that of the whole tensor.
        spans = [(span.start, span.stop - span.start) for span in piece.region]
        extents = b"".join(wire.field(1, wire.field(1, start) + wire.field(2, size)) for start, size in spans)
        entries[name] = entries.get(name, _described(piece.shape)) + wire.field(_SLICES, extents)
        entries[_slice_key(name, spans)] = entry
    return wire.table(entries)


def read(prefix: str) -> list[Stored]:
    """Every piece that the index lists."""
    index = files.read_limited(f"{prefix}.index", limits.DATASET_INDEX_BYTES)
    try:
        return list(_pieces(prefix, dict(wire.items_in(index))))
    except (ValueError, IndexError, KeyError, TypeError, OverflowError):
        raise DamagedError(f"{prefix}.index: is damaged; it is not a tensor bundle's index.") from None


def crc_of(content: bytes) -> int:
    return wire.masked(google_crc32c.value(content))


def damaged(pieces: list[Stored]) -> Iterator[Stored]:
    """Reads all pieces, and yields those that do not match their checksums, in the order of their files."""
    by_path: dict[str, list[Stored]] = defaultdict(list)
    for piece in sorted(pieces, key=lambda piece: piece.offset):
        by_path[piece.path].append(piece)
    with ProgressBar("checking", sum(piece.size for piece in pieces)) as progress:
        for path, inside in by_path.items():
            yield from _mismatches(path, inside, progress) if files.is_file(path) else inside


def verify(prefix: str) -> None:
    """Raises `DamagedError` unless all data matches its checksums."""
    for piece in damaged(read(prefix)):
        raise DamagedError(f"{piece.path}: is damaged; {piece.name} does not match its checksum.")


def _pieces(prefix: str, entries: dict[bytes, bytes]) -> Iterator[Stored]:
    (shards,) = wire.fields_in(entries.pop(b""))[_SHARDS]
    for key in [key for key in entries if key[0]]:  # A slice's key starts with a zero.
        whole = wire.fields_in(entries[key])
        shape = shape_of([wire.fields_in(dim)[1][0] for dim in wire.fields_in(whole[_SHAPE][0]).get(2, [])])
        for extents in whole.get(_SLICES, [None]):
            entry, spans = whole, [(0, size) for size in shape]
            if extents is not None:
                spans = [(x.get(1, [0])[0], x[2][0]) for x in map(wire.fields_in, wire.fields_in(extents)[1])]
                entry = wire.fields_in(entries.pop(_slice_key(key, spans)))
            shard, offset, size, crc = (int(entry.get(n, [0])[0]) for n in (_SHARD, _OFFSET, _SIZE, _CRC))
            region = tuple(slice(start, start + length) for start, length in spans)
            path = data_path(prefix, shard, shards)
            yield Stored(key.decode(), shape, region, offset, size, crc, _TYPES[whole[_DTYPE][0]], path)


def _mismatches(path: str, pieces: list[Stored], progress: ProgressBar) -> Iterator[Stored]:
    end, length = 0, files.size(path)
    with files.open_file(path) as file:
        for piece in pieces:
            if piece.offset < end or piece.offset + piece.size > length:
                yield piece
                continue
            end, crc = file.seek(piece.offset) + piece.size, 0
            for start in range(0, piece.size, _CHUNK_BYTES):
                crc = google_crc32c.extend(crc, file.read(min(_CHUNK_BYTES, piece.size - start)))
            if wire.masked(crc) != piece.crc:
                yield piece
            progress.advance(piece.size)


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
