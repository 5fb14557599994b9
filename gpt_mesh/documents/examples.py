"""Files of records to fine-tune on: pairs of a prompt and a completion, and conversations."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

from gpt_mesh.config.objective import EXAMPLES
from gpt_mesh.documents.archives.containers import Member, read_members
from gpt_mesh.documents.columns import KEYS, Columns, columns_of, holds_text, not_an_example
from gpt_mesh.documents.conversations import (
    Conversation,
    Pair,
    are_messages,
    conversation_of,
    has_messages,
    text_of,
)
from gpt_mesh.documents.documents import RECORD_READERS, format_of, is_bookkeeping
from gpt_mesh.documents.inputs import Input, is_note
from gpt_mesh.documents.json_values import list_of
from gpt_mesh.documents.reading import BrokenInput, Reading, ReadOptions, Record, Tally, find_keys, quoted
from gpt_mesh.errors import InputError

T = TypeVar("T")

_NOTES_BEFORE_RECORDS = 100
_RECORDS_JUDGED_TOGETHER = 1000
_MOST_COLUMNS_NAMED = 100


def holds_examples(inputs: Sequence[Input], options: ReadOptions) -> bool:
    """Whether the files are pairs or conversations, and not documents. Judged by the first record."""
    named = dict(options.columns)
    if (record := first_record(inputs, options)) is None or options.records != EXAMPLES:
        return record is not None
    if roles := sorted(named.keys() & {"chosen", "rejected"}):
        raise InputError(
            f"columns.{roles[0]}: is for the objective preference. Choose that, or drop the key."
        )
    columns = columns_of(record, options.columns)
    has_text = bool(find_keys(record, [options.text_key]))
    # The sources of a mixture share the key `columns`, so it may name both documents and examples.
    if named.keys() - {"text"}:
        return not ("text" in named and has_text and columns.missing)
    if "text" in named and (has_text or options.text_key != "text"):
        return False
    if not has_text:
        return columns.are_whole or columns.has_preferences or "prompt" in columns.roles
    values = columns.values(record)
    return are_messages(values.get("messages")) or (columns.are_whole and bool(values.get("prompt")))


def read_examples(inputs: Sequence[Input], reading: Reading) -> Iterator[tuple[Pair | Conversation, str]]:
    """Each example, and where it stands. What is left out is counted in the reading's tally."""
    return read_records(inputs, reading, _examples)


def read_records(
    inputs: Sequence[Input],
    reading: Reading,
    parse: Callable[[Iterator[Record], Reading, "Unused"], Iterator[T]],
) -> Iterator[T]:
    """`parse` gets the records of one file at a time."""
    unused = Unused()

    def read(member: Member, reading: Reading) -> Iterator[T]:
        if _is_note(member):
            reading.tally.skip("notes beside the records", member.name)
        else:
            yield from parse(_records(member, reading), reading, unused)

    for source in inputs:
        yield from read_members(source.path, reading, read)
    unused.add_to(reading.tally)


class Unused:
    """The columns of text that no role takes, which the report names in one line."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._count, self._first = 0, ""

    def look_at(self, record: dict[str, Any], names: Iterable[str], where: str) -> None:
        if found := [name for name in names if holds_text(record[name])]:
            self._count, self._first = self._count + 1, self._first or where
            if len(self._names) < _MOST_COLUMNS_NAMED:
                self._names.update(found)

    def add_to(self, tally: Tally) -> None:
        if self._count:
            tally.skip(f"other columns ({quoted(sorted(self._names))}) of records", self._first, self._count)


class _Habits(NamedTuple):
    """What a file's first records show of it."""

    has_answers: bool
    has_system: bool  # Then all its pairs are conversations, so that it teaches one format.
    has_classes: bool  # Labels other than true and false, or 1 and 0.

    @classmethod
    def of(cls, records: list[Record], named: tuple[tuple[str, str], ...]) -> "_Habits":
        rows = [columns_of(record, named).values(record) for record, _ in records if isinstance(record, dict)]
        return cls(
            any("completion" in values for values in rows),
            any(values.get("system") for values in rows),
            any(_label(values) not in ("0", "1", "false", "true", "") for values in rows),
        )


