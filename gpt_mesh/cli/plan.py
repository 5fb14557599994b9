"""`gpt-mesh plan`."""

import argparse
import contextlib
import time
from typing import TYPE_CHECKING, Any

from gpt_mesh import files
from gpt_mesh.cli import arguments, finetune
from gpt_mesh.config import Config
from gpt_mesh.config.declare import show
from gpt_mesh.config.shipped import FINETUNE
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.planning import launch
from gpt_mesh.planning.hardware import GIB, named_hardware

if TYPE_CHECKING:
    from gpt_mesh.data import Corpus
    from gpt_mesh.inputs import Inputs


def add(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    parser.add_argument(
        "--hardware",
        metavar="NAME",
        help="t4, 8xh100, v5e-256, 4x24gb and the like; when absent, this machine",
    )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="also ask the compiler for that GPU or TPU, which need not be here",
    )
    parser.add_argument(
        "--price", metavar="DOLLARS", type=_price, help="of one device for one hour; adds the cost"
    )
    parser.add_argument(
        "--no-measure",
        action="store_true",
        help="estimate this machine's speed instead of timing a few steps",
    )
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.config == FINETUNE:
        args.overrides = finetune.as_overrides(args.overrides)
    config = arguments.load_config(args)
    hardware = named_hardware(args.hardware) if args.hardware else None
    if args.compile and not hardware:
        raise InputError(
            "--compile: needs a GPU or a TPU to compile for. Add --hardware, such as --hardware h100."
        )

    from gpt_mesh.inputs import Inputs
    from gpt_mesh.planning.cores import dedicate_process
    from gpt_mesh.training import preflight

    inputs = Inputs.fresh(config)
    inputs.require_plugins("objective")
    inputs.config.model.refuse_idle(config.given)
    config = preflight.step_config(inputs)
    corpus = _training_data(inputs, config)
    # From here on this process does what a starting run does. Text is tokenized by now, and stays in the cache.
    started, measures = time.perf_counter(), not (hardware or args.no_measure)
    if measures:
        dedicate_process(config)

    from gpt_mesh.cli import forecast
    from gpt_mesh.planning import advice
    from gpt_mesh.planning import compile as compiling
    from gpt_mesh.planning import plan as planning
    from gpt_mesh.planning.machine import Machine

    if args.compile and hardware:
        compiling.check_compiler(hardware)
    machine = None if hardware else Machine(config)
    plan = planning.make_plan(config, machine.hardware if machine else named_hardware(args.hardware))
    if message := planning.refit_note(config, plan.layout):
        note(message)
    if message := advice.cost_of_determinism(plan):
        note(message)
    cost = plan.estimate
    result: dict[str, Any] = {
        "parameters": cost.parameters,
        **{key: config[key] for key in ("n_ctx", "train_batch_size", "lr", "warmup_steps")},
        "hardware": plan.hardware.name,
        "mesh_shape": plan.layout.mesh_shape,
        "layout": str(plan.layout),
        "precision": plan.precision,
        "micro_batch": plan.batching.micro_batch,
        "micro_batches": plan.batching.count,
        **{
            f"bytes_{part}": getattr(cost, part)
            for part in ("weights", "gradients", "optimizer", "activations", "runtime")
        },
        "bytes_per_device": cost.memory,
        "bytes_available": plan.hardware.memory and round(plan.hardware.memory),
        "bytes_sent_per_step": cost.traffic,
        **({"idle": round(cost.idle, 3)} if cost.idle else {}),
        "fits": plan.fits,
    }
    if not plan.fits:
        overrides = advice.remedy(plan)
        result["advice"] = overrides and advice.as_arguments(overrides)
    elif faster := advice.speedup(plan):
        note(advice.speedup_message(*faster))
        result["advice"] = advice.as_arguments(faster[0])
    if args.compile:
        result |= compiling.compiled(plan)
    result |= forecast.size_fields(plan, corpus)
    result |= forecast.time_fields(plan, inputs, corpus, machine if measures else None, started)
    if args.price is not None:
        result["cost"] = result["hours"] and result["hours"] * args.price * plan.hardware.count
    flags = [word for path in args.plugin for word in ("--plugin", path)]
    result["command"] = launch.command([args.config, *args.overrides, *flags], config.mesh, hardware)
    if hardware and launch.is_pod(hardware) and not files.is_url(config.model_path):
        note("A pod's hosts share no disk. Add model_path=gs://BUCKET/RUN to the command.")
    arguments.print_result(result if args.json else _readable(result), args.json)


def _price(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= (price := float(text.removeprefix("$"))) < 1e9:
            return price
    raise argparse.ArgumentTypeError(
        f"{show(text)} is no price. Give dollars for a device and an hour, such as 2.5"
    )


def _training_data(inputs: "Inputs", config: Config) -> "Corpus | None":
    """A run may be planned before its data is made."""
    if not config.data.datasets:
        return None
    try:
        return inputs.data.corpus
    except InputError as error:
        note(f"The epochs are not known, since the data cannot be opened: {error}")
        return None


def _readable(result: dict[str, Any]) -> dict[str, Any]:
    rows = {
        key.removeprefix("bytes_").replace("_", " ") if key.startswith("bytes_") else key: (
            f"{value / GIB:8.3f} GiB" if key.startswith("bytes_") and value is not None else value
        )
        for key, value in result.items()
    }
    rows["lr"] = f"{result['lr']:g}"
    rows["layout"] = rows["layout"] or "none"
    rows["fits"] = "yes" if result["fits"] else "no, it does not fit"
    if "advice" in rows:
        rows["advice"] = rows["advice"] or "no setting helps; use more or larger devices, or a smaller model"
    if "overlapped" in rows:
        rows["overlapped"] = f"{result['overlapped']:.1%} of the bytes of collectives"
    rows["flops"] = f"{result['flops']:.3g}"
    rows["epochs"] = result["epochs"] and f"{result['epochs']:,.{2 if result['epochs'] >= 0.1 else 6}f}"
    if parts := result["seconds_by_part"]:
        shares = ", ".join(f"{name} {_duration(seconds)}" for name, seconds in parts.items() if seconds)
        rows["hours"] = f"{result['hours']:,.3f}" + (f" ({shares})" if shares else "")
    if share := result["utilization"]:
        rows["utilization"] = f"{share:.1%} of the peak" + ", assumed" * (result["timing"] == "estimated")
    if result.get("cost") is not None:
        rows["cost"] = f"${result['cost']:,.2f}"
    del rows["seconds_by_part"]
    return rows


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 5400 else ("min", 60) if seconds >= 100 else ("s", 1)
    return f"{seconds / size:,.1f} {unit}"
