"""`python main.py`: gpt-neo's flags, on the Estimator."""

import argparse
import dataclasses
import os
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from gpt_mesh.cli import arguments
from gpt_mesh.cli.gpt_neo.new import clear_folder
from gpt_mesh.cli.main import Parser, guarded
from gpt_mesh.cli.sample import read_prompt
from gpt_mesh.config import Config, Layout
from gpt_mesh.config.layout import parse_mesh_shape
from gpt_mesh.errors import InputError

if TYPE_CHECKING:
    from gpt_mesh.inputs import Inputs

_MODES = {
    "predict": "write samples to predictions_{sacred_id}_{step}.txt, and stop",
    "eval": "append an evaluation to eval_{sacred_id}.jsonl, and stop",
    "export": "write a SavedModel under export/, and stop",
    "check_dataset": "print the next training example, and stop",
    "auto_layout": "print the best layout for the config's mesh, and stop",
    "auto_layout_and_mesh_shape": "print the best mesh and layout for as many devices, and stop",
    "new": "ask, remove what earlier runs wrote in model_path, and train afresh",
}


def main(argv: Sequence[str] | None = None) -> int:
    return guarded(lambda: _run(_parsed(list(sys.argv[1:] if argv is None else argv))))


def _parsed(argv: list[str]) -> argparse.Namespace:
    parser = Parser(prog="python main.py", description="Train, evaluate or sample with gpt-neo's flags.")
    add = parser.add_argument
    add(
        "--model",
        required=True,
        help="a config: a name in ./configs/ or among the shipped ones, or a JSON file",
    )
    arguments.add_tpu(parser)
    arguments.add_plugin(parser)
    add(
        "--gpu_ids",
        nargs="+",
        default=[],
        metavar="ID",
        help="such as device:GPU:0 device:GPU:1; default: all",
    )
    add("--steps_per_checkpoint", type=int, metavar="N", help="default: the config's, or 5000")
    modes = parser.add_mutually_exclusive_group()
    for mode, summary in _MODES.items():
        modes.add_argument(f"--{mode}", dest="mode", action="store_const", const=mode, help=summary)
    add("--prompt", metavar="FILE", help="the text that samples continue; default: none")
    add("--entmax_sampling", action="store_true", help="sample from 1.3-entmax instead of softmax")
    add("--sacred_id", default="nosacred", metavar="LABEL", help="a label in the names of output files")
    add("overrides", metavar="key=value", nargs="*", default=[], help="replaces a key of the config")
    # Flags take - or _.
    args = parser.parse_intermixed_args(
        [re.sub(r"^--[\w-]+", lambda flag: "--" + flag[0][2:].replace("-", "_"), item) for item in argv]
    )
    args.overrides += [item for item in args.gpu_ids if "=" in item]
    args.gpu_ids = [item for item in args.gpu_ids if "=" not in item]
    if re.search(r"[/\\]", args.sacred_id):
        raise InputError(f'--sacred_id: "{args.sacred_id}" is part of a file name. Remove its slashes.')
    return args


def _run(args: argparse.Namespace) -> None:
    overrides = _devices(args) | arguments.overrides_of(args)
    arguments.load_plugins(args)
    if args.steps_per_checkpoint is not None:
        overrides["steps_per_checkpoint"] = args.steps_per_checkpoint
    config = Config.load(args.model, **overrides)
    # Here predict_steps writes files, instead of printing samples.
    config = config.replace(steps_per_sample=config.given.get("steps_per_sample", 0))
    samples = args.mode == "predict" or (args.mode in (None, "new") and config.predicting.predict_steps)
    if (args.prompt or args.entmax_sampling) and not samples:
        flag = "--prompt" if args.prompt else "--entmax_sampling"
        raise InputError(f"{flag}: this command draws no samples. Add --predict, or set predict_steps=1.")
    prompt = read_prompt(args.prompt) if args.prompt else ""
    if args.mode in ("auto_layout", "auto_layout_and_mesh_shape"):
        _print_layout(config, also_mesh=args.mode != "auto_layout")
        return

    from gpt_mesh.inputs import Inputs
    from gpt_mesh.planning.cores import dedicate_process
    from gpt_mesh.training import preflight

    if args.mode == "new":
        # Nothing is removed for a run that cannot start.
        preflight.check(Inputs.fresh(config))
        clear_folder(config)
    inputs = Inputs.of(config)
    if args.mode in (None, "new", "check_dataset"):
        preflight.check(inputs)
        dedicate_process(inputs.config)
    elif inputs.source is None:
        raise InputError(
            f"--{args.mode}: {config.model_path} holds no checkpoint. Train first, or fix model_path."
        )
    if args.mode == "check_dataset":
        _print_example(inputs)
        return

    from gpt_mesh.cli.gpt_neo.outputs import OutputFiles

    outputs = OutputFiles(inputs, args.sacred_id, prompt, args.entmax_sampling)
    actions = {"predict": outputs.predict, "eval": outputs.evaluate, "export": outputs.export}
    actions.get(args.mode, outputs.train)()


def _devices(args: argparse.Namespace) -> dict[str, Any]:
    """Hides the other GPUs, which works only before TensorFlow starts."""
    if not args.gpu_ids:
        return {}
    if args.tpu:
        raise InputError("--gpu_ids and --tpu both choose the devices. Give one of them.")
    names = " ".join(args.gpu_ids).replace(",", " ").split()
    matches = [re.fullmatch(r"/?(?:device:)?(?:(gpu|cpu):)?(\d{1,4})", name.lower()) for name in names]
    kinds = {(match[1] or "gpu") if match else None for match in matches}
    if kinds not in ({"gpu"}, {"cpu"}):
        raise InputError(
            f"--gpu_ids: cannot use {' '.join(names)}. Write them like: device:GPU:0 device:GPU:1"
        )
    numbers = list(dict.fromkeys(int(match[2]) for match in matches if match))
    if kinds == {"gpu"}:
        limit = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = list(map(str, range(max(numbers) + 1))) if limit is None else re.findall(r"[^,\s]+", limit)
        if max(numbers) >= len(visible):
            raise InputError(f'--gpu_ids: there is no GPU {max(numbers)}; CUDA_VISIBLE_DEVICES is "{limit}".')
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible[number] for number in numbers)
    return {"device": kinds.pop(), "device_count": len(numbers)}


def _print_layout(config: Config, also_mesh: bool) -> None:
    from gpt_mesh.inputs import Inputs
    from gpt_mesh.planning.machine import Machine
    from gpt_mesh.planning.plan import make_plan

    axes, hardware = parse_mesh_shape(config.mesh.mesh_shape), Machine(config).hardware
    hardware = dataclasses.replace(hardware, count=Layout(axes).size) if axes else hardware
    free = config.replace(layout="auto", mesh_shape="auto" if also_mesh else config.mesh.mesh_shape)
    layout = make_plan(Inputs.fresh(free).config, hardware).layout
    print(f'"mesh_shape": "{layout.mesh_shape}",\n"layout": "{layout}"')


def _print_example(inputs: "Inputs") -> None:
    config = inputs.config
    batches = inputs.data.corpus.batches(inputs.progress.position, 1, n_vocab=config.model.vocab_size)
    ids = next(batches)["ids"][0].tolist()
    batches.close()
    print(inputs.data.tokenizer.decode(ids))
    print(f"{'-' * 40}\n{len(ids)} ids from {min(ids)} to {max(ids)}; n_vocab is {config.model.vocab_size}")
