"""A user's hooks, which run before a step is recorded so that they can add to its metrics."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpt_mesh.console import note
from gpt_mesh.hook import Hook


class UserHooks:
    def __init__(self, hooks: Sequence[Hook] = ()) -> None:
        self.hooks, self._refused = hooks, set[Any]()
        self.needs_weights = any(getattr(hook, "needs_weights", True) for hook in hooks)

    def add_to(self, metrics: dict[str, Any]) -> None:
        theirs = dict(metrics)  # A copy, since resuming relies on the run's own fields.
        try:
            for hook in self.hooks:
                hook.after_step(theirs)
        finally:
            for key in [key for key in theirs if key not in metrics]:
                metrics |= self._as_json(key, theirs[key])

    def _as_json(self, key: Any, value: Any) -> dict[str, Any]:
        try:
            return json.loads(json.dumps({key: value}, default=_as_list))
        except (TypeError, ValueError):
            if key not in self._refused:
                note(f"A hook's metric {key!r} is not logged: it must be a number, text, or a list of those.")
            self._refused.add(key)
            return {}


def _as_list(value: Any) -> Any:
    """Arrays and tensors become numbers or lists."""
    array = np.asarray(value)
    if array.dtype == object:
        raise TypeError
    return array.tolist()
