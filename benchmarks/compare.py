"""gpt-mesh beside its peers on this machine. Needs `pip install ".[test]"`, which brings PyTorch and JAX."""

import argparse
import json
import subprocess

from cases import GPT_MESH, PEERS, shapes, training_case
from rounds import Contender, interleave, print_table
from wall_clock import depth, race, recipes, start

from gpt_mesh.config.reading import parse_overrides
from gpt_mesh.host.accelerators import nvidia_gpu_present


def train(args: argparse.Namespace) -> None:
    """Training speed and memory against PyTorch and JAX; --set changes keys."""
    for shape in shapes(args):
        for precision in args.precision:
            case = training_case(args, precision, shape, **parse_overrides(args.set))
            ours, matmul = (
                # Suspending a process does not stop its GPU, whose memory also shows only from within.
                Contender("gpt-mesh", "ours.py" if nvidia_gpu_present() else "command.py", case),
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
                f"model FLOPs: {flops / 1e9:.0f} G/s, {share:.0%} of our runtime's matmul rate of {rate:.0f}"
            )


def lora(args: argparse.Namespace) -> None:
    """LoRA on SmolLM2-135M-Instruct against peft, and against tuning all weights."""
    model, shape = "HuggingFaceTB/SmolLM2-135M-Instruct", shapes(args)[0]
    for precision in args.precision:
        full = training_case(args, precision, shape, init_from=f"hf:{model}")
        adapted = full | {"overrides": full["overrides"] | {"lora_rank": 8}}
        contenders = [
            Contender("gpt-mesh, LoRA", "ours.py", adapted),
            Contender("peft", "pytorch.py", full | {"task": "lora", "model": model, "rank": 8}),
            Contender("gpt-mesh, all weights", "ours.py", full),
        ]
        interleave(contenders, args.rounds)
        print_table(f"{model}, batch {shape}, {precision}", contenders)


def experts(args: argparse.Namespace) -> None:
    """A mixture of 32 experts with top-4, against a dense model with the same active weights."""
    model = {"architecture": "llama", "n_layer": 4, "n_embd": 512, "n_head": 8, "n_inner": 2048}
    model |= {"tokenizer": "bytes", "n_vocab": 257}  # So that the head hides nothing.
    mixture = {"moe_num_experts": 32, "moe_top_k": 4, "moe_hidden_size": 512}
    for precision in args.precision:
        for shape in shapes(args):
            dense = training_case(args, precision, shape, **model)
            sparse = training_case(args, precision, shape, **model, moe_layers="all", moe_params=mixture)
            contenders = [Contender("dense", "ours.py", dense), Contender("mixture", "ours.py", sparse)]
            interleave(contenders, args.rounds)
            print_table(f"batch {shape}, {precision}", contenders)


def devices(args: argparse.Namespace) -> None:
    """One device against two that share the same cores."""
    shape = shapes(args)[0]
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


def scan(args: argparse.Namespace) -> None:
    """Layers in a loop against unrolled ones; --set changes keys."""
    shape, overrides = shapes(args)[0], parse_overrides(args.set)
    for precision in args.precision:
        contenders = [
            Contender(name, "ours.py", training_case(args, precision, shape, **overrides, scan_layers=loops))
            for name, loops in (("in a loop", True), ("unrolled", False))
        ]
        interleave(contenders, args.rounds)
        print_table(f"{args.config}, batch {shape}, {precision}", contenders)


def stages(args: argparse.Namespace) -> None:
    """Two pipeline stages with 8 micro-batches against data parallelism, on a model of bytes, whose head is small."""
    shape = (args.shape or ["32x256"])[0]
    batch, n_ctx = map(int, shape.split("x"))
    model = {"n_layer": 8, "n_embd": 512, "n_head": 8, "n_vocab": None, "tokenizer": "bytes"}
    placements = {
        "stages": {"layout": "layers:x", "tokens_per_mb_per_replica": batch * n_ctx // 8},
        "data parallel": {"layout": "batch:x"},
    }
    for precision in args.precision:
        common = model | {"device": "cpu", "device_count": 2, "mesh_shape": "x:2"}
        contenders = [
            Contender(name, "ours.py", training_case(args, precision, shape, **common, **placement))
            for name, placement in placements.items()
        ]
        interleave(contenders, args.rounds)
        print_table(f"8 layers of width 512, batch {shape}, {precision}", contenders)


def context(args: argparse.Namespace) -> None:
    """Peak memory at a short and a long context, with equal tokens in a step."""
    for precision in args.precision:
        for shape in args.shape or ["8x1024", "1x8192"]:
            contender = Contender(shape, "ours.py", training_case(args, precision, shape) | {"warm_up": 1})
            interleave([contender], 0)
            peak = contender.device_bytes or contender.peak_bytes
            print(f"{args.config}, batch {shape}, {precision}: {peak / 1e9:.2f} GB", flush=True)


def main() -> None:
    tasks = {
        task.__name__: task
        for task in (train, lora, experts, devices, scan, stages, context, start, depth, race, recipes)
    }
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
    parser.add_argument("--set", nargs="+", default=[], metavar="key=value", help="for train and scan")
    args = parser.parse_args()
    if args.set and args.task not in ("train", "scan"):
        parser.error("--set is for train and scan")
    if len(args.shape or []) > 1 and args.task not in ("train", "experts", "context"):
        parser.error(f"{args.task} takes one --shape")
    if args.task in ("race", "recipes") and not args.data:
        parser.error(f"{args.task} needs --data, a text file such as tiny Shakespeare")
    if args.precision and args.task in ("start", "depth", "recipes"):
        parser.error(f"{args.task} chooses its own precision; leave out --precision")
    if not args.precision:
        plan = subprocess.check_output([*GPT_MESH, "plan", "tiny", "--json", "--no-measure"])
        args.precision = ["float32"] + ["bfloat16"] * (json.loads(plan)["precision"] == "bfloat16")
    tasks[args.task](args)


if __name__ == "__main__":
    main()
