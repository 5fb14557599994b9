"""The chat templates that TRL ships, a tokenizer for each, and conversations of every kind."""

import functools
import importlib.util
import re
from pathlib import Path

import tokenizers

from gpt_mesh.documents.conversations import Conversation
from gpt_mesh.tokenizer import Tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
_CONTROLS = re.compile(
    r"<[|｜][^<>\s]{1,30}>|<[a-z_]+\|>|<(?:start|end)_of_[a-z]+>|\[/?[A-Z_]{4,}\]|</assistant>"  # noqa: RUF001
)


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


@functools.cache
def _learned():
    learner = tokenizers.ByteLevelBPETokenizer()
    learner.train_from_iterator(["the tide is high\n\n user assistant"] * 9, 290, show_progress=False)
    return learner.to_str()


def backend_of(source):
    backend = tokenizers.Tokenizer.from_str(_learned())
    backend.add_special_tokens(sorted({"<s>", "</s>", *_CONTROLS.findall(source)}))
    return backend


def tokenizer_of(source, eos_token="</s>"):
    settings = {"chat_template": source, "bos_token": "<s>"}
    return Tokenizer(backend_of(source), "made-up", eos_token).with_conventions(tokenizer_config=settings)


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calling(*ports, content="", **fields):
    functions = {
        port: {"name": "tide", "arguments": {"port": port, "day": 1790000000000000123}} for port in ports
    }
    calls = [{"type": "function", "id": f"{port:0<9}", "function": one} for port, one in functions.items()]
    return say("assistant", content, tool_calls=calls, **fields)


def result(port):
    return say("tool", f"Noon at {port}", tool_call_id=f"{port:0<9}", name="tide")


_PARAMETERS = {
    "port": {"type": "string", "description": "Its name"},
    "day": {"type": "integer", "description": "Its number"},
}
_TIDE = {
    "name": "tide",
    "description": "Gives high water",
    "parameters": {"type": "object", "properties": _PARAMETERS, "required": ["port"]},
}
TOOLS = [{"type": "function", "function": _TIDE}]
ASK, ANSWER = say("user", "When is it?"), say("assistant", "At twelve.")
MORE = [say("user", "And then?"), say("assistant", "It falls.")]
THOUGHT = {"reasoning_content": "Moons pull."}
CASES = {
    "plain": Conversation([ASK, ANSWER, *MORE]),
    "system": Conversation([say("system", "Be brief."), ASK, ANSWER, *MORE]),
    "developer": Conversation([say("developer", "Be brief."), ASK, ANSWER]),
    "unlearned": Conversation([ASK, ANSWER | THOUGHT | {"weight": 0}, *MORE]),
    "tools": Conversation([ASK, ANSWER], TOOLS),
    "call": Conversation([ASK, calling("Alby")]),
    "result": Conversation([ASK, calling("Alby"), result("Alby"), ANSWER, *MORE], TOOLS),
    "calls": Conversation([ASK, calling("Alby"), result("Alby"), calling("Brae"), result("Brae"), ANSWER]),
    "parallel": Conversation([ASK, calling("Alby", "Brae"), result("Alby"), result("Brae"), ANSWER]),
    "call and text": Conversation([ASK, calling("Alby", content="Let me look."), result("Alby"), ANSWER]),
    "reasoning": Conversation([ASK, ANSWER | THOUGHT, MORE[0], MORE[1] | {"reasoning_content": "It turns."}]),
    "inline": Conversation([ASK, say("assistant", "<think>\nMoons pull.\n</think>\n\nAt twelve."), *MORE]),
    "reasoned call": Conversation([ASK, calling("Alby", **THOUGHT), result("Alby"), ANSWER]),
}
