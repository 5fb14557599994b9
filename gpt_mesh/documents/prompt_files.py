"""Files of prompts: one for each line or record."""

import os
import re
from collections.abc import Iterator
from typing import Any

from gpt_mesh import files
from gpt_mesh.config import limits
from gpt_mesh.console import note
from gpt_mesh.documents.archives.containers import Member, read_members
from gpt_mesh.documents.columns import KEYS, columns_of
from gpt_mesh.documents.conversations import Conversation, are_messages, conversation_of
from gpt_mesh.documents.decoding import decode, lines_of
from gpt_mesh.documents.documents import RECORD_READERS, format_of
from gpt_mesh.documents.inputs import STDIN, not_found
from gpt_mesh.documents.reading import OR_NAME_ENCODING, BrokenInput, Reading, Record, find_keys, invalid_at
from gpt_mesh.errors import InputError


def read_prompts(path: str) -> list[str | Conversation]:
    """A conversation loses the assistant's last turn, so that a training file can be asked its questions."""
    path, reading = os.path.expanduser(path), Reading()
    if path != STDIN and not files.exists(path):
        raise not_found(path)
    if files.is_dir(path):
        raise InputError(f"--prompts: {path} is a folder. Give a file.")
    try:
        prompts = list(map(_prompt, read_members(path, reading, _records)))
    except BrokenInput as error:
        problem = error.problem.replace(OR_NAME_ENCODING, "")
        problem = re.sub(r"Name the columns: .*", 'Name the one with the prompts "prompt".', problem)
        problem = re.sub(r", or name another column .*", ".", problem)
        raise InputError(f"{error.where}: {problem}") from None
    for line in reading.tally.lines():
        note(line)
    if not prompts:
        raise InputError(f"{path}: holds no prompt. Write one on each line.")
    return prompts


def _records(member: Member, reading: Reading) -> Iterator[Record]:
    if read := RECORD_READERS.get(format_of(member)):
        yield from read(member, reading, ("prompt", "text", *KEYS))
        return
    lines = lines_of(decode(member.stream, member.name, reading), member.name, limits.ROW_CHARACTERS)
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield Record(line.rstrip("\r\n"), f"{member.name}, line {number}")
        else:
            reading.tally.skip("blank lines", f"{member.name}, line {number}")


def _of_conversation(record: dict[str, Any]) -> dict[str, Any]:
    """Its cells by their role, or nothing if it is a bare `prompt` or `text`."""
    columns = columns_of(record)
    values = columns.values(record)
    values.pop("completion", None)
    bare = find_keys(record, ["prompt", "text"])
    if "prompt" in bare and columns.roles.get("prompt") == bare["prompt"]:
        is_bare = columns.is_literal or not columns.are_whole
        return {} if is_bare and not (values.get("system") or are_messages(values["prompt"])) else values
    is_asked = values.get("prompt") is not None and (columns.are_whole or "text" not in bare)
    return values if is_asked or values.get("messages") is not None else {}


def _prompt(record: Record) -> str | Conversation:
    value, where = record
    if isinstance(value, dict) and (values := _of_conversation(value)):
        conversation = conversation_of(values, where)
        if conversation.messages[-1]["role"] == "assistant":
            conversation.messages.pop()
        if not conversation.messages:
            raise BrokenInput(where, "has only the assistant's turn. Put a user's turn before it.")
        return conversation
    if isinstance(value, dict):
        value = next((value[name] for name in find_keys(value, ["prompt", "text"]).values()), None)
    if not isinstance(value, str):
        raise BrokenInput(where, '"prompt" is missing or not text. Give every record one, or "messages".')
    if invalid_at(value) is not None:
        raise BrokenInput(where, "the text is not valid Unicode. Save the file as UTF-8.")
    return value
