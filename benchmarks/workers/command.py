"""`gpt-mesh train` itself, timed from outside by its log, and suspended between rounds. For CPUs, on Linux."""

import atexit
import json
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from protocol import CASE, report, training_settings

LOG = Path("run", "metrics.jsonl")


def run_until(process: subprocess.Popen, step: int) -> int:
    """Lets the command work until it has logged `step`, and returns the last step in its log."""
    process.send_signal(signal.SIGCONT)
    size = logged = 0
    while logged < step:
        if process.poll() is not None:
            sys.exit("gpt-mesh train ended early.")
        time.sleep(0.005)
        if LOG.exists() and size < (size := LOG.stat().st_size):
            logged = LOG.read_bytes().count(b"\n")
    process.send_signal(signal.SIGSTOP)
    return logged


def peak_bytes(process: subprocess.Popen) -> int:
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])


def main() -> None:
    settings = training_settings() | {"model_path": str(LOG.parent)}
    pairs = [
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    ]
    command = [sys.executable, "-m", "gpt_mesh", "train", CASE.config, *pairs]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr)
    atexit.register(lambda: (process.kill(), process.wait()))
    done = run_until(process, CASE.warm_up)
    report(peak_bytes=peak_bytes(process))
    while sys.stdin.readline():
        started, before = time.perf_counter(), done
        done = run_until(process, before + CASE.steps)
        rate = (done - before) * CASE.batch * CASE.n_ctx / (time.perf_counter() - started)
        report(rate=rate, peak_bytes=peak_bytes(process))


main()
