"""The errors that a user can fix, and the wording that they share."""

import difflib
from collections.abc import Iterable
from typing import Any

_MOST_LISTED = 30


class InputError(ValueError):
    """Bad input. The message names the file, key or flag and the fix; the command line exits with 2."""


class Halt(InputError):
    """Bad input that shows only during a run, which saves before it stops."""


class RunError(RuntimeError):
    """A fault outside the input, such as a full disk. The command line prints it and exits with 1."""


def unreadable(path: str, error: OSError) -> InputError:
    return InputError(f"{path}: cannot be read ({error.strerror or error}).")


def reason_of(error: Any) -> str:
    """What a TensorFlow error says, without the names of its nodes."""
    return error.message.rpartition("}} ")[2].partition(" [Op:")[0].partition("\n")[0]


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names a known word if one is near, or else lists them if they are few."""
    choices, word = sorted(known), word[:200]
    # Among many words, some are always a little alike.
    near = difflib.get_close_matches(word, choices, n=1, cutoff=0.6 if len(choices) <= 12 else 0.75)
    longer = [choice for choice in choices if f"_{word}_" in f"_{choice}_"]
    if near or longer:
        return f'Did you mean "{near[0] if near else min(longer, key=len)}"?'
    return (
        f"Use one of: {', '.join(choices)}." if len(choices) <= _MOST_LISTED else "No known name is near it."
    )
