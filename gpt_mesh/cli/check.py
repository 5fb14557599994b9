"""`gpt-mesh check`."""

import argparse
import contextlib

from gpt_mesh.checking.settings import device_config, timed_config
from gpt_mesh.cli import arguments
from gpt_mesh.errors import InputError, RunError
from gpt_mesh.planning.cores import dedicate_process


def add(parser: argparse.ArgumentParser) -> None:
    arguments.add_overrides(parser)
    arguments.add_tpu(parser)
    arguments.add_json(parser)
    parser.epilog = (
        "Start it as you would start training: alone, or under mpirun or srun. Keys such as device_count and\n"
        "layout apply. Several hosts need a folder that they all see: the working one, or model_path."
    )


def run(args: argparse.Namespace) -> None:
    overrides = arguments.overrides_of(args)
    device_config(overrides)  # So that a mistake shows before TensorFlow is imported.
    with contextlib.suppress(InputError):  # The keys may be meant for an accelerator's model.
        dedicate_process(timed_config(overrides, "CPU", 1))

    from gpt_mesh.checking.checks import outcomes

    failed = []
    for outcome in outcomes(overrides):
        failed += [] if outcome.ok else [outcome.check]
        if args.json:
            arguments.print_result(outcome._asdict(), as_json=True)
        elif arguments.prints_results():
            print(f"{'ok' if outcome.ok else 'FAILED':7}{outcome.check:18}{outcome.detail}", flush=True)
    if failed:
        raise RunError(f"These checks failed: {', '.join(failed)}. Do not train on these devices that way.")
