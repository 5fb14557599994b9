"""Finding the calls of tools in a reply: in Hermes's tags, which Qwen uses too, or as Llama's bare JSON."""

import json
import re
import uuid
from collections.abc import Collection
from typing import Any

from gpt_mesh.documents.reading import BrokenInput
from gpt_mesh.documents.tools import calls_of

_TAG, _PYTHON_TAG = "<tool_call>", "<|python_tag|>"


def settled(text: str) -> int:
    """How much of a growing reply is plain text, whatever follows."""
    if _PYTHON_TAG.startswith(text.lstrip()[: len(_PYTHON_TAG)]) or text.lstrip().startswith("{"):
        return 0
    before, tag, _ = text.partition(_TAG)
    held = 0 if tag else max(n for n in range(len(_TAG)) if before.endswith(_TAG[:n]))
    return len(before[: len(before) - held].rstrip())


def split(text: str, names: Collection[str]) -> tuple[str, list[dict[str, Any]]]:
    """The reply's plain text, and its calls. Unless all are well formed, and name offered tools, it all stays text."""
    before, tag, rest = text.partition(_TAG)
    if tag:
        blocks = re.split(rf"</tool_call>\s*{_TAG}", rest.rstrip().removesuffix("</tool_call>"))
    else:
        before, blocks = "", [text.strip().removeprefix(_PYTHON_TAG)]
    try:
        calls = [call["function"] for call in calls_of(list(map(json.loads, blocks)), "tool_calls", "reply")]
    except (ValueError, RecursionError, BrokenInput):
        return text, []
    if any(call["name"] not in names for call in calls):
        return text, []
    functions = [{"name": call["name"], "arguments": json.dumps(call["arguments"])} for call in calls]
    return before.rstrip(), [
        {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": one} for one in functions
    ]
