"""`gpt-mesh finetune`."""

import argparse
import json
import re

from gpt_mesh import files
from gpt_mesh.cli import arguments, train
from gpt_mesh.config.shipped import FINETUNE
from gpt_mesh.errors import InputError


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=arguments.MODEL_HELP)
    parser.add_argument(
        "data", metavar="DATA", nargs="+", help="files, folders or globs of conversations, pairs or text"
    )
    arguments.add_overrides(parser)
    arguments.add_tpu(parser)
    parser.epilog = (
        "The context, the batch, the length and the rate are fitted to the data. Add lora_rank=8 to train\n"
        "adapters alone. `gpt-mesh train --help` lists all keys."
    )


def run(args: argparse.Namespace) -> None:
    args.config, args.overrides = FINETUNE, as_overrides([args.model, *args.data, *args.overrides])
    train.run(args)


def as_overrides(words: list[str]) -> list[str]:
    """MODEL and DATA as the keys that they stand for. Words that are all keys already stay as they are."""
    overrides = [word for word in words if re.match(r"[\w.]+=", word) and not files.exists(word)]
    named = [word for word in words if word not in overrides]
    if not named:
        return overrides
    if len(named) < 2:
        raise InputError(
            f"{FINETUNE}: needs a model and data, as in `gpt-mesh {FINETUNE} hf:NAME chats.jsonl`."
        )
    for key, meaning in ("init_from", "MODEL"), ("datasets", "DATA"):
        if any(word.startswith(f"{key}=") for word in overrides):
            raise InputError(f"{key}: is given as {meaning} already. Keep one.")
    model, *data = named
    datasets = data[0] if len(data) == 1 else json.dumps(data, ensure_ascii=False)
    return [f"init_from={model}", f"datasets={datasets}", *overrides]
