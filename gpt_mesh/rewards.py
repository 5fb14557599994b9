"""What a reply is worth: by the built-in rewards, or by a user's functions with TRL's signature."""

import inspect
import math
import numbers
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh import plugins
from gpt_mesh.data.records import Prompted
from gpt_mesh.errors import Halt, InputError

# A minus after a digit or a bracket subtracts.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)")


class Reply(NamedTuple):
    record: Prompted
    text: str
    ids: list[int]


def _exact(reply: str, answer: str) -> bool:
    return reply.strip() == answer.strip()


def _number(reply: str, answer: str) -> bool:
    found = (
        _NUMBER.findall(re.sub(r"(?<=-)\$", "", text.replace("\u2212", "-")))[-1:] for text in (reply, answer)
    )
    given, wanted = ([Decimal(number.replace(",", "")) for number in last] for last in found)
    return given == wanted != []


_BUILT_IN = {"exact": _exact, "number": _number}


def rewards_of(replies: Sequence[Reply], weighted: Sequence[tuple[str, float]]) -> np.ndarray:
    """The weighted sums. A function may give None for a reply; if all do, its reward is NaN."""
    each = np.array([_scores(name, replies) for name, _ in weighted], float)
    sums = np.nansum(each * np.array([weight for _, weight in weighted])[:, None], 0)
    return np.where(np.isnan(each).all(0), np.nan, sums)


def _scores(name: str, replies: Sequence[Reply]) -> list[float | None]:
    if name in _BUILT_IN:
        for record in (reply.record for reply in replies if reply.record.answer is None):
            raise Halt(
                f"{record.where}: has no answer, which reward={name} needs. Set columns.completion=NAME."
            )
        return [_BUILT_IN[name](reply.text, reply.record.answer or "") for reply in replies]
    plugin = plugins.find("reward", name)
    try:
        return _called(plugin, replies)
    except InputError as error:
        # One prompt's replies at a time, to find the record.
        for where in dict.fromkeys(reply.record.where for reply in replies):
            try:
                _called(plugin, [reply for reply in replies if reply.record.where == where])
            except InputError as own:
                raise Halt(f"{where}: {own}") from None
        raise Halt(f"{replies[0].record.where}, or a record in its batch: {error}") from None


def _called(plugin: plugins.Plugin, replies: Sequence[Reply]) -> list[float | None]:
    names = dict.fromkeys(name for reply in replies for name in reply.record.columns)
    arguments: dict[str, list] = {
        name: [reply.record.columns.get(name) for reply in replies] for name in names
    }
    arguments |= {
        "prompts": [reply.record.prompt for reply in replies],
        # As in TRL, a prompt of messages gets its reply as a message.
        "completions": [
            one.text if isinstance(one.record.prompt, str) else [{"role": "assistant", "content": one.text}]
            for one in replies
        ],
        "completion_ids": [list(reply.ids) for reply in replies],
    }
    with plugin.blamed():
        given = plugin.function(**_accepted(plugin.function, arguments))
        scores = given.tolist() if hasattr(given, "tolist") else given
    if not isinstance(scores, list | tuple) or len(scores) != len(replies):
        found = f"{len(scores)} rewards" if isinstance(scores, list | tuple) else f"{scores!r:.40}"
        raise plugin.fault(
            f"returned {found} for {len(replies)} completions. Return a list with one for each"
        )
    for score in scores:
        if score is not None and not (isinstance(score, numbers.Real | np.bool_) and math.isfinite(score)):
            raise plugin.fault(
                f"returned {score!r:.40}. Return a finite number, or None where it has no opinion"
            )
    return list(scores)


def _accepted(function: Callable[..., Any], arguments: dict[str, list]) -> dict[str, list]:
    parameters = inspect.signature(function).parameters
    takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
    return {name: value for name, value in arguments.items() if takes_all or name in parameters}
