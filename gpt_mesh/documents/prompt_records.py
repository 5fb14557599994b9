"""Records of a prompt and whatever else a reward needs, such as the answer."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpt_mesh.documents.columns import columns_of
from gpt_mesh.documents.conversations import Conversation, Pair, are_messages, conversation_of, text_of
from gpt_mesh.documents.examples import Unused, read_records
from gpt_mesh.documents.inputs import Input
from gpt_mesh.documents.json_values import as_json
from gpt_mesh.documents.reading import BrokenInput, Reading, Record, find_keys, quoted

_ANSWERS = ("answer", "ground_truth")  # Beside a worked solution, these are the answer alone.


class Asked(NamedTuple):
    whole: Pair | Conversation  # As supervised tuning would read it, so that both hold out the same records.
    prompt: str | Conversation
    shown: (
        str | list[dict[str, Any]]
    )  # The prompt for a reward function: messages only if the record has those.
    answer: str | None
    columns: dict[str, Any]


def read_prompt_records(inputs: Sequence[Input], reading: Reading) -> Iterator[tuple[Asked, str]]:
    """A record's place is stored, and so is part of a run's fingerprint. It leaves out what changes if files move."""
    home = inputs[0].path if len(inputs) == 1 else os.path.dirname(inputs[0].path)
    for asked, where in read_records(inputs, reading, _asked):
        yield asked, where.removeprefix(home).lstrip(",/: ")


def _asked(records: Iterator[Record], reading: Reading, _: Unused) -> Iterator[tuple[Asked, str]]:
    for value, where in records:
        record = value if isinstance(value, dict) else {}
        columns = columns_of(record, reading.options.columns)
        values = columns.values(record)
        for role, name in columns.missing.items():
            raise BrokenInput(
                where, f'has no column "{name}", which columns.{role} names. Name one that it has.'
            )
        if not values.keys() & {"prompt", "messages"}:
            raise BrokenInput(
                where, f"has no prompt (found: {quoted(record)}). Name it with columns.prompt=NAME."
            )
        conversation = whole = conversation_of(values, where)
        messages, answer = conversation.messages, None
        if messages[-1]["role"] == "assistant" and messages[-1].get("weight") != 0:
            conversation = conversation._replace(messages=messages[:-1])
            answer = messages[-1]["content"] if values.get("completion", "") is not None else None
        if "completion" not in columns.named and (short := find_keys(record, _ANSWERS)):
            cell = record[next(iter(short.values()))]
            answer = str(cell) if isinstance(cell, str | int | float | bool) and cell == cell else answer
        if not conversation.messages:
            raise BrokenInput(where, "has no message before the assistant's. Add the user's.")
        is_text = "prompt" in values and not are_messages(values["prompt"])
        shown = text_of(values, "prompt", where) if is_text else conversation.messages
        # As for `prompt` and `completion`, a lone `prompt` of text goes through no template.
        is_literal = columns.is_literal or (columns.roles.get("prompt") == "prompt" and not columns.named)
        cells = as_json(record, where)
        if is_literal and whole.plain and isinstance(shown, str) and whole.plain.prompt == shown:
            yield Asked(whole.plain, shown, shown, answer, cells), where
        else:
            yield Asked(whole, conversation, shown, answer, cells), where
