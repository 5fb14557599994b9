"""Packing corpus files, and reading their documents."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import zstandard

from gpt_mesh.config.run import DataSettings
from gpt_mesh.documents.documents import read_documents
from gpt_mesh.documents.examples import holds_examples, read_examples
from gpt_mesh.documents.inputs import find_inputs
from gpt_mesh.documents.reading import Reading, ReadOptions, Tally

COMPRESSORS = {"gz": gzip.compress, "xz": lzma.compress, "bz2": bz2.compress, "zst": zstandard.compress}


def read(*names, **options):
    reading = Reading(ReadOptions(**options))
    documents = [""]
    for source in find_inputs([str(name) for name in names], reading.tally):
        for text, ends_document in read_documents(source.path, reading):
            documents[-1] += text
            if ends_document and documents[-1]:
                documents.append("")
    return documents[:-1], reading.tally


def tar(members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def zipped(members, method=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(**columns):
    buffer = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table(columns), buffer)
    return buffer.getvalue()


def arrow(table, writer=pyarrow.ipc.new_stream):
    buffer = io.BytesIO()
    with writer(buffer, table.schema) as file:
        file.write_table(table)
    return buffer.getvalue()


RECORD_FILES = ["a.jsonl", "a.json", "a.csv", "a.tsv", "a.parquet", "a.arrow", "a.zip"]


def records_as(name, records):
    """A file's bytes. A table has the columns of all the records, and text tables hold lists as JSON."""
    kind, names = name.partition(".")[2], list(dict.fromkeys(key for record in records for key in record))
    columns = {key: [record.get(key) for record in records] for key in names}
    if kind == "zip":
        return zipped({"README.md": "# Notes", "data/a.jsonl": records_as("a.jsonl", records)})
    if kind in ("parquet", "arrow"):
        return parquet(**columns) if kind == "parquet" else arrow(pyarrow.table(columns))
    if kind in ("json", "jsonl"):
        return (
            json.dumps(records, indent=1) if kind == "json" else "\n".join(map(json.dumps, records))
        ).encode()
    writer = csv.writer(text := io.StringIO(), "excel" if kind == "csv" else "excel-tab", lineterminator="\n")
    for row in [names, *zip(*columns.values(), strict=True)]:
        writer.writerow([json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row])
    return text.getvalue().encode()


def examples(*names, **columns):
    """What a run reads, and the lines of its report."""
    reading = Reading(ReadOptions.of(DataSettings(columns=columns)))
    inputs = find_inputs([str(name) for name in names], Tally())
    assert holds_examples(inputs, reading.options)
    return [example for example, _ in read_examples(inputs, reading)], reading.tally.lines()
