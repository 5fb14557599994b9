"""A request's JSON, checked. Whatever cannot be honoured is an error."""

import secrets
from dataclasses import dataclass
from typing import Any

import msgspec

from gpt_mesh.config.declare import of_kind, show
from gpt_mesh.config.reading import check_depth
from gpt_mesh.documents.conversations import conversation_of
from gpt_mesh.documents.reading import BrokenInput
from gpt_mesh.errors import InputError, suggest
from gpt_mesh.sampling.options import ALTERNATIVES, SamplingOptions
from gpt_mesh.sampling.prompts import Prompt, as_prompts
from gpt_mesh.serving.errors import ApiError

MOST_CHOICES, MOST_STOPS, MOST_STOP_CHARACTERS = 128, 16, 256
_COMPLETION_TOKENS = 16  # OpenAI's default, for the older of its two forms.

# Ours by theirs. `top_k` and `repetition_penalty` are not OpenAI's, but other servers have them too.
_OPTIONS = {key: key for key in ("temperature", "top_p", "top_k", "repetition_penalty", "stop", "seed")}
_OPTIONS |= {"n": "num_samples", "max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
# Parameters with the values that ask for what happens anyway. With no values, a parameter is only a label.
_IDLE: dict[str, tuple] = {
    **dict.fromkeys(["user", "metadata", "safety_identifier", "prompt_cache_key"], ()),
    **dict.fromkeys(["frequency_penalty", "presence_penalty"], (0,)),
    "logit_bias": ({},),
    "best_of": (1,),
    "suffix": ("",),
    "store": (False,),
    "modalities": (["text"],),
    "response_format": ({"type": "text"},),
    "parallel_tool_calls": (True,),
    "service_tier": ("auto", "default"),
    "tool_choice": ("auto", "none"),
}
_COMMON = ("model", "stream", "stream_options", "logprobs", *_OPTIONS, *_IDLE)
_OWN = {True: ("messages", "tools", "top_logprobs"), False: ("prompt", "echo")}


@dataclass(frozen=True)
class Asked:
    is_chat: bool
    model: str | None
    prompts: list[Prompt]
    options: dict[str, Any]  # Those of `SamplingOptions`.
    alternatives: int
    streams: bool
    streams_usage: bool
    echoes: bool
    tool_names: frozenset[str]

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.options.get("num_samples", 1)


def asked_in(body: bytes, is_chat: bool) -> Asked:
    try:
        values = msgspec.json.decode(body, type=dict[str, Any])
        check_depth(values)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise ApiError(400, f"The body must be a JSON object in UTF-8 ({error}).") from None
    # Without the key a completion is short; with null it may fill the context.
    given = {key: value for key, value in values.items() if value is not None}
    if not (is_chat or {"max_tokens", "max_completion_tokens"} & values.keys()):
        given["max_tokens"] = _COMPLETION_TOKENS
    known = [*_COMMON, *_OWN[is_chat]]
    for key, value in given.items():
        if key not in known:
            raise ApiError(
                400, f"{key:.60}: is not supported. {suggest(key, known)}", key, "unknown_parameter"
            )
        if _IDLE.get(key) and value not in _IDLE[key]:
            allowed = " or ".join(map(show, _IDLE[key]))
            raise ApiError(400, f"{key}: can only be {allowed} here.", key, "unsupported_value")
    try:
        return _asked(given, is_chat)
    except BrokenInput as error:
        raise ApiError(400, f"{error.where}: {error.problem}", "messages") from None
    except InputError as error:
        key = str(error).partition(":")[0]
        raise ApiError(400, str(error), key if key in known else None) from None


def _asked(given: dict[str, Any], is_chat: bool) -> Asked:
    def flag(values: dict[str, Any], key: str) -> bool:
        return of_kind(key, values.get(key, False), bool)

    if (needed := _OWN[is_chat][0]) not in given or given[needed] == []:
        raise InputError(f"{needed}: is required, and must not be an empty list.")
    extras = given.get("stream_options", {})
    if (
        not isinstance(extras, dict)
        or extras.keys() - {"include_usage"}
        or (extras and not given.get("stream"))
    ):
        raise InputError('stream_options: goes with "stream": true, and takes only include_usage.')
    key = "top_logprobs" if is_chat else "logprobs"
    alternatives = of_kind(key, given.get(key, 0), int)
    has_logprobs = flag(given, "logprobs") if is_chat else "logprobs" in given
    if not 0 <= alternatives <= ALTERNATIVES * has_logprobs:
        raise InputError(f"{key}: must be from 0 to {ALTERNATIVES}" + ", with logprobs true" * is_chat + ".")
    tools = None
    if is_chat:
        if not isinstance(given["messages"], list):
            raise InputError("messages: must be a list.")
        offered = None if given.get("tool_choice") == "none" else given.get("tools")
        conversation = conversation_of({"messages": given["messages"], "tools": offered}, "messages")
        prompts, tools = [conversation], conversation.tools
    else:
        prompts = as_prompts(given["prompt"])  # type: ignore[assignment]
        if any(isinstance(one, list) and one and isinstance(one[0], dict) for one in prompts):
            raise InputError("prompt: must be text or ids. Send messages to /v1/chat/completions.")
    if flag(given, "echo") and has_logprobs:
        raise InputError("echo: cannot be combined with logprobs. To score a text, use `gpt-mesh eval`.")
    asked = Asked(
        is_chat,
        of_kind("model", given["model"], str) if "model" in given else None,
        list(prompts),
        _options(given) | {"logprobs": has_logprobs},
        alternatives,
        flag(given, "stream"),
        flag(extras, "include_usage"),
        flag(given, "echo"),
        frozenset(tool["function"]["name"] for tool in tools or ()),
    )
    if asked.choices > MOST_CHOICES:
        raise InputError(f"n: a request may ask for {MOST_CHOICES} choices in all, not {asked.choices:,}.")
    return asked


def _options(given: dict[str, Any]) -> dict[str, Any]:
    options = {"seed": secrets.randbits(63)}  # As users of this protocol expect, unlike those of `sample`.
    for theirs, ours in _OPTIONS.items():
        if theirs in given:
            try:
                options[ours] = getattr(SamplingOptions.of({ours: given[theirs]}), ours)
            except InputError as error:
                raise InputError(theirs + str(error).removeprefix(ours)) from None
    if len({given[key] for key in ("max_tokens", "max_completion_tokens") if key in given}) > 1:
        raise InputError("max_tokens: differs from max_completion_tokens. Give one of them.")
    stops: Any = options.get("stop", ())
    if len(stops) > MOST_STOPS or any(len(stop) > MOST_STOP_CHARACTERS for stop in stops):
        raise InputError(f"stop: takes up to {MOST_STOPS} texts of {MOST_STOP_CHARACTERS} characters.")
    return options
