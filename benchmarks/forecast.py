"""Prints the time that `gpt-mesh plan` gives a run beside the time that the run then takes.

    python benchmarks/forecast.py [key=value ...] [--cases tiny 124M 124M-accumulated]

Both are whole commands in fresh processes, one after the other, each with an empty cache of compiled programs.
The machine must be idle. The status is 1 if a forecast is off by more than 25%.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 0.25
GPT2 = ["gpt2_small", "datasets=python-docs", "warmup_steps=2", "eval_steps=2", "eval_batch_size=2"]
CASES = {
    "tiny": ["tiny"],
    "124M": [*GPT2, "n_ctx=256", "train_batch_size=4", "train_steps=30", "steps_per_checkpoint=15"],
    # `plan` times only a part of such a step.
    "124M-accumulated": [*GPT2, "train_batch_tokens=16384", "train_steps=4"],
}


def timed(*arguments: str) -> tuple[float, str]:
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"GPT_MESH_CACHE": f"{folder}/cache", "PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-m", "gpt_mesh", *arguments, f"model_path={folder}/run"]
        started = time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode:
            sys.exit(done.stderr)
        return time.perf_counter() - started, done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("overrides", metavar="key=value", nargs="*", help="for every case; give them first")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    args = parser.parse_args()
    print(f"{'':18}{'plan took':>11}{'plan says':>11}{'run took':>11}{'error':>8}  plan's parts")
    errors = []
    for name in args.cases:
        planning, output = timed("plan", "--json", *CASES[name], *args.overrides)
        if (plan := json.loads(output))["timing"] != "measured":
            sys.exit(f"{name}: plan could not measure it on this machine.")
        real, said = timed("train", *CASES[name], *args.overrides)[0], 3600 * plan["hours"]
        errors.append(said / real - 1)
        parts = ", ".join(f"{part} {seconds:.1f}" for part, seconds in plan["seconds_by_part"].items())
        print(
            f"{name:18}{planning:>9.1f} s{said:>9.1f} s{real:>9.1f} s{errors[-1]:>+8.0%}  {parts}", flush=True
        )
    sys.exit(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    main()
