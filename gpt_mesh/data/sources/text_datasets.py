"""Training straight from text: it is tokenized once, into the cache."""

import dataclasses
import os

import numpy as np

from gpt_mesh import files
from gpt_mesh.console import note
from gpt_mesh.data.cache import cache_path
from gpt_mesh.data.formats.token_file import in_memory
from gpt_mesh.data.prepare.options import TokenizeOptions
from gpt_mesh.data.prepare.tokenizing import identity, tokenize
from gpt_mesh.data.sources import examples
from gpt_mesh.data.sources.dataset import Dataset, LazyTokenizer
from gpt_mesh.data.sources.token_datasets import from_manifest
from gpt_mesh.documents.examples import holds_examples
from gpt_mesh.documents.inputs import TFDS, find_inputs
from gpt_mesh.documents.reading import ReadOptions, Tally
from gpt_mesh.documents.tfds import tfds_size
from gpt_mesh.errors import InputError

PYTHON_DOCS = "python-docs"
# A tenth is held out, but not more than an evaluation can use.
_HELD_OUT_FRACTION = 0.1
_HELD_OUT_BYTES = 4 << 20
_HELD_OUT_EXAMPLES = 2000


def python_docs(tokenizer: LazyTokenizer) -> Dataset:
    """English that comes with Python: the texts of its `help()`."""
    from pydoc_data.topics import topics

    encoder = tokenizer.get()
    texts = list(dict.fromkeys(text for _, text in sorted(topics.items())))
    opening = np.array(encoder.conventions.document_opening, np.int64)
    ids = np.concatenate(
        [part for ids in encoder.encode_batch(texts) for part in (opening, ids, [encoder.eos_id])]
    )
    cut = round(len(ids) * (1 - _HELD_OUT_FRACTION))
    train, held_out = in_memory(PYTHON_DOCS, ids[:cut]), in_memory(PYTHON_DOCS, ids[cut:])
    return Dataset(PYTHON_DOCS, [train], [held_out], tokenizer, len(texts))


def from_text(name: str, tokenizer: LazyTokenizer, hold_out: bool, reading: ReadOptions) -> Dataset:
    inputs = find_inputs([name], Tally())
    if any(source.size is None and not source.path.startswith(TFDS) for source in inputs):
        raise InputError(f"{name}: a run cannot read a pipe twice. Store it first with `gpt-mesh tokenize`.")
    if holds_examples(inputs, reading):
        return _from_examples(
            name, *examples.encode_records(name, inputs, tokenizer.get(), reading), tokenizer, hold_out
        )
    size = tfds_size(name) if name.startswith(TFDS) else sum(source.size or 0 for source in inputs)
    fraction = min(_HELD_OUT_FRACTION, _HELD_OUT_BYTES / max(size, 1)) if hold_out else 0.0
    opening = tokenizer.get().conventions.document_opening
    folder = cache_path(
        "text", tokenizer.get().fingerprint, fraction, reading, *map(identity, inputs), *opening
    )
    try:
        files.make_dirs(os.path.dirname(folder))
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror}). Change GPT_MESH_CACHE.") from None
    # Several processes of one run may get here together; one works and the others wait.
    manifest = tokenize(
        [name], folder, tokenizer.get(), TokenizeOptions(eval_fraction=fraction, reading=reading), wait=True
    )
    report = manifest.values["report"]
    for line in Tally(report["skipped"], report["converted"], report["first_seen"]).lines():
        note(f"{name}: {line}")
    dataset = from_manifest(name, manifest)
    for part in dataset.train, dataset.held_out:
        part[:] = [dataclasses.replace(file, name=name) for file in part]
    return dataclasses.replace(dataset, tokenizer=tokenizer)


def _from_examples(
    name: str, records: list[np.ndarray], format: str, tokenizer: LazyTokenizer, hold_out: bool
) -> Dataset:
    count, period = len(records), max(round(1 / _HELD_OUT_FRACTION), len(records) // _HELD_OUT_EXAMPLES)
    held_out = []
    if hold_out and count >= period:
        held_out = [examples.as_file(name, records[period - 1 :: period], format)]
        del records[period - 1 :: period]
    return Dataset(name, [examples.as_file(name, records, format)], held_out, tokenizer, count)
