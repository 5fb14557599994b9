"""The errors that a user can fix, and the wording that they share."""

import difflib
from collections.abc import Iterable
from typing import Any


class InputError(ValueError):
    """Bad input. The message names the file, key or flag and the fix; the command line exits with 2."""


class RunError(RuntimeError):
    """A fault outside the input, such as a full disk. The command line prints it and exits with 1."""


def unreadable(path: str, error: OSError) -> InputError:
    return InputError(f"{path}: cannot be read ({error.strerror or error}).")


def reason_of(error: Any) -> str:
    """What a TensorFlow error says, without the names of its nodes."""
    return error.message.rpartition("}} ")[2].partition(" [Op:")[0].partition("\n")[0]


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or all of them when none is near."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(word[:200], choices, n=1, cutoff=0.6 if len(choices) <= 12 else 0)
    return f'Did you mean "{nearest[0]}"?' if nearest else f"Use one of: {', '.join(choices)}."
