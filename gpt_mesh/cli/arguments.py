"""The arguments that several commands share, and printing a result."""

import argparse
import importlib
import os
import textwrap
from typing import TYPE_CHECKING, Any

from gpt_mesh import plugins
from gpt_mesh.config import Config
from gpt_mesh.config.config import FIELDS
from gpt_mesh.config.declare import show
from gpt_mesh.config.reading import parse_overrides
from gpt_mesh.config.run import COLUMNS
from gpt_mesh.mesh.cluster import process_place
from gpt_mesh.training.hooks.metrics_log import json_line

if TYPE_CHECKING:
    from gpt_mesh.checkpoint.source import Source
    from gpt_mesh.estimator import Estimator
    from gpt_mesh.inputs import Inputs

_TEXT_KEYS: tuple[str, ...] = (
    "model_path",
    "init_from",
    "reference",
    "teacher",
    "datasets",
    "eval_datasets",
    "tpu",
    "chat_template",
    "encoding",
)
_TEXT_KEYS += tuple(f"columns.{role}" for role in COLUMNS)
MODEL_HELP = "a run's folder, a checkpoint, a gpt-neo or Hugging Face folder, or hf:NAME"


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a JSON file, or a name in ./configs/ or among the shipped ones"
    )
    add_overrides(parser)
    rows = (
        f"{key}={show(field.default)}".ljust(34) + field.metadata["help"] for key, field in FIELDS.items()
    )
    wrapped = (textwrap.fill(row, 110, initial_indent="  ", subsequent_indent=" " * 36) for row in rows)
    parser.epilog = "config keys, with their defaults:\n" + "\n".join(wrapped)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL_HELP)
    add_overrides(parser)
    parser.add_argument(
        "--config", metavar="FILE", help="the config of a gpt-neo folder that holds no config.json"
    )
    parser.add_argument(
        "--best", action="store_true", help="a run's checkpoint with the lowest held-out loss, not its last"
    )
    add_tpu(parser)


def add_tpu(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--tpu", metavar="NAME", help="use the TPU; away from it, print the command that starts its workers"
    )


def add_plugin(parser: argparse.ArgumentParser) -> None:
    summary = "run a Python file that registers objectives, rewards or branches; may be repeated"
    parser.add_argument("--plugin", metavar="FILE.py", action="append", default=[], help=summary)


def load_plugins(args: argparse.Namespace) -> None:
    if any(map(os.path.isfile, args.plugin)):
        # TensorFlow gets our settings before a plug-in imports it.
        importlib.import_module("gpt_mesh.mesh.shim")
    plugins.load(args.plugin)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object a line")


def overrides_of(args: argparse.Namespace) -> dict[str, Any]:
    overrides = parse_overrides(args.overrides, text_keys=_TEXT_KEYS)
    return overrides | ({"tpu": args.tpu} if getattr(args, "tpu", None) else {})


def load_config(args: argparse.Namespace) -> Config:
    return Config.load(args.config, **overrides_of(args))


def load_model(args: argparse.Namespace) -> "Estimator":
    return estimator_of(open_model(args))


def open_model(args: argparse.Namespace) -> "Inputs":
    """Imports no TensorFlow, so that a mistake shows at once."""
    from gpt_mesh.inputs import Inputs

    inputs = Inputs.stored(args.model, args.config, overrides_of(args), args.best)
    if inputs.source and prints_results():
        _say_which(inputs.source, args)
    return inputs


def _say_which(source: "Source", args: argparse.Namespace) -> None:
    from gpt_mesh.checkpoint.lookup import is_in_run
    from gpt_mesh.console import note

    if not is_in_run(source, os.path.expanduser(args.model)):
        return
    progress = source.progress
    if args.best:
        note(f"Using {source.path}, the best checkpoint, with a held-out loss of {progress.eval_loss:.4f}.")
    elif progress.best_step in (None, progress.step):
        note(
            f"Using {source.path}, the last checkpoint{'' if progress.best_step is None else ' and the best'}."
        )
    else:
        note(
            f"Using {source.path}, the last checkpoint. For the best, of step {progress.best_step}, add --best."
        )


def estimator_of(inputs: "Inputs") -> "Estimator":
    from gpt_mesh.estimator import Estimator

    return Estimator(inputs)


def prints_results() -> bool:
    """Of several processes, only the first does."""
    return process_place()[0] == 0


def print_result(result: dict[str, Any], as_json: bool) -> None:
    if not prints_results():
        return
    if as_json:
        print(json_line(result), flush=True)
        return
    result = {key: value for key, value in result.items() if value is not None}
    width = max(map(len, result))
    for key, value in result.items():
        text = f"{value:.4f}" if isinstance(value, float) else f"{value:,}" if type(value) is int else value
        print(f"{key:{width}}  {text}")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "overrides", metavar="key=value", nargs="*", default=[], help="replaces a key of the config"
    )
