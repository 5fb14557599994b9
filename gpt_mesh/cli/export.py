"""`gpt-mesh export`."""

import argparse
import os

from gpt_mesh.cli import arguments
from gpt_mesh.export import output


def add(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument(
        "--format",
        choices=output.FORMATS,
        default="hf",
        type=lambda name: name.replace("-", "_"),
        help="hf (the default) for transformers, gguf for llama.cpp and Ollama, peft for LoRA adapters alone, "
        "or saved_model for plain TensorFlow",
    )
    parser.add_argument(
        "--dtype",
        choices=output.GGUF_DTYPES,
        type=str.lower,
        help="of the weights in hf or gguf; only gguf has q8_0 and q4_0",
    )
    parser.add_argument("--output-dir", metavar="DIR", required=True, help="the folder to write to")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace a model that is there; other files stay"
    )


def run(args: argparse.Namespace) -> None:
    if not arguments.prints_results():
        return  # One process does it all.
    if args.dtype:
        output.stored_type(args.format, args.dtype)
    output.check(os.path.expanduser(args.output_dir), args.format, args.overwrite)
    arguments.load_model(args).export(
        args.output_dir, args.format, overwrite=args.overwrite, dtype=args.dtype
    )
    print(f"Exported {args.model} to {args.output_dir}")
