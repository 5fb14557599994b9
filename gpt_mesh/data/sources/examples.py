"""Fine-tuning data as ids: pairs and conversations are encoded once, into the cache."""

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import IO

import filelock

from gpt_mesh.config.objective import EXAMPLES, PREFERENCES, PROMPTS
from gpt_mesh.console import ProgressBar
from gpt_mesh.data.cache import cache_path, identity
from gpt_mesh.data.formats import examples
from gpt_mesh.data.formats.examples import RecordIds, Records
from gpt_mesh.data.prepare.holdout import key_of
from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.documents.examples import read_examples
from gpt_mesh.documents.inputs import Input
from gpt_mesh.documents.preferences import read_preferences
from gpt_mesh.documents.prompt_records import read_prompt_records
from gpt_mesh.documents.reading import BrokenInput, Reading, ReadOptions
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.examples import (
    EncodedRecord,
    encode_examples,
    encode_preferences,
    encode_prompts,
    encoding_key,
)

_KINDS: dict[str, tuple[Callable[..., Iterator], Callable[..., Iterator[EncodedRecord]]]] = {
    EXAMPLES: (read_examples, encode_examples),
    PREFERENCES: (read_preferences, encode_preferences),
    PROMPTS: (read_prompt_records, encode_prompts),
}
_Write = Callable[[IO[bytes]], None]
# What the cache could not take, by the path that it would have had. These last as long as the process.
_temporary: dict[str, Records] = {}


def encoded(name: str, sources: Sequence[Input], tokenizer: Tokenizer, options: ReadOptions) -> Records:
    key = vars(options) | {"examples_reader": options.examples_reader and options.examples_reader.__name__}
    path = cache_path("examples", *map(identity, sources), key, *encoding_key(tokenizer))
    write = functools.partial(_encode, name, sources, tokenizer, options)
    if path not in _temporary:
        with contextlib.suppress(OSError):  # Without a cache the next start is slower, and no less right.
            return _stored(path) or _store(path, write)
        try:
            with tempfile.TemporaryFile() as file:
                write(file)
                _temporary[path] = Records(file)
        except OSError as error:
            problem = f"its ids cannot be written to the cache or to a temporary file ({error.strerror})"
            raise InputError(f"{name}: {problem}. Make room, or change GPT_MESH_CACHE.") from None
    return _temporary[path]


def _stored(path: str) -> Records | None:
    with contextlib.suppress(OSError, ValueError), open(path, "rb") as file:
        return Records(file)
    return None


def _store(path: str, write: _Write) -> Records:
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    # Several processes of one run may get here together; one works and the others wait.
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):  # Some file systems have no locks.
            stack.enter_context(filelock.FileLock(f"{path}.lock"))
        if records := _stored(path):
            return records
        staging = stack.enter_context(tempfile.TemporaryDirectory(".partial", name, folder))
        with open(staged := os.path.join(staging, name), "w+b") as file:
            write(file)
            os.replace(staged, path)
            return Records(file)


def _encode(
    name: str, sources: Sequence[Input], tokenizer: Tokenizer, options: ReadOptions, file: IO[bytes]
) -> None:
    reading, (read, encode) = Reading(options), _KINDS[options.records]
    read = options.examples_reader or read

    def records() -> Iterator[RecordIds]:
        found = None
        with ProgressBar("tokenizing", sum(source.size or 0 for source in sources)) as progress:
            for found in encode(read(sources, reading), tokenizer, reading.tally):
                yield RecordIds(_key(found.record), found.examples, found.is_chat)
                if reading.bytes_read > progress.n:
                    progress.reach(reading.bytes_read)
        if found is None:
            problem = (
                f'{name}: has nothing to learn. A conversation needs an "assistant" turn, or an "output".'
            )
            raise InputError(" ".join([problem, *(f"{line}." for line in reading.tally.lines())]))

    try:
        examples.write(file, records(), not tokenizer.conventions.legacy_pairs, reading.tally.lines)
    except BrokenInput as error:
        raise InputError(f"{error.where}: {error.problem}") from None


def _key(record: Pair | Conversation) -> float:
    """From its texts alone, so that neither its style nor its other columns matter. Stored runs rely on this."""
    if isinstance(record, Pair):
        return key_of("\0".join([record.prompt, record.completion]))
    calls = [
        json.dumps(turn["tool_calls"], default=str) for turn in record.messages if turn.get("tool_calls")
    ]
    return key_of("\0".join([*(turn["content"] for turn in record.messages), *calls]))
