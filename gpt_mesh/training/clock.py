"""The moment from which `max_hours` counts."""

import contextlib
import time
from collections.abc import Iterator

_commands: list[float] = []


@contextlib.contextmanager
def command() -> Iterator[None]:
    """Marks a command's start, so that reading data and importing TensorFlow count too."""
    _commands.append(time.monotonic())
    try:
        yield
    finally:
        _commands.pop()


def start() -> float:
    """When the running command began. In a Python program, now."""
    return _commands[0] if _commands else time.monotonic()
