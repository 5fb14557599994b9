"""Notes and progress on stderr: a bar on a terminal, plain lines in a log."""

import contextlib
import contextvars
import errno
import io
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from tqdm import tqdm

_shows_notes = contextvars.ContextVar("shows_notes", default=True)
_said: set[str] = set()


def note(message: str) -> None:
    """Never fails: work goes on when its terminal or its pipe has closed."""
    if _shows_notes.get():
        _write(message)


def note_once(message: str) -> None:
    if _shows_notes.get() and message not in _said:
        _said.add(message)
        _write(message)


@contextlib.contextmanager
def without_notes() -> Iterator[None]:
    """Progress still shows."""
    token = _shows_notes.set(False)
    try:
        yield
    finally:
        _shows_notes.reset(token)


def _write(message: str) -> None:
    try:
        tqdm.write(message, file=sys.stderr)
    except OSError as error:
        if _reader_has_left(error):
            discard(sys.stderr)


def discard(stream: TextIO) -> None:
    """Sends a stream nowhere from now on, along with what it still buffers."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


@contextlib.contextmanager
def outlasting_stdout() -> Iterator[None]:
    """Inside, `print` does not fail when nobody reads it any more."""
    with contextlib.redirect_stdout(_Outlasting(sys.stdout)):
        try:
            yield
        finally:
            sys.stdout.flush()  # Or Python would try at its exit, and change the status.


def _reader_has_left(error: OSError) -> bool:
    return isinstance(error, ConnectionError) or error.errno == errno.EIO  # A closed terminal gives EIO.


class _Outlasting:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def _try(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            if not _reader_has_left(error):
                raise
            discard(self._stream)


class ProgressBar(tqdm):
    """Work that ends within a second shows nothing. A log gets a line every ten seconds."""

    monitor_interval = 0  # Starts no thread.
    advance = tqdm.update

    def __init__(self, label: str, total: int | None, done: int = 0, unit: str = "B") -> None:
        log = {"file": _Lines(), "delay": 10, "mininterval": 10, "ncols": 0, "position": 0}
        style = {"delay": 1} if sys.stderr.isatty() else log
        super().__init__(
            None, label, total, False, initial=done, unit=unit, unit_scale=True, miniters=0, **style
        )

    def reach(self, done: int, detail: str = "") -> None:
        self.set_postfix_str(detail, refresh=False)
        self.update(done - self.n)


class _Lines(io.StringIO):
    """Prints each state of a bar on a line of its own."""

    def write(self, text: str) -> int:
        if text.strip():
            _write(text.strip())
        return len(text)
