"""The documents of any input, as a stream of fragments."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator

from gpt_mesh.documents.archives.containers import Member, read_members
from gpt_mesh.documents.arrow_records import read_arrow, read_parquet
from gpt_mesh.documents.conversations import are_messages
from gpt_mesh.documents.csv_records import read_csv
from gpt_mesh.documents.decoding import decode, without_crlf
from gpt_mesh.documents.inputs import BOOKKEEPING, FORMATS, OF_DATASETS, SOURCE_CODE, TFDS
from gpt_mesh.documents.json_records import read_json
from gpt_mesh.documents.reading import (
    INVALID_TEXT,
    OR_NAME_ENCODING,
    BrokenInput,
    Fragment,
    Reading,
    Record,
    find_keys,
    invalid_at,
    quoted,
)
from gpt_mesh.documents.tfds import read_tfds

# Each takes a file, the `Reading` and the keys that are wanted, and yields a `Record` for each row.
RECORD_READERS: dict[str, Callable[..., Iterator[Record]]] = {
    "json": read_json,
    "csv": read_csv,
    "parquet": read_parquet,
    "arrow": read_arrow,
}
_RECORDS_LOOKED_AT = 64
# Two words, or a script that has no spaces. Ids, dates and addresses have neither.
_PROSE = re.compile(r"[^\W\d]\W? [^\W\d]|[\u0e00-\u0eff\u3040-\u9fff]{2}")


def read_documents(path: str, reading: Reading) -> Iterator[Fragment]:
    is_tfds, separator = path.startswith(TFDS), reading.options.split_on
    fragments = read_tfds(path, reading) if is_tfds else read_members(path, reading, _read_member)
    return fragments if separator is None else _split(fragments, separator)


def format_of(member: Member) -> str:
    """By extension. Where there is none to go by, as on standard input, by content."""
    if member.extension in FORMATS or SOURCE_CODE.search(member.extension):
        return FORMATS.get(member.extension, "text")
    if member.head.startswith(b"PAR1\x15"):
        return "parquet"
    if member.head.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    start = member.head.decode(json.detect_encoding(member.head), "replace").lstrip()
    if not "".join(start[:200].split()).startswith(('{"', '[{"')):
        return "text"
    try:
        json.JSONDecoder().raw_decode(start)
    except json.JSONDecodeError as error:  # The head may end inside the first record.
        return "json" if error.msg.startswith("Unterminated") or error.pos >= len(start) - 16 else "text"
    except RecursionError:
        pass  # The JSON reader names this fault.
    return "json"


def is_bookkeeping(member: Member) -> bool:
    """Whether the library `datasets` wrote this beside its records. For what a glob or an archive brings."""
    name = os.path.basename(member.name)
    return bool(OF_DATASETS.fullmatch(name)) or (name == "state.json" and b'"_data_files"' in member.head)


def _read_records(member: Member, kind: str, reading: Reading) -> Iterator[Fragment]:
    """Also names the other columns of prose in the first records, such as a title, which are not read."""
    keys, is_named = [reading.options.text_key], False
    sample = {"in_full": _RECORDS_LOOKED_AT} if kind in ("parquet", "arrow") else {}
    for index, record in enumerate(RECORD_READERS[kind](member, reading, keys, **sample)):
        if index < _RECORDS_LOOKED_AT and not is_named and isinstance(record.value, dict):
            texts = find_keys(record.value, keys).values()
            others = [name for name, value in record.value.items() if name not in texts and _is_prose(value)]
            if is_named := bool(texts and others):
                reading.tally.skip(f"other columns ({quoted(others)}) of files", member.name)
        yield from reading.document(record)


def _is_prose(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return are_messages(value) or (isinstance(first, str) and bool(_PROSE.search(first, 0, 1000)))


def _read_member(member: Member, reading: Reading) -> Iterator[Fragment]:
    if is_bookkeeping(member):
        reading.tally.skip(BOOKKEEPING, member.name)
        return
    if (kind := format_of(member)) in RECORD_READERS:
        yield from _read_records(member, kind, reading)
        return
    if not member.head:
        reading.tally.skip("empty files", member.name)
    line, nul_run = 1, "\0" * (min(512, len(member.head)) or 1)
    for text in without_crlf(decode(member.stream, member.name, reading), member.name, reading):
        if (index := invalid_at(text)) is not None:
            line += text.count("\n", 0, index)
            raise BrokenInput(f"{member.name}, line {line}", INVALID_TEXT)
        if nul_run in text and not reading.options.encoding:
            problem = f"has a run of NUL bytes. Copy it again{OR_NAME_ENCODING} to keep them."
            raise BrokenInput(member.name, problem)
        line += text.count("\n")
        yield Fragment(text, ends_document=False)
    yield Fragment("")


def _split(fragments: Iterable[Fragment], separator: str) -> Iterator[Fragment]:
    held = ""
    for fragment in fragments:
        *whole, rest = (held + fragment.text).split(separator)
        yield from map(Fragment, whole)
        # The end of a fragment may be the start of a separator.
        safe = len(rest) if fragment.ends_document else max(0, len(rest) - len(separator) + 1)
        held = rest[safe:]
        yield Fragment(rest[:safe], fragment.ends_document)
