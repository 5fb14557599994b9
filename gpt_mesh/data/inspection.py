"""Looking inside a dataset. Every id is read, so this also checks every checksum."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gpt_mesh.config.objective import PREFERENCES
from gpt_mesh.console import ProgressBar, note
from gpt_mesh.data import remarks
from gpt_mesh.data.formats.examples import ExampleFile
from gpt_mesh.data.formats.token_file import TokenFile
from gpt_mesh.data.records import lengths_of
from gpt_mesh.data.sources import lookup
from gpt_mesh.data.sources.dataset import Dataset, LazyTokenizer
from gpt_mesh.data.sources.splitting import Split
from gpt_mesh.documents.reading import AS_DETECTED, ReadOptions
from gpt_mesh.tokenizer import Tokenizer

_ASSUMED = LazyTokenizer.named("gpt2")


def describe_data(
    path: str, tokenizer: LazyTokenizer | None = None, reading: ReadOptions = AS_DETECTED
) -> dict[str, Any]:
    """Counts for anything that `datasets` can name, split as a new run would split it.

    Data that names no tokenizer gets `tokenizer`, or GPT-2's.
    """
    tokenizer = tokenizer or _ASSUMED
    dataset = lookup.open_dataset(str(path), tokenizer, Split(True), reading)
    for line in (
        *dataset.notes,
        *remarks.shared_records([dataset], [dataset] * bool(dataset.held_out), reading),
    ):
        note(line)
    token_files, eos_id = [*dataset.train, *dataset.held_out], (dataset.tokenizer or tokenizer).eos_id()
    train, held_out = (sum(file.tokens for file in part) for part in (dataset.train, dataset.held_out))
    documents = max_id = 0
    with ProgressBar("checking", train + held_out, unit=" tokens") as progress:
        for part in dataset.train, dataset.held_out:
            after_eos = True
            for ids in _chunks(part):
                is_eos = ids == eos_id
                documents += int((np.append(after_eos, is_eos[:-1]) & ~is_eos).sum())
                max_id, after_eos = max(max_id, int(ids.max())), is_eos[-1]
                progress.advance(len(ids))
    return {
        "documents": documents if dataset.documents is None else dataset.documents,
        "tokens": train + held_out,
        "train_tokens": train,
        "eval_tokens": held_out,
        "format": ", ".join(dict.fromkeys(file.format for file in token_files)),
        "files": sum(not isinstance(file, ExampleFile) for file in token_files),
        "max_id": max_id,
        "eos_id": eos_id,
        "tokenizer": dataset.tokenizer.get().name if dataset.tokenizer else None,
        **_examples(dataset, reading.records),
    }


def _examples(dataset: Dataset, kind: str) -> dict[str, Any]:
    """For pairs and conversations: their lengths, and the first record in stretches that count or do not."""
    files = [file for file in (*dataset.train, *dataset.held_out) if isinstance(file, ExampleFile)]
    if not (dataset.tokenizer and files):
        return {}
    # With a validation file there are two first records, of which the training file's is shown.
    file, tokenizer = next(file for file in files if file.first_record), dataset.tokenizer.get()
    first, needs = file.read_counted(0, file.first_record), np.concatenate([file.needs for file in files])
    shown = {"example": _stretches(*first, tokenizer)}
    if kind == PREFERENCES:
        needs, second, prompt = lengths_of(needs, kind), int(file.starts[1]), np.argmax(first[1])
        sides = {"example": np.r_[:second], "rejected": np.r_[:prompt, second + 1 : file.first_record]}
        shown = {key: _stretches(first[0][at], first[1][at], tokenizer) for key, at in sides.items()}
    lengths = np.percentile(needs, [0, 50, 99, 100], method="inverted_cdf").tolist()
    return {
        "counted_tokens": sum(file.counted for file in files),
        "train_records": sum(len(file.keys) for file in files[:1]),
        "eval_records": sum(len(file.keys) for file in files[1:]),
        **dict(zip(["min_length", "median_length", "p99_length", "max_length"], lengths, strict=True)),
        **shown,
    }


def _stretches(ids: np.ndarray, counts: np.ndarray, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    stretches = []
    for part in np.split(np.arange(len(ids)), np.flatnonzero(np.diff(counts)) + 1):
        decode = tokenizer.decode_continuation if part[0] else tokenizer.decode
        stretches.append(
            {"text": decode(ids[part]), "ids": ids[part].tolist(), "counted": bool(counts[part[0]])}
        )
    return stretches


def iter_ids(
    path: str, tokenizer: LazyTokenizer | None = None, reading: ReadOptions = AS_DETECTED
) -> Iterator[np.ndarray]:
    """Every id in order. Of data that comes in splits, the training part and then the held-out part."""
    dataset = lookup.open_dataset(str(path), tokenizer or _ASSUMED, Split(False), reading)
    return _chunks([*dataset.train, *dataset.held_out])


def _chunks(token_files: list[TokenFile]) -> Iterator[np.ndarray]:
    return (ids.astype(np.int64) for file in token_files for ids in file.chunks())
