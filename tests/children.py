"""Child processes that no test waits for, or leaves running, for ever."""

import contextlib
import signal
import threading

DEADLINE_SECONDS = 600


@contextlib.contextmanager
def reaped(process, seconds=DEADLINE_SECONDS):
    """Kills the process at the end, or at the deadline, which ends every wait for it and for its output."""
    watchdog = threading.Timer(seconds, process.kill)
    watchdog.start()
    with process:
        try:
            yield process
        finally:
            watchdog.cancel()
            process.kill()


@contextlib.contextmanager
def usual_signals():
    """As in a terminal. Under `nohup ... &` SIGHUP and SIGINT are ignored, and children inherit that."""
    usual = {
        signal.SIGHUP: signal.SIG_DFL,
        signal.SIGINT: signal.default_int_handler,
        signal.SIGTERM: signal.SIG_DFL,
    }
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
