"""One epoch of LoRA on GSM8K's problems as chats, from the command to the saved result, against TRL's SFTTrainer."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import huggingface_hub
from cases import GPT_MESH
from rounds import Contender

PEERS = {
    "plain": {"per_device_train_batch_size": 8},
    "unpadded": {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8},
    "packed": {"packing": True, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3},
}
PEERS["compiled"] = PEERS["packed"] | {"torch_compile": True, "pad_to_multiple_of": 512}


def timed(command: list[str], chats: list[str]) -> tuple[float, int]:
    """Seconds and peak bytes, in a fresh folder. Compilers keep their caches from round to round."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        Path(folder, "train.jsonl").write_text("".join(chats[:-1]))
        Path(folder, "test.jsonl").write_text(chats[-1])
        started = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(log.read()[-3000:])
        return time.perf_counter() - started, usage.ru_maxrss * 1024


def chat(line: str) -> str:
    problem = json.loads(line)
    prompt = [{"role": "user", "content": problem["question"]}]
    return (
        json.dumps({"prompt": prompt, "completion": [{"role": "assistant", "content": problem["answer"]}]})
        + "\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", type=Path, help="GSM8K's train.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chats", type=int, default=96)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    chats = list(map(chat, args.problems.read_text().splitlines()[: args.chats + 1]))
    # Like TRL, it trains on every chat and evaluates nothing.
    keys = f"lora_rank=8 train_epochs=1 precision={args.precision} eval_datasets=test.jsonl eval_steps=0"
    commands = {"gpt-mesh": [*GPT_MESH, "finetune", f"hf:{args.model}", "train.jsonl", *keys.split()]}
    for name in args.peers:
        case = {"model": args.model, "precision": args.precision, "options": PEERS[name]}
        commands[f"TRL, {name}"] = Contender(name, "trl_tuning.py", case).command
    huggingface_hub.snapshot_download(args.model, allow_patterns=["*.json", "*.safetensors"])  # Untimed.
    runs = [{name: timed(command, chats) for name, command in commands.items()} for _ in range(args.rounds)]
    ours = statistics.median(run["gpt-mesh"][0] for run in runs)
    print(f"{'':16}{'ratio':>8}{'peak GB':>9}  seconds")
    for name in commands:
        seconds, peaks = zip(*(run[name] for run in runs), strict=True)
        each = ", ".join(f"{x:.1f}" for x in seconds)
        print(f"{name:16}{statistics.median(seconds) / ours:8.2f}{max(peaks) / 1e9:9.2f}  {each}")


if __name__ == "__main__":
    main()