def _examples(
    records: Iterator[Record], reading: Reading, unused: Unused
) -> Iterator[tuple[Pair | Conversation, str]]:
    named, tally = reading.options.columns, reading.tally
    top = list(itertools.islice(records, _RECORDS_JUDGED_TOGETHER))
    habits = _Habits.of(top, named)
    for value, where in itertools.chain(top, records):
        record = value if isinstance(value, dict) else {}
        columns = columns_of(record, named)
        values = _values(record, columns, habits, where)
        label = _label(values)
        # Only `prompt`, `completion` and `label` are KTO's columns. Elsewhere 0 is more often a class.
        if label == "false" or (label == "0" and columns.is_literal and not habits.has_classes):
            tally.skip('records whose "label" is false', where)
            continue
        example: Pair | Conversation
        if columns.is_literal and not (habits.has_system or values.get("system") or has_messages(values)):
            example = Pair(text_of(values, "prompt", where), text_of(values, "completion", where))
            unread = ["tools", "functions"]
        else:
            example = conversation_of(values, where)
            if columns.has_preferences and example.messages[-1]["role"] != "assistant":
                raise not_an_example(where, record, columns)
            unread = ["system"] if _has_two_systems(values, example) else []
        unread += [] if label == "true" else ["label"]
        others = [*columns.others, *(columns.roles[role] for role in unread if role in columns.roles)]
        unused.look_at(record, others, where)
        if _has_answer(example, tally, where):
            yield example, where


def _values(record: dict[str, Any], columns: Columns, habits: _Habits, where: str) -> dict[str, Any]:
    """The cells by their role. Raises if one is lacking."""
    values = columns.values(record)
    if "completion" in columns.named and are_messages(values.get("completion")):
        values["completion"] = list_of(values["completion"], "completion", where)
    if columns.roles.get("prompt") == "instruction" and habits.has_answers:
        values.setdefault("completion", None)  # Alpaca's files leave out an empty `output`.
    is_whole = "messages" in values or (
        "completion" in values and ("prompt" in values or has_messages(values))
    )
    if columns.missing or not is_whole:
        raise not_an_example(where, record, columns)
    return values


def _label(values: dict[str, Any]) -> str:
    """KTO's verdict on an answer. A table has it as text."""
    label = values.get("label")
    return str(label).strip().lower().removesuffix(".0") if isinstance(label, str | int | float) else ""


def _has_two_systems(values: dict[str, Any], conversation: Conversation) -> bool:
    return isinstance(values.get("system"), str) and values["system"] != conversation.messages[0]["content"]


def _has_answer(example: Pair | Conversation, tally: Tally, where: str) -> bool:
    """False if all that would be learned is empty. An empty turn among others is read but not learned."""
    if isinstance(example, Pair):
        learned, empty = 1, int(not example.completion.strip())
    else:
        turns = [m for m in example.messages if m["role"] == "assistant" and m.get("weight") != 0]
        silent = [turn for turn in turns if not (turn["content"].strip() or "tool_calls" in turn)]
        for turn in silent:
            turn["weight"] = 0
        learned, empty = len(turns), len(silent)
    if empty:
        tally.skip("empty answers", where, empty)
    return not empty or learned > empty


def first_record(inputs: Sequence[Input], options: ReadOptions) -> dict[str, Any] | None:
    """None if the first file that is not a note holds no records."""
    notes = itertools.count(1)

    def read(member: Member, reading: Reading) -> Iterator[Any]:
        if format_of(member) in RECORD_READERS and not is_bookkeeping(member):
            yield from (record.value for record in _records(member, reading))
        elif not _is_note(member) or next(notes) > _NOTES_BEFORE_RECORDS:
            yield None

    try:
        for source in itertools.takewhile(lambda source: source.size, inputs):
            for value in read_members(source.path, Reading(options), read):
                return value if isinstance(value, dict) else None
    except BrokenInput:
        return {}  # The fault is named when the file is read.
    return None


def _is_note(member: Member) -> bool:
    return is_bookkeeping(member) or (format_of(member) == "text" and is_note(member.name))


def _records(member: Member, reading: Reading) -> Iterator[Record]:
    if (kind := format_of(member)) not in RECORD_READERS:
        problem = "holds no pairs or conversations, as the other files do."
        raise BrokenInput(member.name, f"{problem} Move it, or name those with a glob such as '*.jsonl'.")
    keys = [*(name for _, name in reading.options.columns), "text", *KEYS]
    return RECORD_READERS[kind](member, reading, keys)
