"""The comparisons that time whole commands, start-up included."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cases import GPT_MESH, PEERS, shapes, training_case
from rounds import Contender


def start(args: argparse.Namespace) -> None:
    """Seconds from the command to the first step, and the pause that a checkpoint makes."""
    runs = [_ends_of_steps(args, 5, "steps_per_checkpoint=3") for _ in range(args.rounds)]
    _print_seconds("to the first step", [ends[0] for ends in runs])
    _print_seconds("a step", [(ends[2] - ends[0]) / 2 for ends in runs])
    # Over two steps, since a save that goes on in the background takes from those too.
    _print_seconds("lost to a checkpoint", [(ends[4] - ends[2]) - (ends[2] - ends[0]) for ends in runs])


def depth(args: argparse.Namespace) -> None:
    """Seconds from the command to the first step, as the layers grow."""
    seconds: dict[int, list[float]] = {4: [], 16: [], 64: []}
    for _ in range(args.rounds):
        for layers, values in seconds.items():
            values += _ends_of_steps(args, 1, f"n_layer={layers}")
    for layers, values in seconds.items():
        _print_seconds(f"{layers} layers", values)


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


def recipes(args: argparse.Namespace) -> None:
    """`tiny_modern` against --config, from the command to the loss on all held-out text. Seeds count from 100."""
    print(f"{'':16}{'seed':>6}{'loss':>8}{'command':>10}{'steps':>8}")
    for seed in range(100, 100 + args.rounds):
        for config in "tiny_modern", args.config:
            with tempfile.TemporaryDirectory() as folder:
                settings = f"datasets={args.data}", "eval_steps=100000", "steps_per_sample=0", f"seed={seed}"
                started = time.perf_counter()
                command = [*GPT_MESH, "train", config, *settings, f"model_path={folder}"]
                subprocess.run(command, check=True, capture_output=True)
                seconds = time.perf_counter() - started
                first, *rest = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
            steps = sum(first["tokens"] / line["tokens_per_second"] for line in rest)
            print(
                f"{config:16}{seed:6}{rest[-1]['eval_loss']:8.3f}{seconds:8.1f} s{steps:6.1f} s", flush=True
            )


def _ends_of_steps(args: argparse.Namespace, count: int, *settings: str) -> list[float]:
    """Seconds from the command until each of the first steps is logged."""
    case = training_case(args, "auto", shapes(args)[0])
    settings += (
        f"train_batch_size={case['batch']}",
        f"n_ctx={case['n_ctx']}",
        "steps_per_sample=0",
        "eval_steps=0",
    )
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as errors:
        log, started, ends = Path(folder, "metrics.jsonl"), time.perf_counter(), []
        settings += f"datasets={case['overrides']['datasets']}", f"model_path={folder}"
        with subprocess.Popen([*GPT_MESH, "train", args.config, *settings], stderr=errors) as process:
            while len(ends) < count:
                if process.poll() is not None:
                    errors.seek(0)
                    sys.exit(f"Training ended early:\n{errors.read()}")
                time.sleep(0.002)
                logged = log.read_text().count("\n") if log.exists() else 0
                ends += [time.perf_counter() - started] * (logged - len(ends))
            process.kill()
    return ends[:count]


def _print_seconds(name: str, values: list[float]) -> None:
    print(f"{name:24}{statistics.median(values):7.2f} s ({min(values):.2f} to {max(values):.2f})")
