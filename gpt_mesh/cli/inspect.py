"""`gpt-mesh inspect`."""

import argparse
import dataclasses
import json
import math
import sys
from typing import TYPE_CHECKING, Any

from gpt_mesh.cli import arguments
from gpt_mesh.config.objective import PREFERENCES
from gpt_mesh.errors import InputError, suggest

if TYPE_CHECKING:
    from gpt_mesh.checkpoint.native import Checkpoint
    from gpt_mesh.data.sources.dataset import LazyTokenizer

_TOKENIZER_KEYS = ("tokenizer", "init_from", "chat_template", "parse_special_tokens")
_KEYS = (*_TOKENIZER_KEYS, "columns", "encoding")
_TITLES = {
    "example": "The first example, with what counts in the loss in [[ ]]:",
    "rejected": "That reply was chosen over this one:",
}


def add(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "path", metavar="PATH", help="a dataset, a token file, a checkpoint or a run's folder"
    )
    parser.add_argument(
        "overrides",
        metavar="key=value",
        nargs="*",
        default=[],
        help=f"how text is read and encoded: {', '.join(_KEYS)}",
    )
    arguments.add_json(parser)
    parser.add_argument("--ids", action="store_true", help="print every token id")


def run(args: argparse.Namespace) -> None:
    from gpt_mesh.checkpoint import lookup, native

    overrides = arguments.overrides_of(args)
    if not (native.is_complete(args.path) or native.checkpoint_folders(args.path)):
        try:
            _show_data(args.path, args.json, args.ids, overrides)
        except InputError as error:
            if "holds no corpus file" in str(error):
                lookup.refuse_runs(args.path)
            raise
        return
    for key in overrides:
        raise InputError(f"{key}: applies to data, and {args.path} is a model. Drop it.")
    if args.ids:
        raise InputError(f"--ids: {args.path} is a model, and only data has token ids. Drop the flag.")

    from gpt_mesh.config import Config

    is_run = not native.is_complete(args.path)
    checkpoint = (is_run and lookup.newest_in(args.path, verify=True)) or lookup.open_model(args.path)
    if not isinstance(checkpoint, native.Checkpoint):
        raise InputError(f"{args.path}: holds no complete checkpoint of gpt-mesh's own.")
    if not is_run:
        checkpoint.verify()
    best = _best_of(checkpoint) if is_run else None
    model, tensors = Config(checkpoint.settings).model, checkpoint.manifest["tensors"]
    weights = [shape for name, shape in tensors.items() if name.rpartition("/")[0] not in tensors]
    result = {
        "checkpoint": checkpoint.path,
        "version": checkpoint.manifest["version"],
        "step": checkpoint.progress.step,
        "tokens": checkpoint.progress.tokens,
        "eval_loss": checkpoint.progress.eval_loss,
        "best_checkpoint": best and best.path,
        "best_step": best and best.progress.step,
        "best_eval_loss": best and best.progress.eval_loss,
        "plugins": ", ".join(f"{name} from {file}" for name, file in checkpoint.plugins.items()) or None,
        "parameters": sum(map(math.prod, weights)),
        **{
            key: getattr(model, key)
            for key in ("architecture", "n_layer", "n_head", "n_embd", "n_ctx", "n_vocab")
        },
    }
    arguments.print_result(result, args.json)


def _best_of(last: "Checkpoint") -> "Checkpoint | None":
    from gpt_mesh.checkpoint import lookup
    from gpt_mesh.checkpoint.source import DamagedError
    from gpt_mesh.console import note

    try:
        best = lookup.best_of(last)
        if best and best.path != last.path:
            best.verify()
    except DamagedError as error:
        note(f"{error} That was the best checkpoint.")
        return None
    return best


def _show_data(path: str, as_json: bool, ids: bool, overrides: dict[str, Any]) -> None:
    from gpt_mesh.config import Config
    from gpt_mesh.data import describe_data, has_preferences, iter_ids
    from gpt_mesh.documents.reading import ReadOptions

    for key in overrides:
        if key.partition(".")[0] not in _KEYS:
            raise InputError(f"{key}: changes nothing that `inspect` shows. {suggest(key, _KEYS)}")
    tokenizer = _tokenizer({key: value for key, value in overrides.items() if key in _TOKENIZER_KEYS})
    reading = ReadOptions.of(Config({}).replace(**overrides).data)
    if has_preferences(path, reading):
        reading = dataclasses.replace(reading, records=PREFERENCES)
    description = describe_data(path, tokenizer, reading)
    if not ids:
        print(json.dumps(description) if as_json else _table(description))
        return
    # Chunk by chunk: the ids may not fit in memory.
    opening, comma, closing = (
        (json.dumps(description)[:-1] + ', "ids": [', ", ", "]}") if as_json else ("", " ", "")
    )
    sys.stdout.write(opening)
    for index, chunk in enumerate(iter_ids(path, tokenizer, reading)):
        sys.stdout.write(comma * bool(index) + comma.join(map(str, chunk.tolist())))
    print(closing)


def _table(description: dict) -> str:
    shown = {key: value for key, value in description.items() if value is not None and key not in _TITLES}
    width = max(map(len, shown)) + 1
    lines = [
        f"{key:<{width}}{value:,}"
        if isinstance(value, int) and "_id" not in key
        else f"{key:<{width}}{value}"
        for key, value in shown.items()
    ]
    for key in filter(description.get, _TITLES):
        text = "".join(
            f"[[{part['text']}]]" if part["counted"] else part["text"] for part in description[key]
        )
        lines += ["", _TITLES[key], text]
    return "\n".join(lines)


def _tokenizer(overrides: dict[str, Any]) -> "LazyTokenizer":
    """The one that a run with these keys would use. Without keys it is GPT-2's, with ChatML."""
    from gpt_mesh.config import Config
    from gpt_mesh.data.sources.dataset import LazyTokenizer
    from gpt_mesh.inputs import Inputs
    from gpt_mesh.tokenizer import templates

    if not overrides:
        return LazyTokenizer.named("gpt2").adapted(
            lambda gpt2: templates.with_template(gpt2, templates.CHATML)
        )
    inputs = Inputs.fresh(Config(overrides))
    return LazyTokenizer(lambda: inputs.data.tokenizer)
