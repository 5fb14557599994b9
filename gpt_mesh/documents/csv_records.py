"""Records from CSV and TSV files."""

import csv
import functools
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpt_mesh.config import limits
from gpt_mesh.documents.archives.containers import Member
from gpt_mesh.documents.decoding import decode, lines_of, without_crlf
from gpt_mesh.documents.reading import BrokenInput, Reading, Record, find_keys, missing_key

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20


class _Header(NamedTuple):
    line: int  # From 0.
    delimiter: str
    names: list[str]


class _Row(NamedTuple):
    lines: list[str]
    cells: list[str]  # Empty if its quotes are wrong.


def read_csv(member: Member, reading: Reading, keys: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_CHARACTERS))
    chunks = without_crlf(decode(member.stream, member.name, reading), member.name, reading)
    lines = lines_of(chunks, member.name, limits.ROW_CHARACTERS)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    if not "".join(top).strip():
        reading.tally.skip("empty files", member.name)
        return
    start, delimiter, names = _find_header(top, member, keys)
    for number, line in enumerate(top[:start], 1):
        if line.strip(_DELIMITERS + " \r\n"):
            reading.tally.skip("lines above a table's header", f"{member.name}, line {number}")
    wanted = find_keys(names, keys).values()
    # Spaces after the header's delimiters are padding; otherwise they belong to the text.
    parse = functools.partial(
        _rows, name=member.name, delimiter=delimiter, is_padded=f"{delimiter} " in top[start]
    )
    body, number = itertools.chain(top[start + 1 :], lines), start + 2
    may_be_unquoted = delimiter == "\t" and '"' not in top[start]
    rows = _tsv_rows(body, parse, len(names), member.name, reading) if may_be_unquoted else parse(body)
    for row in rows:
        where, number = f"{member.name}, line {number}", number + len(row.lines)
        values = dict(zip(names, row.cells, strict=False)) if _fits(row.cells, len(names)) else {}
        if any(map(values.get, wanted)) or (values and "".join(row.cells).strip()):
            yield Record(values, where)
        elif "".join(row.cells or row.lines).strip():
            problem = (
                f"has {len(row.cells)} fields and the header {len(names)}"
                if row.cells
                else "is not valid CSV"
            )
            fix = f'Put quotes around text with "{delimiter}", and double the quotes inside it.'
            reading.skip_or_raise(BrokenInput(where, f"the row {problem}. {fix}"))


def _rows(lines: Iterable[str], name: str, delimiter: str, is_padded: bool) -> Iterator[_Row]:
    taken: list[str] = []

    def recorded() -> Iterator[str]:
        length = 0
        for line in lines:
            length = len(line) + (length if taken else 0)
            if length > limits.ROW_CHARACTERS:  # With quotes, a row can go on for any number of lines.
                raise BrokenInput(
                    name, f"a row has over {limits.ROW_CHARACTERS:,} characters. Check its quotes."
                )
            taken.append(line)
            yield line

    reader = csv.reader(recorded(), delimiter=delimiter, skipinitialspace=is_padded, strict=True)
    while True:
        try:
            cells = next(reader, [])
        except csv.Error:
            cells = []
        if not taken:
            return
        yield _Row(taken, cells)
        taken = []


def _tsv_rows(
    lines: Iterator[str],
    parse: Callable[[Iterable[str]], Iterator[_Row]],
    width: int,
    name: str,
    reading: Reading,
) -> Iterator[_Row]:
    """From the first quotation mark on, the file is read twice: first to see whether its writer quotes cells."""
    for has_mark, some in itertools.groupby(lines, lambda line: '"' in line):
        if not has_mark:
            yield from parse(some)
            continue
        with tempfile.TemporaryFile("w+") as rest:
            rest.writelines(f"{json.dumps(line)}\n" for line in itertools.chain([next(some)], lines))
            rest.seek(0)
            if is_unquoted := _is_unquoted(parse(map(json.loads, rest)), width):
                reading.tally.convert("files from TSV without quoting", name)
            rest.seek(0)
            yield from map(_split, map(json.loads, rest)) if is_unquoted else parse(map(json.loads, rest))


def _is_unquoted(rows: Iterable[_Row], width: int) -> bool:
    """The sign is a row that is broken or spans lines, though each of its lines is a whole row without quoting.

    A row that is whole only with quoting, or has doubled marks inside its quotes, proves the opposite.
    """
    has_sign = False
    for row in rows:
        split, is_whole = list(map(_split, row.lines)), _fits(row.cells, width)
        is_plain = all(_fits(cells, width) and cells[0].strip() for _, cells in split if any(cells))
        if is_whole and row.cells != split[0].cells and (not is_plain or '""' in "".join(row.lines)):
            return False
        has_sign |= is_plain and ((len(split) > 1 and width > 1) if is_whole else any(split[0].cells))
    return has_sign


def _split(line: str) -> _Row:
    return _Row([line], line.rstrip("\r\n").split("\t"))


def _fits(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _find_header(top: list[str], member: Member, keys: Sequence[str]) -> _Header:
    """The first line that names a wanted column, and has only titles above it."""
    delimiters = "\t" + _DELIMITERS if member.extension == ".tsv" else _DELIMITERS
    first: list[str] = []
    for index, line in enumerate(top):
        splits = [
            _Header(index, d, next(csv.reader([line], delimiter=d, skipinitialspace=True)))
            for d in delimiters
        ]
        for header in sorted(splits, key=lambda split: -len(split.names)):
            names, above = header.names, csv.reader(top[:index], delimiter=header.delimiter)
            first = first or names
            if not (found := find_keys(names, keys)):
                continue
            widths = [sum(bool(cell.strip()) for cell in row) for row in above]
            if not widths or widths[-1] == 0 or max(widths) < len(names):
                if twice := [name for name in found.values() if names.count(name) > 1]:
                    raise BrokenInput(member.name, f'two columns are named "{twice[0]}". Rename one.')
                while not names[-1].strip():
                    names.pop()
                return header
    raise missing_key(f"{member.name}, line 1", "column", first, keys[0])
