"""Cleaning and encoding batches of text on several cores, with the results in order."""

import collections
import contextlib
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import TypeVar

from gpt_mesh.text.cleaning import Cleaning

_Task = TypeVar("_Task")
_Result = TypeVar("_Result")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def ordered_map(
    function: Callable[[_Task], _Result], tasks: Iterable[_Task], workers: int
) -> Generator[_Result, None, None]:
    """Threads, since the encoder runs outside the interpreter's lock. Only a few tasks are held at a time."""
    # Each worker is to use one core, not a pool of the encoder's own.
    previous = os.environ.get("TOKENIZERS_PARALLELISM")
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    pool = ThreadPoolExecutor(workers)
    running: collections.deque[Future[_Result]] = collections.deque()
    try:
        for task in tasks:
            running.append(pool.submit(function, task))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        if previous is None:
            os.environ.pop("TOKENIZERS_PARALLELISM", None)
        else:
            os.environ["TOKENIZERS_PARALLELISM"] = previous


@contextlib.contextmanager
def cleaner(cleaning: Cleaning, workers: int) -> Iterator[Callable[[list[str]], list[str]]]:
    """The cleaners are Python, so they need processes to run side by side."""
    if not cleaning or workers == 1:
        yield cleaning.apply
        return
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent) as pool:
        yield lambda texts: pool.submit(cleaning.apply, texts).result()


def _follow_parent() -> None:
    """Leaves Ctrl-C to the parent, and does not outlive a parent that was killed."""

    def wait() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()
