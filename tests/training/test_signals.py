import signal
import subprocess
import sys
import time

import pytest
from children import reaped, usual_signals

# Like a step of a large model, the hash does not return to Python for minutes.
LONG_STEP = """
import hashlib
from gpt_mesh.host import runtime
from gpt_mesh.training import signals
runtime.own_process()
with signals.caught():
    print(flush=True)
    hashlib.pbkdf2_hmac("sha512", b"", b"", 2**31 - 1)
"""


def long_step(ignored):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with usual_signals():
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        return subprocess.Popen([sys.executable, "-c", LONG_STEP], **pipes)


@pytest.mark.parametrize(
    ("number", "ignored"),
    [(signal.SIGINT, []), (signal.SIGTERM, []), (signal.SIGTERM, [signal.SIGHUP, signal.SIGINT])],
    ids=["SIGINT", "SIGTERM", "nohup"],
)
def test_in_a_long_step_a_signal_is_answered_and_a_second_one_stops_at_once(number, ignored):
    with reaped(long_step(ignored), seconds=120) as running:
        running.stdout.readline()
        if ignored:  # If this one were heard, the next would be the second.
            running.send_signal(signal.SIGHUP)
            time.sleep(1.2)
        running.send_signal(number)
        assert "Finishing the step" in running.stderr.readline()
        running.send_signal(number)  # An echo of the first.
        time.sleep(1.2)
        assert running.poll() is None
        running.send_signal(number)
        assert "Stopped without saving" in running.communicate()[1] and running.returncode == 1


def test_a_child_that_never_answers_is_killed_at_its_deadline():
    with reaped(long_step([]), seconds=0.5) as running:
        assert running.wait(timeout=60) == -signal.SIGKILL
