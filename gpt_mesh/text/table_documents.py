"""Documents from one column of a CSV or Parquet file."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator

from gpt_mesh.errors import InputError
from gpt_mesh.text.containers import Member, seekable
from gpt_mesh.text.decoding import decode, without_crlf
from gpt_mesh.text.reading import BrokenInput, Fragment, Reading

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20
_LONGEST_ROW = 1 << 25


def read_csv(member: Member, reading: Reading) -> Iterator[Fragment]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW))
    chunks = without_crlf(decode(member.stream, member.name, reading), member.name, reading)
    lines = _lines(chunks, member.name)
    top = list(itertools.islice(lines, _HEADER_WITHIN))
    if not "".join(top).strip():
        reading.tally.skip("empty files", member.name)
        return
    start, delimiter, names = _header(top, member, reading)
    for number, line in enumerate(top[:start], 1):
        if line.strip(_DELIMITERS + " \r\n"):
            reading.tally.skip("lines above a table's header", f"{member.name}, line {number}")
    column = names.index(reading.field(names) or "")
    # Spaces after the header's separators are a way of writing; otherwise they belong to the text.
    padded = f"{delimiter} " in top[start]
    body = itertools.chain(top[start + 1 :], lines)
    rows = csv.reader(body, delimiter=delimiter, skipinitialspace=padded, strict=True)
    while True:
        where = f"{member.name}, line {start + 2 + rows.line_num}"
        try:
            row = next(rows, None)
        except csv.Error as error:
            reading.broken_record(
                BrokenInput(where, f"the row is not valid CSV ({error}). Check its quotes.")
            )
            continue
        if row is None:
            return
        if not any(cell.strip() for cell in row) and (len(row) != len(names) or not row[column]):
            continue
        if len(row) < len(names) or any(cell.strip() for cell in row[len(names) :]):
            problem = f"the row has {len(row)} fields and the header {len(names)}."
            reading.broken_record(BrokenInput(where, f'{problem} Put quotes around text with "{delimiter}".'))
        else:
            yield from reading.document(row[column], where)


def _header(top: list[str], member: Member, reading: Reading) -> tuple[int, str, list[str]]:
    """The first line that names the text column: its index, its delimiter and its names."""
    delimiters = "\t" + _DELIMITERS if member.extension == ".tsv" else _DELIMITERS
    first: list[str] = []
    for index, line in enumerate(top):
        splits = [(next(csv.reader([line], delimiter=d, skipinitialspace=True), []), d) for d in delimiters]
        splits.sort(key=lambda split: -len(split[0]))
        for names, delimiter in splits:
            if reading.field(names) is not None and _are_titles(top[:index], delimiter, len(names)):
                if names.count(reading.field(names) or "") > 1:
                    raise BrokenInput(
                        member.name, f'two columns are named "{reading.field(names)}". Rename one.'
                    )
                while not names[-1].strip():
                    names.pop()
                return index, delimiter, names
        first = first or splits[0][0]
    raise reading.no_field(f"{member.name}, line 1", "column", first)


def _are_titles(lines: list[str], delimiter: str, columns: int) -> bool:
    """Whether these lines stand above a table, rather than being its first rows."""
    widths = [sum(bool(cell.strip()) for cell in row) for row in csv.reader(lines, delimiter=delimiter)]
    return not widths or widths[-1] == 0 or max(widths) < columns


def _lines(chunks: Iterable[str], name: str) -> Iterator[str]:
    rest = ""
    for chunk in chunks:
        rest += chunk
        if "\n" in chunk or "\r" in chunk:
            *whole, rest = io.StringIO(rest, newline="").readlines()
            yield from whole
        if len(rest) > _LONGEST_ROW:
            raise BrokenInput(name, f"a line is longer than {_LONGEST_ROW:,} characters. Use .txt or .jsonl.")
    yield from io.StringIO(rest, newline="")


def read_parquet(member: Member, reading: Reading) -> Iterator[Fragment]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError(
            f"{member.name}: Parquet needs pyarrow. Run: pip install 'gpt-mesh[parquet]'"
        ) from None
    with seekable(member.stream) as file:
        try:
            # A buffer keeps it from loading a row group whole, which may be gigabytes.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            key = reading.field(table.schema_arrow.names)
            if key is None:
                raise reading.no_field(member.name, "column", table.schema_arrow.names)
            batches = table.iter_batches(batch_size=64, columns=[key], use_threads=False)
            values = (value for batch in batches for value in batch.column(0).to_pylist())
            for row, value in enumerate(values, 1):
                yield from reading.document(value, f"{member.name}, row {row}")
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise BrokenInput(member.name, f"is not valid Parquet ({error}). Download it again.") from None
