import signal
import subprocess
import sys
import time

import pytest

# Like a step of a large model, the hash does not return to Python for minutes.
LONG_STEP = """
import hashlib
from gpt_mesh import runtime
from gpt_mesh.training import signals
runtime.own_process()
with signals.caught():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_in_a_long_step_a_signal_is_answered_and_a_second_one_stops_at_once(number):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    running = subprocess.Popen([sys.executable, "-c", LONG_STEP], **pipes)
    try:
        running.stdout.readline()
        running.send_signal(number)
        assert "Finishing the step" in running.stderr.readline()
        running.send_signal(number)  # An echo of the first.
        time.sleep(1.2)
        assert running.poll() is None
        running.send_signal(number)
        assert "Stopped without saving" in running.communicate(timeout=60)[1] and running.returncode == 1
    finally:
        running.kill()
