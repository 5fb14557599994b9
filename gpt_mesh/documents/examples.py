"""Records to fine-tune on: pairs of a prompt and a completion, and conversations."""

import contextlib
from collections.abc import Iterator, Sequence

from gpt_mesh.documents import conversations
from gpt_mesh.documents.archives.containers import Member, read_members
from gpt_mesh.documents.conversations import Conversation, Pair, conversation_of, is_conversation
from gpt_mesh.documents.documents import RECORD_READERS, format_of
from gpt_mesh.documents.inputs import Input
from gpt_mesh.documents.reading import BrokenInput, Reading, ReadOptions, Record, find_keys, invalid_at

_PAIR_KEYS = ("prompt", "completion")
KEYS = (*_PAIR_KEYS, *conversations.KEYS)


def first_record(source: Input) -> dict:
    """The first record if it is an example or has the keys of one beside `text`, and else nothing."""
    with contextlib.suppress(BrokenInput):
        for record in _records(source.path, ("text", *KEYS)) if source.size else []:
            value = record.value if isinstance(record.value, dict) else {}
            return value if find_keys(value, _PAIR_KEYS) or is_conversation(value) else {}
    return {}


def holds_examples(inputs: Sequence[Input], options: ReadOptions) -> bool:
    """Judged by the first record. One that has `text` is a document."""
    record = first_record(inputs[0]) if inputs else {}
    return bool(record) and not find_keys(record, ["text"])


def read_examples(inputs: Sequence[Input], reading: Reading) -> Iterator[tuple[Pair | Conversation, str]]:
    """Each example, and where it stands."""
    for value, where in (record for source in inputs for record in _records(source.path, KEYS, reading)):
        record = value if isinstance(value, dict) else {}
        texts = {key: record[name] for key, name in find_keys(record, _PAIR_KEYS).items()}
        wrong = [
            k for k in _PAIR_KEYS if not isinstance(texts.get(k), str) or invalid_at(texts[k]) is not None
        ]
        if not wrong:
            yield Pair(**texts), where
        elif is_conversation(record) or not texts:
            yield conversation_of(record, where), where
        else:
            raise BrokenInput(where, f'"{wrong[0]}" is missing or not text. Give every record one.')


def _records(path: str, keys: tuple[str, ...], reading: Reading | None = None) -> Iterator[Record]:
    def read(member: Member, reading: Reading) -> Iterator[Record]:
        if (kind := format_of(member)) not in RECORD_READERS:
            raise BrokenInput(member.name, "holds no pairs or conversations, as the other files do.")
        return RECORD_READERS[kind](member, reading, keys)

    return read_members(path, reading or Reading(), read)
