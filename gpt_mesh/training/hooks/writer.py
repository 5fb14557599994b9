"""Writing a file that grows with the run. In a bucket, each append uploads the whole object again."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from gpt_mesh import files
from gpt_mesh.host import runtime

SECONDS_IN_A_BUCKET = 60.0
_REST = 20  # The pause after an upload, in multiples of its duration, so that uploads get rarer as the file grows.


class Writer:
    """Writes a local file at once, every `seconds` if asked; one in a bucket on a thread of its own."""

    def __init__(self, path: str, seconds: float) -> None:
        self._thread = ThreadPoolExecutor(1, "upload") if files.is_url(path) else None
        self._seconds = SECONDS_IN_A_BUCKET if self._thread else seconds
        self._due, self._last = time.monotonic() + self._seconds, runtime.finished(None)

    @property
    def is_due(self) -> bool:
        return self._last.done() and time.monotonic() >= self._due

    def submit(self, write: Callable[[], None]) -> Future:
        """Writes keep their order. After one has failed, each later call raises its error."""
        earlier = self._last

        def timed() -> None:
            earlier.result()
            started = time.monotonic()
            write()
            now = time.monotonic()
            self._due = now + (max(self._seconds, _REST * (now - started)) if self._thread else self._seconds)

        if self._thread is None or (earlier.done() and earlier.exception()):
            timed()
        else:
            self._last = self._thread.submit(timed)
        return self._last

    def wait(self) -> None:
        self._last.result()
