"""Training straight from text: it is tokenized once, into the cache."""

import dataclasses

import numpy as np

from gpt_mesh.data.formats.token_file import in_memory
from gpt_mesh.data.prepare.split_names import SplitFiles, by_name
from gpt_mesh.data.prepare.tokenizing import tokenize_once
from gpt_mesh.data.sources.dataset import Dataset, LazyTokenizer
from gpt_mesh.data.sources.examples import encoded
from gpt_mesh.data.sources.splitting import HELD_OUT_FRACTION, Division, Split
from gpt_mesh.data.sources.token_datasets import from_manifest
from gpt_mesh.documents.examples import holds_examples
from gpt_mesh.documents.inputs import TFDS, Input, find_inputs
from gpt_mesh.documents.reading import ReadOptions, Tally
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer

PYTHON_DOCS = "python-docs"


def python_docs(tokenizer: LazyTokenizer) -> Dataset:
    """English that comes with Python: the texts of its `help()`."""
    from pydoc_data.topics import topics

    encoder = tokenizer.get()
    texts = list(dict.fromkeys(text for _, text in sorted(topics.items())))
    opening = np.array(encoder.conventions.document_opening, np.int64)
    ids = np.concatenate(
        [part for ids in encoder.encode_batch(texts) for part in (opening, ids, [encoder.eos_id])]
    )
    cut = round(len(ids) * (1 - HELD_OUT_FRACTION))
    train, held_out = in_memory(PYTHON_DOCS, ids[:cut]), in_memory(PYTHON_DOCS, ids[cut:])
    return Dataset(PYTHON_DOCS, [train], [held_out], tokenizer, len(texts))


def from_text(name: str, tokenizer: LazyTokenizer, split: Split, reading: ReadOptions) -> Dataset:
    inputs = find_inputs([name], tally := Tally())
    if any(source.size is None and not source.path.startswith(TFDS) for source in inputs):
        raise InputError(f"{name}: a run cannot read a pipe twice. Store it first with `gpt-mesh tokenize`.")
    parts = split.files(inputs)
    notes = [*tally.lines(), *split.notes(inputs)]
    if parts.held_out:
        split = dataclasses.replace(split, holds_out=False)
        if split.only_held_out:
            parts = SplitFiles(parts.held_out, [], [])
    read = _from_examples if holds_examples(parts.train, reading) else _from_documents
    dataset, division = read(name, parts.train, tokenizer.get(), split, reading)
    if division.is_limited and not dataset.held_out:
        notes.append("nothing is held out, since this run may have trained on any of it. Set eval_datasets.")
    if parts.held_out:
        own, _ = read(name, parts.held_out, tokenizer.get(), split, reading)
        dataset.held_out, dataset.texts = own.train, (dataset.texts[0], own.texts[0])
        dataset.documents, dataset.notes = (
            (dataset.documents or 0) + (own.documents or 0),
            dataset.notes + own.notes,
        )
    notes = [f"{name}: {line}" for line in (*notes, *dataset.notes)]
    return dataclasses.replace(dataset, tokenizer=tokenizer, notes=notes, split=division.mark)


def example_needs(name: str, tokenizer: Tokenizer, reading: ReadOptions) -> np.ndarray:
    """From the index of the records that `from_text` will find in the cache."""
    parts = by_name(find_inputs([name], Tally()))
    return np.concatenate([encoded(name, one, tokenizer, reading).needs for one in parts[:2] if one])


def _from_documents(
    name: str, inputs: list[Input], tokenizer: Tokenizer, split: Split, reading: ReadOptions
) -> tuple[Dataset, Division]:
    holdout, division = split.documents(inputs, tokenizer, reading)
    manifest = tokenize_once(name, inputs, tokenizer, reading, holdout)
    dataset, report = from_manifest(name, manifest), manifest.values["report"]
    for part in dataset.train, dataset.held_out:
        part[:] = [dataclasses.replace(file, name=name) for file in part]
    dataset.notes = Tally(report["skipped"], report["converted"], report["first_seen"]).lines()
    dataset.texts = ([] if holdout.fraction else inputs, [])
    return dataset, division


def _from_examples(
    name: str, inputs: list[Input], tokenizer: Tokenizer, split: Split, reading: ReadOptions
) -> tuple[Dataset, Division]:
    records = encoded(name, inputs, tokenizer, reading)
    is_held_out, division = split.records(records.keys)
    train, held_out = (
        [records.file(name, part)] if part.any() else [] for part in (~is_held_out, is_held_out)
    )
    return Dataset(name, [*train], [*held_out], None, len(records.keys), records.notes), division
