"""llama.cpp on our export of the model, for inference.py. Its own benchmark times the tokens, and draws none."""

import json
import os
import subprocess
import sys

from protocol import CASE, report, wait_for_round

export = ["export", f"hf:{CASE.model}", "--output-dir", "out", "--format", "gguf", "--dtype", CASE.precision]
subprocess.run([sys.executable, "-m", "gpt_mesh", *export], check=True, stdout=sys.stderr)
options = f"-m out/model.gguf -c {CASE.batch * (CASE.new_tokens + 128)} -t {len(os.sched_getaffinity(0))}"
options += f" -npp 5 -ntg {CASE.new_tokens} -npl {CASE.batch} --output-format jsonl"
report()
while True:
    wait_for_round()
    with subprocess.Popen(["llama-batched-bench", *options.split()], stdout=subprocess.PIPE) as process:
        result = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    report(rate=CASE.batch * CASE.new_tokens / result["t"], peak_bytes=usage.ru_maxrss * 1024)
