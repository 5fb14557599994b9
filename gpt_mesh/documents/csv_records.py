"""Records from CSV and TSV files."""

import csv
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpt_mesh.config import limits
from gpt_mesh.documents.archives.containers import Member
from gpt_mesh.documents.decoding import decode, lines_of, without_crlf
from gpt_mesh.documents.reading import BrokenInput, Reading, Record, find_keys, missing_key

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20
_ROWS_JUDGED_TOGETHER = 1000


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
    rows = _rows(
        itertools.chain(top[start + 1 :], lines), member.name, delimiter, f"{delimiter} " in top[start]
    )
    number = start + 2
    if delimiter == "\t" and '"' not in top[start]:
        rows = _unquoted_tsv(rows, len(names), member.name, reading)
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


def _unquoted_tsv(rows: Iterator[_Row], width: int, name: str, reading: Reading) -> Iterator[_Row]:
    """Reads quotation marks as text if the rows show that the file's writer quotes no cells.

    The sign is a row that is broken or spans lines, though each of its lines is a whole row without quoting.
    A row that is whole only with quoting, or has doubled marks inside its quotes, proves the opposite.
    """
    is_quoted = is_unquoted = False
    while batch := list(itertools.islice(rows, _ROWS_JUDGED_TOGETHER)):
        plain = [[_Row([line], line.rstrip("\r\n").split("\t")) for line in row.lines] for row in batch]
        for row, split in zip(batch, plain, strict=True):
            is_whole = _fits(row.cells, width)
            is_plain = all(_fits(cells, width) and cells[0].strip() for _, cells in split if any(cells))
            if is_whole and row.cells != split[0].cells and (not is_plain or '""' in "".join(row.lines)):
                is_quoted = True
            elif is_plain and ((len(split) > 1 and width > 1) if is_whole else any(split[0].cells)):
                is_unquoted = True
        yield from itertools.chain(*plain) if is_unquoted and not is_quoted else batch
    if is_unquoted and not is_quoted:
        reading.tally.convert("files from TSV without quoting", name)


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
