"""SIGTERM, Ctrl-C and a closed terminal: the first asks a run to save and stop, and a second does not wait."""

import contextlib
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from typing import Any

from gpt_mesh.console import note
from gpt_mesh.host import runtime

_INSISTENT = (signal.SIGINT, signal.SIGTERM)
# A hang-up never cuts a save short: a terminal that closes may send several, or follow a Ctrl-C.
_HANG_UPS = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") else ()
# Launchers such as `timeout` deliver one signal twice: to the process, and to its group.
_ECHO_SECONDS = 1.0


@contextlib.contextmanager
def caught() -> Iterator[list[int]]:
    """Yields a list that gets the number of the first signal."""
    numbers: list[int] = []
    if threading.current_thread() is not threading.main_thread():
        yield numbers
        return
    hang_ups = [number for number in _HANG_UPS if signal.getsignal(number) != signal.SIG_IGN]  # See `nohup`.
    usual, first_at = {number: signal.getsignal(number) for number in (*_INSISTENT, *hang_ups)}, 0.0

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def catch(number: int, _: Any) -> None:
        nonlocal first_at
        if not numbers:
            numbers.append(number)
            first_at = time.monotonic()
        elif number in _INSISTENT and time.monotonic() - first_at > _ECHO_SECONDS:
            restore()
            signal.raise_signal(number)

    for number in usual:
        signal.signal(number, catch)
    try:
        with _answered_at_once() if runtime.owns_process() else contextlib.nullcontext():
            yield numbers
    finally:
        restore()


@contextlib.contextmanager
def _answered_at_once() -> Iterator[None]:
    """Answers signals on a thread, since Python runs a handler only once the step returns, maybe minutes later."""
    reader, writer = socket.socketpair()

    def watch() -> None:
        first_at = None
        while received := reader.recv(1):
            if received[0] not in (*_INSISTENT, *_HANG_UPS):
                continue
            if first_at is None:
                first_at = time.monotonic()
                note("Finishing the step and saving. To stop at once, interrupt again.")
            elif received[0] in _INSISTENT and time.monotonic() - first_at > _ECHO_SECONDS:
                note("Stopped without saving. The same command resumes from the last checkpoint.")
                os._exit(1)

    writer.setblocking(False)
    usual, watcher = signal.set_wakeup_fd(writer.fileno()), threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(usual)
        writer.shutdown(socket.SHUT_WR)
        watcher.join()
        writer.close()
        reader.close()
