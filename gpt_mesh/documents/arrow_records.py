"""Records from Parquet and Arrow files."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any

from gpt_mesh.documents.archives.containers import Member
from gpt_mesh.documents.reading import BrokenInput, Reading, Record, find_keys, missing_key
from gpt_mesh.errors import InputError

_ROWS_AT_ONCE = 64
# What a row costs the budget beside its text, since billions of empty ones fit in a few bytes.
_BYTES_PER_ROW = 32


def read_parquet(
    member: Member, reading: Reading, keys: Sequence[str], in_full: int | None = None
) -> Iterator[Record]:
    """Columns other than `keys` take time to read, so only the first `in_full` rows have them, if that is given."""
    with _opened(member, "Parquet") as (pyarrow, file):
        # The buffer keeps it from loading a row group whole, which may be gigabytes.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        sizes: dict[str, int] = {}
        for chunk in (group.column(index) for group in groups for index in range(group.num_columns)):
            path = chunk.path_in_schema
            sizes[path] = max(sizes.get(path, 0), chunk.total_uncompressed_size)

        def rows(columns: list[str]) -> Iterator[dict[str, Any]]:
            # Each row may repeat a value as large as its whole column chunk, so large chunks get small batches.
            prefixes = tuple(f"{column}." for column in columns)
            largest = max([1, *(size for path, size in sizes.items() if f"{path}.".startswith(prefixes))])
            member.budget.check_bytes(largest)
            batch_size = min(_ROWS_AT_ONCE, member.budget.most_bytes // largest)
            for batch in table.iter_batches(batch_size, columns=columns, use_threads=False):
                member.budget.add_bytes(batch.nbytes + _BYTES_PER_ROW * batch.num_rows)
                yield from _rows(batch)

        wanted, others = _columns(table.schema_arrow, member, keys)
        beside = itertools.islice(rows(others), in_full) if others else iter(())
        for number, row in enumerate(rows(wanted), 1):
            yield Record(row | next(beside, {}), f"{member.name}, row {number}")


def read_arrow(
    member: Member, reading: Reading, keys: Sequence[str], in_full: int | None = None
) -> Iterator[Record]:
    """The stream format, which `datasets` writes, or the file format, which is also Feather's."""
    with _opened(member, "Arrow") as (pyarrow, file):
        file.seek(0)
        if member.head.startswith(b"ARROW1"):
            table = pyarrow.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:
            table = batches = pyarrow.ipc.open_stream(file)
        wanted, others = _columns(table.schema, member, keys)
        number = 0
        for batch in batches:
            member.budget.add_bytes(batch.get_total_buffer_size() + _BYTES_PER_ROW * batch.num_rows)
            batch.validate(full=True)  # pyarrow would follow a damaged offset out of its buffer.
            for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
                has_all = in_full is None or number < in_full
                for row in _rows(batch.select(wanted + others * has_all).slice(start, _ROWS_AT_ONCE)):
                    number += 1
                    yield Record(row, f"{member.name}, row {number}")


@contextlib.contextmanager
def _opened(member: Member, kind: str) -> Iterator[tuple[Any, IO[bytes]]]:
    try:
        import pyarrow.ipc
        import pyarrow.parquet
    except ImportError:
        raise InputError(f"{member.name}: needs pyarrow. Run: pip install 'gpt-mesh[parquet]'") from None
    with member.budget.seekable(member.stream) as file:
        try:
            yield pyarrow, file
        except InputError:
            raise
        except (pyarrow.ArrowException, ValueError, OverflowError, MemoryError, RecursionError) as error:
            problem = f"is not valid {kind} ({error!s:.200}). Download it again."
            raise BrokenInput(member.name, problem) from None


def _columns(schema: Any, member: Member, keys: Sequence[str]) -> tuple[list[str], list[str]]:
    """Those that are wanted, and the others that may hold text."""
    if not (wanted := list(dict.fromkeys(find_keys(schema.names, keys).values()))):
        raise missing_key(member.name, "column", schema.names, keys[0])
    if twice := [name for name in wanted if schema.names.count(name) > 1]:
        raise BrokenInput(member.name, f'two columns are named "{twice[0]}". Rename one.')
    texts = [
        field.name
        for field in schema
        if any(word in str(field.type) for word in ("string", "json", "struct"))
    ]
    return wanted, [name for name in texts if name not in wanted and schema.names.count(name) == 1]


def _rows(batch: Any) -> list[dict[str, Any]]:
    rows = batch.to_pylist()
    for field in batch.schema:
        if convert := _converter(field.type):
            for row in rows:
                row[field.name] = convert(row[field.name])
    return rows


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """What gives a value of this type as it was written, if pyarrow does not."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":
        return lambda text: text and json.loads(text)
    if types.is_struct(kind):
        # A struct has the fields of every row, as nulls: each call would get the arguments of all the others.
        fields = {field.name: _converter(field.type) or _same for field in kind}
        return lambda row: row and {key: fields[key](item) for key, item in row.items() if item is not None}
    if types.is_map(kind):
        of_item = _converter(kind.item_type) or _same
        return lambda items: None if items is None else {str(key): of_item(item) for key, item in items}
    if types.is_nested(kind) and hasattr(kind, "value_type") and (convert := _converter(kind.value_type)):
        return lambda items: items and list(map(convert, items))
    return None


def _same(value: Any) -> Any:
    return value
