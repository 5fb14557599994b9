"""gpt-mesh beside its peers on this machine. Needs `pip install ".[test]"`, which brings PyTorch and JAX."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any

from rounds import Contender, interleave, print_table

from gpt_mesh import Config

PEERS = {
    "eager": ("PyTorch eager", "pytorch.py", {"compiled": False}),
    "compiled": ("PyTorch compiled", "pytorch.py", {"compiled": True}),
    "jax": ("JAX", "plain_jax.py", {}),
}
GPT_MESH = [sys.executable, "-m", "gpt_mesh"]


def training_case(args: argparse.Namespace, precision: str, shape: str, **overrides: Any) -> dict[str, Any]:
    config = Config.load(args.config)
    batch, n_ctx = map(int, shape.split("x"))
    is_small = config.n_embd < 256
    return {
        **{key: config[key] for key in ("n_layer", "n_head", "n_embd", "bias", "beta2")},
        "task": "train",
        "config": args.config,
        "n_vocab": config.n_vocab or 257,
        "batch": batch,
        "n_ctx": n_ctx,
        "precision": precision,
        "steps": args.steps or (100 if is_small else 2),
        "warm_up": 20 if is_small else 2,
        "overrides": {"datasets": os.path.abspath(args.data) if args.data else "python-docs", **overrides},
    }


def train(args: argparse.Namespace) -> None:
    """Training speed and memory against PyTorch and JAX."""
    for shape in args.shape or ["12x64" if args.config == "tiny" else "4x256"]:
        for precision in args.precision:
            case = training_case(args, precision, shape)
            ours, matmul = (
                Contender("gpt-mesh", "ours.py", case),
                Contender("matmul", "ours.py", case | {"task": "matmul"}),
            )
            peers = [
                Contender(name, worker, case | extra) for name, worker, extra in map(PEERS.get, args.peers)
            ]
            interleave([ours, *peers, matmul], args.rounds)
            print_table(f"{args.config}, batch {shape}, {precision}", [ours, *peers])
            width, layers = case["n_embd"], case["n_layer"]
            per_token = (
                6 * (12 * layers * width + case["n_vocab"]) * width + 12 * layers * width * case["n_ctx"]
            )
            flops = per_token * ours.median
            share, rate = flops / matmul.median, matmul.median / 1e9
            print(
                f"model FLOPs: {flops / 1e9:.0f} G/s, {share:.0%} of TensorFlow's matmul rate of {rate:.0f}"
            )


def sample(args: argparse.Namespace) -> None:
    """Greedy sampling from GPT-2 124M against transformers with its cache."""
    for batch in 1, 16:
        for precision in args.precision:
            case = {
                "task": "sample",
                "model": "openai-community/gpt2",
                "prompt": "The history of the city begins",
            }
            case |= {"batch": batch, "new_tokens": 128, "precision": precision}
            contenders = [
                Contender("gpt-mesh", "ours.py", case),
                Contender("transformers", "pytorch.py", case),
            ]
            interleave(contenders, args.rounds)
            print_table(f"sampling, batch {batch}, {precision}", contenders)


def devices(args: argparse.Namespace) -> None:
    """One device against two that share the same cores."""
    shape = (args.shape or ["4x256"])[0]
    for precision in args.precision:
        contenders = [
            Contender("one device", "ours.py", training_case(args, precision, shape, device_count=1))
        ]
        two = {"device_count": 2, "mesh_shape": "x:2"}
        for name, placement in {
            "data parallel": {"layout": "batch:x", "shard_state": "optimizer"},
            "tensor parallel": {"layout": "heads:x,intermediate_expanded:x,vocab:x"},
        }.items():
            contenders.append(
                Contender(name, "ours.py", training_case(args, precision, shape, **two, **placement))
            )
        interleave(contenders, args.rounds)
        print_table(f"{args.config}, batch {shape}, {precision}", contenders)


def context(args: argparse.Namespace) -> None:
    """Peak memory at a short and a long context, with equal tokens in a step."""
    for precision in args.precision:
        shapes = args.shape or ["8x1024", "1x8192"]
        cases = {
            shape: training_case(args, precision, shape) | {"warm_up": 1, "steps": 1} for shape in shapes
        }
        contenders = [Contender(f"batch {shape}", "ours.py", case) for shape, case in cases.items()]
        for contender in contenders:
            interleave([contender], 1)
        print_table(f"{args.config}, {precision}", contenders)


def start(args: argparse.Namespace) -> None:
    """Seconds from the command to the first step, and the pause that a checkpoint makes."""
    case = training_case(args, "auto", (args.shape or ["12x64" if args.config == "tiny" else "4x256"])[0])
    settings = [
        f"train_batch_size={case['batch']}",
        f"n_ctx={case['n_ctx']}",
        f"datasets={case['overrides']['datasets']}",
    ]
    settings += ["train_steps=9", "steps_per_checkpoint=4", "steps_per_sample=0", "eval_steps=0"]
    firsts, steps, stalls = [], [], []
    for _ in range(args.rounds):
        with tempfile.TemporaryDirectory() as folder:
            log, ends = os.path.join(folder, "metrics.jsonl"), [time.perf_counter()]
            command = [*GPT_MESH, "train", args.config, *settings, f"model_path={folder}"]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                while len(ends) < 9 and process.poll() is None:
                    time.sleep(0.002)
                    if os.path.exists(log):
                        with open(log) as lines:
                            ends += [time.perf_counter()] * (len(lines.readlines()) + 1 - len(ends))
            step = (ends[4] - ends[2]) / 2
            firsts.append(ends[1] - ends[0])
            steps.append(step)
            stalls.append(
                ends[8] - ends[4] - 4 * step
            )  # Also what a save in the background takes from later steps.
    for name, values in {
        "to the first step": firsts,
        "a step": steps,
        "lost to a checkpoint": stalls,
    }.items():
        print(f"{name:24}{statistics.median(values):7.2f} s ({min(values):.2f} to {max(values):.2f})")


def race(args: argparse.Namespace) -> None:
    """Wall time from the command to a held-out loss, against nanoGPT's CPU recipe in PyTorch. Needs --data TEXT."""
    text = os.path.abspath(args.data)
    case = training_case(argparse.Namespace(**vars(args) | {"config": "tiny"}), "float32", "12x64")
    times: dict[str, list[float]] = {}
    losses = {}
    with tempfile.TemporaryDirectory() as folder:
        tokenize = [
            "tokenize",
            text,
            "--output-dir",
            "data",
            "--tokenizer",
            "bytes",
            "--eval-fraction",
            "0.1",
        ]
        subprocess.run([*GPT_MESH, *tokenize], cwd=folder, check=True, capture_output=True)
        # One evaluation, at the end, of everything that is held out.
        settings = [
            "datasets=data",
            "steps_per_sample=0",
            "steps_per_checkpoint=0",
            "steps_per_eval=100000",
            "eval_steps=100000",
        ]
        for index in range(args.rounds):
            commands = {
                "gpt-mesh": [
                    *GPT_MESH,
                    "train",
                    args.config,
                    *settings,
                    f"seed={index}",
                    f"model_path=run{index}",
                ]
            }
            for precision in args.precision:
                for name, worker, extra in map(PEERS.get, set(args.peers) - {"jax"}):
                    recipe = case | extra | {"task": "recipe", "text": text, "precision": precision}
                    commands[f"{name}, {precision}"] = Contender(name, worker, recipe).command
            for name, command in commands.items():
                started = time.perf_counter()
                out = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout
                times.setdefault(name, []).append(time.perf_counter() - started)
                losses.setdefault(name, []).append(
                    float(out.split()[-1]) if name == "gpt-mesh" else json.loads(out)["loss"]
                )
    print(f"{'':28}{'seconds':>8}{'min':>8}{'max':>8}{'ratio':>8}{'worst loss':>12}")
    for name, seconds in times.items():
        middle = statistics.median(seconds)
        ratio = statistics.median(times["gpt-mesh"]) / middle
        print(
            f"{name:28}{middle:8.1f}{min(seconds):8.1f}{max(seconds):8.1f}{ratio:8.2f}{max(losses[name]):12.3f}"
        )


def main() -> None:
    tasks = {task.__name__: task for task in (train, sample, devices, context, start, race)}
    epilog = "\n".join(f"{name:9}{task.__doc__}" for name, task in tasks.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=epilog, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=tasks, nargs="?", default="train")
    parser.add_argument("--config", default="gpt2_small", help="a shipped config of the gpt2 architecture")
    parser.add_argument("--data", help="text to train on; when absent, the quick start's")
    parser.add_argument("--shape", nargs="+", metavar="BATCHxCONTEXT")
    parser.add_argument(
        "--precision", nargs="+", choices=["float32", "bfloat16"], help="when absent, those that are native"
    )
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="in a round")
    args = parser.parse_args()
    if args.task == "race" and not args.data:
        parser.error("race needs --data, a text file such as tiny Shakespeare")
    if not args.precision:
        plan = subprocess.run([*GPT_MESH, "plan", "tiny", "--json"], check=True, capture_output=True).stdout
        args.precision = ["float32"] + ["bfloat16"] * (json.loads(plan)["precision"] == "bfloat16")
    tasks[args.task](args)


if __name__ == "__main__":
    main()
