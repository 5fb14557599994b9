"""`gpt-mesh train`."""

import argparse

from gpt_mesh.cli import arguments


def add(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    arguments.add_tpu(parser)


def run(args: argparse.Namespace) -> None:
    config = arguments.load_config(args)

    from gpt_mesh.inputs import Inputs
    from gpt_mesh.planning.cores import dedicate_process
    from gpt_mesh.training import preflight

    # Opened before TensorFlow is imported, so that a mistake shows at once.
    inputs = Inputs.of(config)
    preflight.check(inputs)
    dedicate_process(inputs.config)

    from gpt_mesh.training import outcome

    loop = arguments.estimator_of(inputs).train().loop
    if loop and loop.was_cut_short:
        raise SystemExit(1)  # Status 0 would say that the run is done.
    lines = outcome.lines(loop.state, loop.metrics) if loop and loop.metrics else []
    if lines and arguments.prints_results():
        print(*lines, sep="\n")
