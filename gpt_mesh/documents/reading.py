"""What every reader shares: its settings, what it yields, and the count of what it left out."""

import codecs
import dataclasses
import reprlib
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from gpt_mesh.config.objective import EXAMPLES
from gpt_mesh.config.run import DataSettings
from gpt_mesh.errors import InputError

_MOST_NAMES = 24
BROKEN_FILES = "broken files, from the fault on"
# What reads a file that no such setting applies to, such as one of prompts, removes this from a message.
OR_NAME_ENCODING = ", or name its encoding with `--encoding NAME` (in a run, `encoding=NAME`)"
INVALID_TEXT = f"the text is not valid Unicode. Repair the file, save it as UTF-8{OR_NAME_ENCODING}."


class Fragment(NamedTuple):
    """A document, or a part of one that is too long to hold in memory."""

    text: str
    ends_document: bool = True


class Record(NamedTuple):
    """A JSON object or a table's row as a dictionary, or a bare string. `where` is for messages."""

    value: Any
    where: str


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    text_key: str = "text"
    encoding: str | None = None
    keep_crlf: bool = False
    split_on: str | None = None
    skip_bad: bool = False
    # Each role, such as "prompt", with the column that holds it. The repr is part of a dataset's signature.
    columns: tuple[tuple[str, str], ...] = dataclasses.field(default=(), repr=False)
    records: str = dataclasses.field(default=EXAMPLES, repr=False)  # What the objective takes a record for.
    # Replaces `read_examples`, for a stored run that began with another.
    examples_reader: Callable[..., Any] | None = dataclasses.field(default=None, repr=False)

    @classmethod
    def of(cls, data: DataSettings) -> "ReadOptions":
        columns = data.columns or {}
        return cls(columns.get("text", "text"), data.encoding, columns=tuple(sorted(columns.items())))

    def __post_init__(self) -> None:
        if self.split_on == "":
            raise InputError("--split-on: is empty. Give the text that stands between documents.")
        try:
            if self.encoding is not None:
                codecs.getincrementaldecoder(self.encoding)
                b"a".decode(self.encoding, "ignore")  # Refuses codecs such as "hex", which give no text.
        except (LookupError, ValueError):
            raise InputError(
                f'--encoding, encoding=: no text encoding is named "{self.encoding}". '
                "Use one such as utf-8 or cp1251."
            ) from None


AS_DETECTED = ReadOptions()


@dataclasses.dataclass
class Tally:
    """By reason: how often input was skipped or converted, and the first place where that happened."""

    skipped: dict[str, int] = dataclasses.field(default_factory=dict)
    converted: dict[str, int] = dataclasses.field(default_factory=dict)
    first_seen: dict[str, str] = dataclasses.field(default_factory=dict)

    def skip(self, reason: str, where: str, count: int = 1) -> None:
        self.skipped[reason] = self.skipped.get(reason, 0) + count
        self.first_seen.setdefault(reason, where)

    def convert(self, reason: str, where: str) -> None:
        self.converted[reason] = self.converted.get(reason, 0) + 1
        self.first_seen.setdefault(reason, where)

    def lines(self) -> list[str]:
        return [
            f"{verb} {reason}: {count:,}"
            + (f" (first: {self.first_seen[reason]})" if reason in self.first_seen else "")
            for verb, counts in (("Skipped", self.skipped), ("Converted", self.converted))
            for reason, count in counts.items()
        ]


class BrokenInput(InputError):
    """A line or file that cannot be read. It stops the work unless the user asked to skip such input."""

    def __init__(self, where: str, problem: str) -> None:
        self.where, self.problem = where, problem
        super().__init__(f"{where}: {problem} `gpt-mesh tokenize --skip-bad` skips and counts such input.")


@dataclasses.dataclass
class Reading:
    """One pass over the inputs: its settings, what it has left out, and how far it has come."""

    options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    tally: Tally = dataclasses.field(default_factory=Tally)
    bytes_read: int = 0

    def skip_or_raise(self, error: BrokenInput, reason: str = "broken records") -> None:
        if not self.options.skip_bad:
            raise error from None
        self.tally.skip(reason, error.where)

    def document(self, record: Record) -> list[Fragment]:
        """A record's text as a document; none if it is empty or broken."""
        value, key = record.value, self.options.text_key
        if isinstance(value, dict):
            if not (found := find_keys(value, [key])):
                self.skip_or_raise(missing_key(record.where, "key", value, key))
                return []
            value = value[found[key]]
        if isinstance(value, list) and all(isinstance(part, str) for part in value):
            value = "\n\n".join(value)
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        if value is None or value == "":
            self.tally.skip("empty documents", record.where)
        elif not isinstance(value, str):
            self.skip_or_raise(
                BrokenInput(record.where, f'"{key}" holds {reprlib.repr(value):.40}, not text.')
            )
        elif invalid_at(value) is not None:
            self.skip_or_raise(BrokenInput(record.where, INVALID_TEXT))
        else:
            return [Fragment(value)]
        return []


def find_keys(names: Collection[str], keys: Sequence[str]) -> dict[str, str]:
    """For each key that is among `names`: itself, or the only name that differs just in case or spaces."""
    found = {}
    for key in keys:
        wanted = key.strip().casefold()
        alike = [key] if key in names else [name for name in names if name.strip().casefold() == wanted]
        if len(alike) == 1:
            found[key] = alike[0]
    return found


def missing_key(where: str, kind: str, names: Collection[str], key: str) -> BrokenInput:
    fix = (
        "Name the columns: `columns.prompt=NAME columns.completion=NAME` for questions and answers, "
        "`columns.messages=NAME` for conversations, or `columns.text=NAME` for documents "
        "(with `gpt-mesh tokenize`, `--text-key NAME`)."
    )
    if key == "text" and find_keys(
        names, ["completion", "messages", "conversations", "instruction", "answer"]
    ):
        fix = f"To fine-tune on such records, give the file itself as `datasets`. {fix}"
    return BrokenInput(where, f'no {kind} is named "{key}" (found: {quoted(names)}). {fix}')


def quoted(names: Collection[str]) -> str:
    """The names of columns, for a message."""
    shown = (name[:40].encode(errors="replace").decode() for name in list(names)[:_MOST_NAMES])
    return (", ".join(f'"{name}"' for name in shown) or "none") + ", ..." * (len(names) > _MOST_NAMES)


def invalid_at(text: str) -> int | None:
    """The index of the first lone surrogate: a byte that did not decode, or half of an escaped pair."""
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None
