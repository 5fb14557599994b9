"""`gpt-mesh train`."""

import argparse
from typing import Any

from gpt_mesh.cli import arguments
from gpt_mesh.hook import Observer


def add(parser: argparse.ArgumentParser) -> None:
    arguments.add_config(parser)
    arguments.add_tpu(parser)


def run(args: argparse.Namespace) -> None:
    config = arguments.load_config(args)

    from gpt_mesh.inputs import Inputs
    from gpt_mesh.planning.cores import dedicate_process

    # Opened before TensorFlow is imported, so that a mistake shows at once.
    inputs = Inputs.of(config)
    inputs.check_trainable(has_input_fn=False)
    dedicate_process(inputs.config)

    from gpt_mesh.estimator import Estimator, session_of
    from gpt_mesh.training import outcome

    last = _LastStep()
    estimator = Estimator(inputs).train(hooks=[last])
    if session_of(estimator).is_out_of_time:
        raise SystemExit(1)  # Status 0 would say that the run is done.
    session = session_of(estimator)
    lines = outcome.lines(session, last.metrics) if last.metrics else []
    if lines and arguments.prints_results():
        print(*lines, sep="\n")


class _LastStep(Observer):
    def __init__(self) -> None:
        self.metrics: dict[str, Any] = {}

    def after_step(self, metrics: dict[str, Any]) -> None:
        self.metrics = metrics
