"""What a user should hear about a run's data: examples that are cut, and records that are on both sides."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from gpt_mesh.config.objective import EXAMPLES
from gpt_mesh.data.cache import cached
from gpt_mesh.data.formats.examples import ExampleFile
from gpt_mesh.data.formats.token_file import TokenFile
from gpt_mesh.data.records import lengths_of
from gpt_mesh.data.sources.dataset import Dataset
from gpt_mesh.documents.documents import read_documents
from gpt_mesh.documents.inputs import Input
from gpt_mesh.documents.reading import Reading, ReadOptions

_MOST_COMPARED_BYTES = 1 << 28  # Documents are read once more to compare them.


def cut_examples(
    train: Sequence[Dataset], evaluated: Sequence[Dataset], n_ctx: int, kind: str
) -> Iterator[str]:
    used = [*(one.train for one in train), *(one.held_out or one.train for one in evaluated)]
    files = _of_examples([file for part in used for file in part])
    for name in dict.fromkeys(file.name for file in files):
        needs = np.concatenate([file.needs for file in files if file.name == name])
        fate = "All of each answer is learned, with only the end of what precedes it"
        if kind != EXAMPLES:
            needs, fate = lengths_of(needs, kind), "They are left out"
        if count := int((needs > n_ctx).sum()):
            yield (
                f"{name}: {count:,} of {len(needs):,} {kind} are longer than n_ctx = {n_ctx}. {fate}. "
                f"n_ctx={needs.max()} fits them all."
            )


def shared_records(
    train: Sequence[Dataset], evaluated: Sequence[Dataset], reading: ReadOptions
) -> Iterator[str]:
    examples = [file.keys for one in train for file in _of_examples(one.train)]
    for dataset in evaluated if train else []:
        held = [file.keys for file in _of_examples(dataset.held_out or dataset.train)]
        trained, texts = examples, dataset.texts[1 if dataset.held_out else 0]
        if texts and (compared := [one.texts[0] for one in train if one.texts[0]]):
            sizes = [source.size or np.inf for inputs in (texts, *compared) for source in inputs]
            if sum(sizes) <= _MOST_COMPARED_BYTES:
                held, trained = [_keys(texts, reading)], [_keys(inputs, reading) for inputs in compared]
        if held and trained and (count := int(np.isin(held[0], np.concatenate(trained)).sum())):
            yield (
                f"{dataset.name}: {count:,} of its {len(held[0]):,} held-out records are also trained on, "
                "so the held-out loss looks better than it is."
            )


def _of_examples(files: Sequence[TokenFile]) -> list[ExampleFile]:
    return [file for file in dict.fromkeys(files) if isinstance(file, ExampleFile)]


def _keys(inputs: list[Input], options: ReadOptions) -> np.ndarray:
    def hashes() -> Iterator[int]:
        checksum, length = hashlib.sha256(), 0
        for source in inputs:
            for text, ends_document in read_documents(source.path, Reading(options)):
                checksum.update(text.encode())
                length += len(text)
                if ends_document and length:
                    yield int.from_bytes(checksum.digest()[:8], "big")
                    checksum, length = hashlib.sha256(), 0

    return cached("keys", inputs, lambda: {"keys": np.fromiter(hashes(), np.uint64)}, options)["keys"]
