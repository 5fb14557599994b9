"""Keeping TensorFlow's server to one interface. Left alone, it listens on all, and has no setting for that."""

import ctypes
import platform
import select
import socket
import struct
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from gpt_mesh.console import note

# By machine, Linux's numbers for the calls `seccomp` and `listen`.
_CALLS = {"x86_64": (317, 50), "aarch64": (277, 201)}
_NO_NEW_PRIVILEGES, _SET_FILTER, _WITH_LISTENER = 38, 1, 8
_NOTIFY, _ALLOW, _CONTINUE = 0x7FC00000, 0x7FFF0000, 1
_RECEIVE, _SEND = 0xC0502100, 0xC0182101


def confined(start: Callable[[], Any], interface: str | None) -> Any:
    """Calls `start` on a thread whose every `listen` Linux holds up, until we have tied that socket to `interface`."""
    watched: Future[int] = Future()

    def run() -> Any:
        watched.set_result(_watch_this_thread() if interface else -1)
        return start()

    result = ThreadPoolExecutor(1).submit(run)
    if interface and watched.result() >= 0:
        threading.Thread(target=_tie_each, args=(watched.result(), interface), daemon=True).start()
    else:
        note("This process's port is open on every interface, and has no authentication. Firewall it.")
    return result.result()


def _watch_this_thread() -> int:
    """A descriptor that reports each `listen` of this thread and of those that it starts, or -1."""
    if sys.platform != "linux" or platform.machine() not in _CALLS:
        return -1
    (seccomp, listen), libc = _CALLS[platform.machine()], ctypes.CDLL(None)
    # In BPF: load the call's number; if it is `listen`, notify; else allow.
    code = [(0x20, 0, 0, 0), (0x15, 0, 1, listen), (0x06, 0, 0, _NOTIFY), (0x06, 0, 0, _ALLOW)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in code))
    libc.prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    return libc.syscall(
        seccomp, _SET_FILTER, _WITH_LISTENER, struct.pack("HP", len(code), ctypes.addressof(program))
    )


def _tie_each(reports: int, interface: str) -> None:
    import fcntl

    poll = select.poll()
    poll.register(reports)
    while poll.poll()[0][1] & select.POLLIN:  # Until the last of those threads ends.
        call, descriptor = struct.unpack("Q24xQ40x", fcntl.ioctl(reports, _RECEIVE, bytes(80)))
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as server:
            server.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
        fcntl.ioctl(reports, _SEND, struct.pack("QqiI", call, 0, 0, _CONTINUE))
