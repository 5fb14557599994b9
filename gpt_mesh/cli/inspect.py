"""`gpt-mesh inspect`."""

import argparse
import math

from gpt_mesh.checkpoint import native
from gpt_mesh.cli import arguments, data
from gpt_mesh.errors import InputError


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a dataset, a token file, a checkpoint or a run's folder"
    )
    arguments.add_json(parser)
    parser.add_argument("--ids", action="store_true", help="print every token id")


def run(args: argparse.Namespace) -> None:
    if not (native.is_complete(args.path) or native.checkpoint_folders(args.path)):
        data.inspect_data(args.path, args.json, args.ids)
        return
    if args.ids:
        raise InputError(f"--ids: {args.path} is a model, and only data has token ids. Drop the flag.")

    from gpt_mesh.checkpoint.lookup import open_model
    from gpt_mesh.config import Config

    checkpoint = open_model(args.path)
    assert isinstance(checkpoint, native.Checkpoint)
    model, tensors = Config(checkpoint.settings).model, checkpoint.manifest["tensors"]
    weights = [shape for name, shape in tensors.items() if name.rpartition("/")[0] not in tensors]
    result = {
        "checkpoint": checkpoint.path,
        "version": checkpoint.manifest["version"],
        "step": checkpoint.progress.step,
        "tokens": checkpoint.progress.tokens,
        "parameters": sum(map(math.prod, weights)),
        **{
            key: getattr(model, key)
            for key in ("architecture", "n_layer", "n_head", "n_embd", "n_ctx", "n_vocab")
        },
    }
    arguments.print_result(result, args.json)
