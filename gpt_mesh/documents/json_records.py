"""Records from JSON Lines, and from JSON that is an array or is spread over lines."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal

import ijson

from gpt_mesh.config import limits
from gpt_mesh.documents.archives.containers import Member
from gpt_mesh.documents.decoding import decode, lines_of
from gpt_mesh.documents.reading import BrokenInput, Reading, Record, find_keys

_DECODER = json.JSONDecoder(
    strict=False,
    # `int` refuses long ones.
    parse_int=lambda digits: int(digits) if len(digits) < 4000 else Decimal(digits),
)
# ijson's C parser would turn half of a surrogate pair into another character, without a word.
_IJSON = ijson.get_backend("python")
_SPANS_LINES = re.compile(r'\s*(\[\s*[{"\]]|\{[^\r\n]*(\[[ \t]*[\r\n]|[\r\n]\s*["},]))')
# Commas mean nothing between records, nor do the byte-order marks that `cat` leaves.
_VALUE_START = re.compile(r"[^\s,\ufeff]")
# What Python and people write, and ijson refuses. Neither pattern can match inside a string.
_NOT_A_NUMBER = re.compile(r'("(?<=\w"): ?|\n[ \t]*)(?:NaN|-?Infinity)')
_TRAILING_COMMA = re.compile(r",(?=[ \t]*[\r\n]\s*[\]}])")


def read_json(member: Member, reading: Reading, keys: Sequence[str]) -> Iterator[Record]:
    chunks = decode(member.stream, member.name, reading)
    head = next(chunks)
    read = _from_stream if _SPANS_LINES.match(head) else _from_lines
    for index, record in enumerate(read(itertools.chain([head], chunks), member.name, reading)):
        if not isinstance(record.value, dict | str):
            reading.skip_or_raise(_invalid(record.where, "Expecting an object"))
        elif not index and isinstance(record.value, dict) and _holds_columns(record.value, keys):
            problem = "holds a table as one list for each column. Save it with one object for each row."
            raise BrokenInput(record.where, problem)
        else:
            yield record


def _from_lines(chunks: Iterable[str], name: str, reading: Reading) -> Iterator[Record]:
    for number, line in enumerate(lines_of(chunks, name, limits.JSON_LINE_CHARACTERS), 1):
        where, values, end = f"{name}, line {number}", [], 0
        try:
            while start := _VALUE_START.search(line, end):
                value, end = _DECODER.raw_decode(line, start.start())
                values.append(value)
        except (json.JSONDecodeError, RecursionError) as error:
            reading.skip_or_raise(_invalid(where, getattr(error, "msg", "Nested too deeply")))
        else:
            yield from (Record(value, where) for value in values)


def _from_stream(chunks: Iterable[str], name: str, reading: Reading) -> Iterator[Record]:
    """The items of each top-level array, and each other top-level value."""
    builder, number, depth, in_array = ijson.ObjectBuilder(), 1, 0, False
    try:
        for event, value in _IJSON.basic_parse(ijson.from_iter(_standard(chunks)), multiple_values=True):
            if not depth and event == ("end_array" if in_array else "start_array"):
                in_array = not in_array
                continue
            builder.event(event, value)
            depth += event.startswith("start_") - event.startswith("end_")
            if depth > limits.JSON_DEPTH:
                raise ValueError("Nested too deeply")
            if not depth:
                yield Record(builder.value, f"{name}, record {number}")
                builder, number = ijson.ObjectBuilder(), number + 1
    except BrokenInput:
        raise
    except (ijson.JSONError, ValueError) as error:
        raise _invalid(f"{name}, record {number}", str(error)) from None


def _standard(chunks: Iterable[str]) -> Iterator[bytes]:
    """The text as standard JSON. It is cut before commas, so that no match spans two parts."""
    rest = ""
    for chunk in itertools.chain(filter(None, chunks), [""]):
        text = rest + chunk
        cut = max(0, text.rfind(",")) if chunk else len(text)
        text, rest = text[:cut], text[cut:]
        if text:
            yield _TRAILING_COMMA.sub("", _NOT_A_NUMBER.sub(r"\1null", text)).encode(errors="surrogateescape")


def _holds_columns(record: dict, keys: Sequence[str]) -> bool:
    """Whether this is a table by columns, whose list of texts would pass for one document's paragraphs."""
    lengths = {len(value) if isinstance(value, list) else 0 for value in record.values()}
    is_even = len(record) > 1 and len(lengths) == 1 and min(lengths) > 1
    # A list of objects is one conversation's messages.
    return is_even and any(not isinstance(record[name][0], dict) for name in find_keys(record, keys).values())


def _invalid(where: str, problem: str) -> BrokenInput:
    problem = problem.removesuffix(" starting at").removesuffix(" at")
    return BrokenInput(where, f"the record is not valid JSON ({problem:.100}). Repair it.")
