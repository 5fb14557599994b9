"""Sampling and scoring beside transformers and lm-evaluation-harness. Needs `pip install ".[test]"`."""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from typing import Any

from rounds import Contender, interleave, print_table
from workers.texts import passages

from gpt_mesh.tokenizer import load_tokenizer

OURS, THEIRS = "ours_inference.py", "pytorch_inference.py"


def sample(args: argparse.Namespace) -> None:
    """Greedy sampling after short prompts, one batch at a time. Also against llama.cpp, if it is installed."""
    for batch in args.batch:
        case = _case(args, "sample", batch=batch, prompts=[batch, 5, 5], new_tokens=args.new_tokens)
        contenders = [Contender("gpt-mesh", OURS, case), Contender("transformers", THEIRS, case)]
        if shutil.which("llama-batched-bench"):
            contenders.append(Contender("llama.cpp", "llama_cpp.py", case))
        interleave(contenders, args.rounds)
        print_table(f"sampling, batch {batch}, {args.precision}", contenders)


def prompts(args: argparse.Namespace) -> None:
    """Greedy sampling after prompts of very different lengths."""
    case = _case(args, "sample", prompts=[args.prompts, 4, args.longest], new_tokens=args.new_tokens)
    contenders = [
        Contender(f"{name}, batch {batch}", worker, case | {"batch": batch})
        for name, worker in (("gpt-mesh", OURS), ("transformers", THEIRS))
        for batch in args.batch
    ]
    interleave(contenders, args.rounds)
    print_table(f"{args.prompts} prompts of 4 to {args.longest} words, {args.precision}", contenders)


def score(args: argparse.Namespace) -> None:
    """The last words of short texts, as in LAMBADA. The rate counts all of the texts' tokens."""
    tokenizer = load_tokenizer(f"hf:{args.model}")
    tokens = sum(len(tokenizer.encode(context + word)) for context, word in passages(args.texts))
    case = _case(args, "score", texts=args.texts, tokens=tokens)
    peers = [Contender(f"harness, batch {batch}", THEIRS, case | {"batch": batch}) for batch in args.batch]
    contenders = [Contender("gpt-mesh", OURS, case), *peers]
    interleave(contenders, args.rounds)
    print_table(f"{args.texts} texts, {tokens:,} tokens, {args.precision}", contenders)


def estimators(args: argparse.Namespace) -> None:
    """The peak memory of a process after each Estimator that it makes, trains, samples and drops."""
    command = Contender("gpt-mesh", OURS, _case(args, "estimators")).command
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(command, cwd=folder, stderr=log, **pipes) as process,
    ):
        process.stdin.write("\n" * (args.count - 1))
        process.stdin.close()
        for number, line in enumerate(process.stdout, 1):
            print(f"{number:3}{json.loads(line)['peak_bytes'] / 1e6:8,.0f} MB", flush=True)
        if process.wait():
            log.seek(0)
            sys.exit(log.read()[-3000:])


def _case(args: argparse.Namespace, task: str, **values: Any) -> dict[str, Any]:
    return {"task": task, "model": getattr(args, "model", None), "precision": args.precision, **values}


def main() -> None:
    model = "openai-community/gpt2"
    defaults = {
        sample: {"model": model, "rounds": 3, "batch": [1, 16], "new_tokens": 128},
        prompts: {
            "model": model,
            "rounds": 2,
            "batch": [16],
            "new_tokens": 32,
            "prompts": 64,
            "longest": 448,
        },
        score: {"model": model, "rounds": 1, "batch": [4, 16], "texts": 200},
        estimators: {"count": 50},
    }
    parser = argparse.ArgumentParser(description=__doc__)
    tasks = parser.add_subparsers(required=True, metavar="TASK")
    for task, flags in defaults.items():
        own = tasks.add_parser(task.__name__, help=task.__doc__, description=task.__doc__)
        own.set_defaults(task=task)
        own.add_argument("--precision", choices=["float32", "bfloat16"], default="float32")
        for name, value in flags.items():
            kind = {"type": int, "nargs": "+"} if isinstance(value, list) else {"type": type(value)}
            own.add_argument(
                f"--{name.replace('_', '-')}", default=value, help="default: %(default)s", **kind
            )
    args = parser.parse_args()
    args.task(args)


if __name__ == "__main__":
    main()
