"""Tools and their calls, in the form that transformers gives to a chat template."""

from typing import Any

from gpt_mesh.config.declare import show
from gpt_mesh.documents.json_values import as_json, list_of, object_of
from gpt_mesh.documents.reading import BrokenInput

# As OpenAI, Llama, Anthropic and LangChain name them.
_ARGUMENTS = ("arguments", "parameters", "input", "args")


def tools_of(value: Any, where: str) -> list[dict[str, Any]]:
    """Each as `{"type": "function", "function": {"name": ..., "parameters": ...}}`."""
    return [
        _tool(object_of(tool, "tools", where), where)
        for tool in list_of(as_json(value, where), "tools", where)
    ]


def calls_of(value: Any, name: str, where: str) -> list[dict[str, Any]]:
    """Each as `{"type": "function", "function": {"name": ..., "arguments": {...}}}`, with any `id`."""
    return [_call(object_of(call, name, where), where) for call in list_of(value, name, where)]


def _tool(tool: dict[str, Any], where: str) -> dict[str, Any]:
    if tool.get("function") is None:
        tool = {"type": "function", "function": {key: tool[key] for key in tool if key != "type"}}
    given = _function(tool["function"], "tool", where)
    function = {"parameters" if key == "input_schema" else key: value for key, value in given.items()}
    if isinstance(function.get("parameters"), str):
        function["parameters"] = object_of(function["parameters"] or {}, "parameters", where)
    # Templates write a tool as JSON, so its keys keep their order.
    return ({} if "type" in tool else {"type": "function"}) | tool | {"function": function}


def _call(call: dict[str, Any], where: str) -> dict[str, Any]:
    call = {key: value for key, value in call.items() if value is not None}
    if "function" not in call:
        call["function"] = {key: call.pop(key) for key in ("name", *_ARGUMENTS) if key in call}
    function = dict(_function(call["function"], "tool call", where))
    key = next((key for key in _ARGUMENTS if function.get(key) is not None), "arguments")
    arguments = function.get(key) if key == "arguments" else function.pop(key)
    function["arguments"] = {} if arguments in (None, "", "null") else object_of(arguments, key, where)
    return call | {"type": "function", "function": function}


def _function(value: Any, kind: str, where: str) -> dict[str, Any]:
    function = object_of(value, "function", where)
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise BrokenInput(where, f'the {kind} {show(function)} has no "name". Give it the function\'s.')
    return function
