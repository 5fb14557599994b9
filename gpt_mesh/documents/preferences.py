"""Records with a chosen and a rejected reply to one prompt."""

import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpt_mesh.documents.columns import columns_of
from gpt_mesh.documents.conversations import Conversation, Pair, are_messages, conversation_of, text_of
from gpt_mesh.documents.examples import Unused, first_record, read_records
from gpt_mesh.documents.inputs import Input
from gpt_mesh.documents.json_values import list_of
from gpt_mesh.documents.reading import BrokenInput, Reading, ReadOptions, Record, quoted


class Preference(NamedTuple):
    """In a conversation, only the reply counts."""

    chosen: Pair | Conversation
    rejected: Pair | Conversation


def holds_preferences(inputs: Sequence[Input], options: ReadOptions) -> bool:
    """Judged by the first record, unless `columns` names something else to learn."""
    named = dict(options.columns).keys()
    if named & {"text", "completion", "messages"} or named & {"chosen", "rejected"}:
        return bool(named & {"chosen", "rejected"})
    return columns_of(first_record(inputs, options) or {}, options.columns).has_preferences


def read_preferences(inputs: Sequence[Input], reading: Reading) -> Iterator[tuple[Preference, str]]:
    return read_records(inputs, reading, _preferences)


def _preferences(
    records: Iterator[Record], reading: Reading, unused: Unused
) -> Iterator[tuple[Preference, str]]:
    named = reading.options.columns
    for value, where in records:
        record = value if isinstance(value, dict) else {}
        replies = columns_of(record, named).replies
        for role in (role for role in ("chosen", "rejected") if role not in replies):
            fix = f"Name its column with columns.{role}=NAME, or choose another objective."
            raise BrokenInput(where, f'"{role}" is missing (found: {quoted(record)}). {fix}')
        others = tuple(pair for pair in named if pair[0] not in replies)
        columns = columns_of(record, (*others, ("completion", replies["chosen"])))
        for role, name in columns.missing.items():
            raise BrokenInput(
                where, f'has no column "{name}", which columns.{role} names. Name one that it has.'
            )
        unused.look_at(record, [name for name in columns.others if name != replies["rejected"]], where)
        sides = [columns.values(record | {replies["chosen"]: record[name]}) for name in replies.values()]
        is_literal = columns.roles.get("prompt", "").lower() == "prompt" and "prompt" not in dict(named)
        chosen, rejected = _texts(sides, where, is_literal) or _conversations(sides, where)
        if chosen == rejected:
            reading.tally.skip("pairs whose replies are the same", where)
        else:
            yield Preference(chosen, rejected), where


def _texts(sides: list[dict[str, Any]], where: str, is_literal: bool) -> list[Pair] | None:
    """None unless they are text that is learned as it stands, as under the columns `prompt` and `completion`."""
    values = sides[0]
    if (
        any(are_messages(x) for side in sides for x in side.values())
        or values.get("system")
        or values.get("tools")
    ):
        return None
    replies = [text_of(side, "completion", where) for side in sides]
    if "prompt" in values:
        has_more = any(values.get(role) for role in ("input", "context", "history"))
        return (
            [Pair(text_of(values, "prompt", where), x) for x in replies]
            if is_literal and not has_more
            else None
        )
    # As in TRL, a space goes with the word after it.
    prompt = os.path.commonprefix(replies).removesuffix(" ")  # noqa: RUF071
    return [Pair(prompt, reply[len(prompt) :]) for reply in replies]


def _conversations(sides: list[dict[str, Any]], where: str) -> list[Conversation]:
    found = []
    for values in sides:
        if are_messages(values["completion"]):
            values["completion"] = list_of(values["completion"], "reply", where)
            # UltraFeedback's `prompt` repeats the first message.
            own = conversation_of({"messages": values["completion"]}, where).messages
            if any(one["role"] == "user" and one["content"] == values.get("prompt") for one in own):
                del values["prompt"]
        found.append(conversation_of(values, where))
        if found[-1].messages[-1]["role"] != "assistant":
            raise BrokenInput(
                where, "a reply does not end with the assistant's turn. Add it, or remove the record."
            )
    for one, other in zip(found[0].messages[:-1], found[1].messages[:-1], strict=False):
        if one != other:
            break
        if one["role"] == "assistant":
            one["weight"] = other["weight"] = 0
    return found
