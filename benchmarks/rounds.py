"""Running contenders in turn, round after round, so that a noisy machine treats them alike."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Contender:
    name: str
    worker: str
    case: dict[str, Any]
    rates: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    device_bytes: int = 0  # The peak on a GPU.

    @property
    def median(self) -> float:
        return statistics.median(self.rates)

    @property
    def command(self) -> list[str]:
        return [sys.executable, str(Path(__file__).parent / "workers" / self.worker), json.dumps(self.case)]


def interleave(contenders: list[Contender], rounds: int) -> None:
    """Each has its own process and folder, and only one works at a time."""
    with contextlib.ExitStack() as stack:
        started = []
        for contender in contenders:
            print(f"warming up {contender.name}", file=sys.stderr)
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process = stack.enter_context(subprocess.Popen(contender.command, cwd=folder, text=True, **pipes))
            _answer(contender, process, log)
            started.append((contender, process, log))
        for _ in range(rounds):
            for contender, process, log in started:
                print(file=process.stdin, flush=True)
                contender.rates.append(_answer(contender, process, log)["rate"])


def print_table(title: str, contenders: list[Contender], unit: str = "tokens/s") -> None:
    """The ratio is the first contender's median over each one's."""
    on_gpu = any(each.device_bytes for each in contenders)
    header = f"{'':24}{unit:>10}{'min':>10}{'max':>10}{'ratio':>8}{'peak GB':>9}"
    print(f"\n{title}\n{header}" + f"{'GPU GB':>9}" * on_gpu)
    for each in contenders:
        rates = "".join(
            f"{rate:10,.{0 if rate > 200 else 1}f}"
            for rate in (each.median, min(each.rates), max(each.rates))
        )
        memory = f"{each.peak_bytes / 1e9:9.2f}" + f"{each.device_bytes / 1e9:9.2f}" * on_gpu
        print(f"{each.name:24}{rates}{contenders[0].median / each.median:8.2f}{memory}", flush=True)


def _answer(contender: Contender, process: subprocess.Popen, log: Any) -> dict[str, Any]:
    line = process.stdout.readline()
    if not line:
        log.seek(0)
        sys.exit(f"{contender.name} failed:\n{log.read()[-3000:]}")
    answer = json.loads(line)
    contender.peak_bytes, contender.device_bytes = answer["peak_bytes"], answer["device_bytes"]
    return answer
