"""The encodings inside a tensor bundle's index: protocol buffers, in a LevelDB table without compression."""

import struct
from collections.abc import Iterable, Iterator
from typing import Any

import google_crc32c

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_HANDLES_BYTES = 40  # Of the footer, before the magic number.
_KEY_BYTES = 1024  # Keys share their beginnings, so a small file could stand for gigabytes of them.


def masked(crc: int) -> int:
    """A CRC-32C as it is stored."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def field(number: int, value: int | bytes) -> bytes:
    if isinstance(value, bytes):
        return _varint(number << 3 | 2) + _varint(len(value)) + value
    return _varint(number << 3) + _varint(value)


def fixed_field(number: int, value: int) -> bytes:
    return _varint(number << 3 | 5) + struct.pack("<I", value)


def fields_in(message: bytes) -> dict[int, list[Any]]:
    """A message's values by field: numbers, or bytes. Raises `ValueError` or `IndexError` for one that is malformed."""
    found: dict[int, list[Any]] = {}
    at = 0
    while at < len(message):
        value: Any
        tag, at = _read_varint(message, at)
        if tag & 7 == 5:
            value, at = int.from_bytes(message[at : at + 4], "little"), at + 4
        else:
            value, at = _read_varint(message, at)
        if tag & 7 == 2:
            value, at = message[at : at + value], at + value
        found.setdefault(tag >> 3, []).append(value)
    return found


def table(entries: dict[bytes, bytes]) -> bytes:
    content = bytearray()

    def append(pairs: Iterable[tuple[bytes, bytes]]) -> bytes:
        """Adds a block, and returns where it is. No key shares a prefix, so one restart point is enough."""
        block = b"".join(
            b"\0" + _varint(len(key)) + _varint(len(value)) + key + value for key, value in pairs
        )
        block += struct.pack("<II", 0, 1)
        handle = _varint(len(content)) + _varint(len(block))
        content.extend(block + b"\0" + struct.pack("<I", masked(google_crc32c.value(block + b"\0"))))
        return handle

    data = append(sorted(entries.items()))
    handles = append([]) + append([(max(entries), data)])
    return bytes(content) + handles.ljust(_HANDLES_BYTES, b"\0") + _MAGIC


def items_in(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A table's keys and values. Raises like `fields_in`."""
    if not content.endswith(_MAGIC):
        raise ValueError("not a table")
    (_, _, start, size), _ = _read_varints(content[-_HANDLES_BYTES - len(_MAGIC) :], 0, 4)
    end = 0
    for _, handle in _block_items(content, start, size):
        (start, size), _ = _read_varints(handle, 0, 2)
        if start < end:
            raise ValueError("blocks overlap")
        end = start + size
        yield from _block_items(content, start, size)


def _block_items(content: bytes, start: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    if content[start + size]:
        raise ValueError("a block is compressed")
    block, at, key = content[start : start + size], 0, b""
    restarts = int.from_bytes(block[-4:], "little")
    while at < size - 4 * (restarts + 1):
        (shared, own, value_size), at = _read_varints(block, at, 3)
        if shared + own > _KEY_BYTES:
            raise ValueError("a key is too long")
        key, at = key[:shared] + block[at : at + own], at + own + value_size
        yield key, block[at - value_size : at]


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


def _read_varint(content: bytes, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        byte, at = content[at], at + 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            break
    return value, at


def _read_varints(content: bytes, at: int, count: int) -> tuple[list[int], int]:
    values = [0] * count
    for index in range(count):
        values[index], at = _read_varint(content, at)
    return values, at
