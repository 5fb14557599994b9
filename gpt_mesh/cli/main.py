"""The `gpt-mesh` command: its subcommands, and how errors reach the user."""

import argparse
import contextlib
import importlib.metadata
import io
import os
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from gpt_mesh import console
from gpt_mesh.cli import check, compare, data, evaluate, export, finetune, inspect, plan, sample, serve, train
from gpt_mesh.cli.arguments import add_plugin, load_plugins
from gpt_mesh.errors import InputError, RunError
from gpt_mesh.host import runtime
from gpt_mesh.training import clock

_COMMANDS = {
    "train": ("Train, or resume if model_path holds a checkpoint.", train.add, train.run),
    "finetune": ("Tune a model on conversations, pairs or text.", finetune.add, finetune.run),
    "eval": ("Evaluate a model.", evaluate.add, evaluate.run),
    "sample": ("Generate text.", sample.add, sample.run),
    "serve": ("Answer OpenAI's protocol, and show a chat page.", serve.add, serve.run),
    "tokenize": ("Turn text into a dataset.", data.add_tokenize, data.run_tokenize),
    "train-tokenizer": (
        "Train a byte-level BPE tokenizer.",
        data.add_train_tokenizer,
        data.run_train_tokenizer,
    ),
    "inspect": ("Describe a dataset, a token file or a checkpoint.", inspect.add, inspect.run),
    "plan": ("Show whether a run fits, how long it takes and what it costs.", plan.add, plan.run),
    "compare": ("Show several runs side by side.", compare.add, compare.run),
    "check": ("Try this machine's devices against the CPU.", check.add, check.run),
    "export": ("Write a model for transformers, llama.cpp or plain TensorFlow.", export.add, export.run),
}
# These stop when their reader, such as `head`, has all that it wants. The others finish their work unseen.
_ONLY_PRINT = ("sample", "inspect")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    given = list(sys.argv[1:] if arguments is None else arguments)
    sys.exit(guarded(lambda: _dispatch(given), only_prints=bool(given) and given[0] in _ONLY_PRINT))


def guarded(action: Callable[[], None], only_prints: bool = False) -> int:
    """The exit status: 0 done, 2 bad input, 1 anything else."""
    runtime.own_process()
    for name in "stdout", "stderr":
        if getattr(sys, name) is None:  # The shell has closed it.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # A sample may hold what the terminal cannot show.
    try:
        with clock.command(), contextlib.nullcontext() if only_prints else console.outlasting_stdout():
            action()
            sys.stdout.flush()
    except (InputError, RunError, OSError) as error:
        if only_prints and isinstance(error, BrokenPipeError):
            console.discard(sys.stdout)
            return 0
        console.note(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        console.note("Interrupted.")
        return 1
    return 0


def _dispatch(arguments: list[str]) -> None:
    parser = Parser(prog="gpt-mesh", description="Train, evaluate and sample GPTs on any mesh of devices.")
    parser.add_argument("--version", action="version", version=f"gpt-mesh {_version()}")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    commands = {}
    for name, (summary, add, _) in _COMMANDS.items():
        commands[name] = subparsers.add_parser(
            name, help=summary, description=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        add(commands[name])
        add_plugin(commands[name])
    name = arguments[0].replace("_", "-") if arguments else ""
    if name not in commands:
        parser.parse_args(arguments)
        return
    # Intermixed, so that key=value may follow a flag.
    args = commands[name].parse_intermixed_args([_hyphenated(item) for item in arguments[1:]])
    load_plugins(args)
    _COMMANDS[name][2](args)


def _version() -> str:
    try:
        return importlib.metadata.version("gpt-mesh")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _hyphenated(argument: str) -> str:
    flag, equals, value = argument.partition("=")
    return flag.replace("_", "-") + equals + value if argument.startswith("--") else argument
