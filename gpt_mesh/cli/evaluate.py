"""`gpt-mesh eval`."""

import argparse

from gpt_mesh.cli import arguments


def add(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument(
        "--data", metavar="PATH", help="what to evaluate on, instead of the run's held-out data"
    )
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    data = {"datasets": None, "eval_datasets": args.data} if args.data else {}
    arguments.print_result(arguments.load_model(args, **data).evaluate(), args.json)
