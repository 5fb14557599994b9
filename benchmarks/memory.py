"""Prints the memory that `gpt-mesh plan` gives a run beside the run's peak resident memory. For Linux.

    python benchmarks/memory.py [key=value ...]

The overrides apply to every case. Other work on the machine does not matter.
"""

import json
import os
import subprocess
import sys
import tempfile

from cases import GPT_MESH

GIB = 1 << 30
BASE = "gpt2_small datasets=python-docs train_steps=3 warmup_steps=0 eval_steps=0 steps_per_sample=0"
BYTES = "tokenizer=bytes n_vocab=257"
NARROW = f"{BYTES} n_embd=256 n_head=4 train_batch_size=16 n_ctx=512"
TWO_DEVICES = "n_layer=4 train_batch_size=4 n_ctx=128 device_count=2 mesh_shape=x:2 layout=batch:x"
CASES = {
    "124M": "train_batch_size=4 n_ctx=256",
    "narrow": NARROW,
    "narrow, recomputed": f"{NARROW} recompute_grad=true",
    "two devices": TWO_DEVICES,
    "two devices, sharded": f"{TWO_DEVICES} shard_state=all tokens_per_mb_per_replica=128",
    "llama": f"{BYTES} architecture=llama n_layer=3 n_embd=1024 n_head=8 train_batch_size=2",
}


def planned_bytes(arguments: list[str]) -> int:
    plan = json.loads(subprocess.check_output([*GPT_MESH, "plan", *arguments, "--json", "--no-measure"]))
    return plan["bytes_per_device"] * (2 if "device_count=2" in arguments else 1)


def peak_bytes(arguments: list[str]) -> int:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        command = [*GPT_MESH, "train", *arguments, f"model_path={folder}"]
        with subprocess.Popen(command, stdout=log, stderr=log) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read()[-3000:])
    return 1024 * usage.ru_maxrss


def main(*overrides: str) -> None:
    print(f"{'':24}{'plan, GiB':>10}{'peak':>8}{'error':>8}")
    for name, settings in CASES.items():
        arguments = [*BASE.split(), *settings.split(), *overrides]
        said, real = planned_bytes(arguments), peak_bytes(arguments)
        print(f"{name:24}{said / GIB:10.2f}{real / GIB:8.2f}{said / real - 1:+8.0%}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
