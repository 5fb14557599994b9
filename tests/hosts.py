"""Several real processes, on a private network that has only loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from children import DEADLINE_SECONDS, reaped, usual_signals

_HOLDER = """
import fcntl, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH14x", b"lo", 0x41))  # Brings loopback up.
print(flush=True)
sys.stdin.read()
"""
# A dead host is sometimes noticed only by its silence, and a test need not sit through the usual minute.
_IMPATIENT = """
from gpt_mesh.cli.main import main
from gpt_mesh.mesh import cluster
cluster.SILENCE_SECONDS = 15
main()
"""


class Network:
    def __init__(self, holder, children):
        self._children = children
        self.prefix = ["nsenter", f"--target={holder.pid}", "--user", "--preserve-credentials", "--net"]

    def start(self, command, **environment):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with usual_signals():
            process = subprocess.Popen(
                [*self.prefix, *map(str, command)], env=os.environ | environment, **pipes
            )
        return self._children.enter_context(reaped(process))

    @contextlib.contextmanager
    def ports_seen(self):
        """Yields a set that gains each address that listens, with the interface that it is tied to, if any."""
        seen, done = set(), threading.Event()

        def watch():
            while not done.wait(0.2):
                table = subprocess.check_output(
                    [*self.prefix, "ss", "-ltnH"], text=True, timeout=DEADLINE_SECONDS
                )
                seen.update(line.split()[3] for line in table.splitlines())

        with ThreadPoolExecutor(1) as pool:
            watching = pool.submit(watch)
            try:
                yield seen
            finally:
                done.set()
                watching.result()

    def start_two(self, *arguments):
        """The command line, as two hosts of TF_CONFIG."""
        cluster = {"worker": ["127.0.0.1:7001", "127.0.0.1:7002"]}
        tasks = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(2)]
        return [self.start([sys.executable, "-c", _IMPATIENT, *arguments], TF_CONFIG=task) for task in tasks]


@contextlib.contextmanager
def private_network():
    """No process that is started in it outlives it."""
    if not all(map(shutil.which, ("unshare", "nsenter", "ss"))):
        pytest.skip("needs Linux's network namespaces, util-linux and iproute2")
    command = ["unshare", "--map-root-user", "--net", sys.executable, "-c", _HOLDER]
    with contextlib.ExitStack() as children:
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        children.enter_context(reaped(holder, 6 * DEADLINE_SECONDS))
        if not holder.stdout.readline():
            pytest.skip("may not create a network namespace")
        yield Network(holder, children)


def finish(processes, status=0, seconds=DEADLINE_SECONDS):
    """Waits for all, and returns each one's stdout and stderr."""
    try:
        outputs = [process.communicate(timeout=seconds) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [status] * len(processes), outputs
    return outputs
