"""Fine-tuning data as ids: pairs and conversations, of which only the answers are learned."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpt_mesh.console import ProgressBar, note
from gpt_mesh.data.batches import FIRST, plain_ids
from gpt_mesh.data.cache import cached
from gpt_mesh.data.formats.token_file import TokenFile
from gpt_mesh.documents.examples import read_examples
from gpt_mesh.documents.inputs import Input
from gpt_mesh.documents.reading import BrokenInput, Reading, ReadOptions
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.examples import encode_examples, encoding_key

PAIRS, CONVERSATIONS = "prompts and completions", "conversations"


def encode_records(
    name: str, sources: Sequence[Input], tokenizer: Tokenizer, options: ReadOptions
) -> tuple[list[np.ndarray], str]:
    """Each record's ids, with `~id` for those that do not count, and the data's format."""
    try:
        stored = cached(
            "examples",
            sources,
            lambda: _encode(name, sources, tokenizer, options),
            *(options, options.columns, *encoding_key(tokenizer)),
        )
    except BrokenInput as error:
        problem = error.problem.replace("name its encoding with --encoding", "save it as UTF-8")
        raise InputError(f"{error.where}: {problem}") from None
    for line in stored["notes"].tolist():
        note(f"{name}: {line}")
    return np.split(stored["ids"], stored["ends"][:-1]), str(stored["format"])


def as_file(name: str, records: list[np.ndarray], format: str) -> TokenFile:
    ids = np.concatenate(records, dtype="<i4")
    checksum, max_id = hashlib.sha256(ids.data).hexdigest(), int(plain_ids(ids).max())
    return TokenFile(name, format, len(ids), lambda start, stop: ids[start:stop], checksum, max_id, records)


def _encode(
    name: str, sources: Sequence[Input], tokenizer: Tokenizer, options: ReadOptions
) -> dict[str, Any]:
    records, reading, format = [], Reading(options), PAIRS
    with ProgressBar("tokenizing", sum(source.size or 0 for source in sources)) as progress:
        for record in encode_examples(read_examples(sources, reading), tokenizer, reading.tally):
            format = CONVERSATIONS if record.is_chat else format
            if not tokenizer.conventions.legacy_pairs:
                for ids in record.examples:
                    ids[0] = ~(~ids[0] | FIRST)
            records.append(np.concatenate(record.examples))
            progress.reach(reading.bytes_read)
    if not records:
        raise InputError(
            f'{name}: has nothing to learn. A conversation needs an "assistant" turn, or an "output".'
        )
    return {
        "ids": np.concatenate(records),
        "ends": np.cumsum([len(record) for record in records]),
        "format": format,
        "notes": np.array(reading.tally.lines(), str),
    }
