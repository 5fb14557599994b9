"""`gpt-mesh eval`."""

import argparse

from gpt_mesh.cli import arguments
from gpt_mesh.config.run import BENCHMARKS
from gpt_mesh.evaluation.request import TASKS, Request


def add(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument("--task", choices=TASKS, default="loss", help="what to measure; the default is loss")
    parser.add_argument(
        "--data",
        metavar="PATH",
        help="text or tokens instead of the run's held-out data, or a benchmark's file",
    )
    parser.add_argument("--limit", metavar="N", type=int, help="only the first N items, or N windows of text")
    parser.add_argument(
        "--stride",
        metavar="N",
        type=int,
        help="slide the window by N tokens, so that each token has more context",
    )
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from gpt_mesh.data.sources.lookup import is_text
    from gpt_mesh.evaluation.items import read_items

    asked = {"task": args.task, "data": args.data, "limit": args.limit, "stride": args.stride}
    inputs = arguments.open_model(args)
    request = Request.of(inputs.config, **asked)
    # Before TensorFlow is imported, so that a mistake shows at once.
    if request.task in BENCHMARKS:
        read_items(request.task, request.data)
    elif request.data is None and request.task == "loss":
        inputs.require_plugins("objective")
        inputs.data.held_out(None)
    elif request.data is not None:
        is_text(request.data)  # It raises if there is no such data.
    result = arguments.estimator_of(inputs).evaluate(**asked)
    arguments.print_result(result if args.json else result | {"rollouts": None}, args.json)
