"""Noticing that another host has gone, and ending with a message.

PJRT's processes share a store on the first host, and XLA aborts one that loses it. So they reach it through us: each
has one connection to the first host, whose end is the sign, and which XLA never sees.
"""

import contextlib
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from gpt_mesh.console import note
from gpt_mesh.errors import RunError
from gpt_mesh.mesh import cluster
from gpt_mesh.mesh.faults import HOST_IS_GONE

_GRACE_SECONDS = 5  # A host that has finished may leave while the others read their last results.
_waits: set[object] = set()


def connect(peers: cluster.Cluster, serve: Callable[[str], None]) -> str:
    """Returns the store's local address. The first process has `serve` start it there."""
    name, (host, _, port) = f"gpt-mesh-{secrets.token_hex()}", peers.addresses[0].rpartition(":")
    if peers.rank == 0:
        serve(f"unix-abstract:{name}")
        with socket.create_server((peers.own_ip, int(port))) as server:
            server.settimeout(cluster.MEETING_SECONDS)
            for _ in peers.addresses[1:]:
                remote, local = _in_time(server.accept, peers)[0], socket.socket(socket.AF_UNIX)
                local.connect(f"\0{name}")
                _start(_carry, remote, lambda local=local: local)
    else:
        remote = _in_time(lambda: socket.create_connection((host, int(port))), peers)
        server = socket.create_server(f"\0{name}", family=socket.AF_UNIX)
        _start(_carry, remote, lambda: server.accept()[0])
    return f"unix-abstract:{name}"


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    """Marks a call that may never return without the other hosts."""
    _waits.add(call := object())
    try:
        yield
    finally:
        _waits.discard(call)


def _in_time(meet: Callable[[], Any], peers: cluster.Cluster) -> Any:
    deadline = time.monotonic() + cluster.MEETING_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            return meet()
        time.sleep(0.1)
    raise RunError(f"Not all processes came to {peers.addresses[0]}. Start the same command on every host.")


def _carry(remote: socket.socket, open_local: Callable[[], socket.socket]) -> None:
    remote.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {socket.TCP_NODELAY: 1, socket.TCP_KEEPIDLE: 5, socket.TCP_KEEPINTVL: 5}
    for option, value in (options | {socket.TCP_USER_TIMEOUT: 1000 * cluster.SILENCE_SECONDS}).items():
        remote.setsockopt(socket.IPPROTO_TCP, option, value)
    local = open_local()
    _start(_copy, local, remote)
    _copy(remote, local)
    while True:
        earlier = set(_waits)
        time.sleep(_GRACE_SECONDS)
        if earlier & _waits:
            note(f"error: {HOST_IS_GONE}")
            os._exit(1)


def _copy(source: socket.socket, target: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)


def _start(function: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, daemon=True).start()
