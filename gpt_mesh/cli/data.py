"""The commands that prepare and show data. Heavy imports wait until a command runs."""

import argparse
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpt_mesh import files
from gpt_mesh.errors import InputError

if TYPE_CHECKING:
    from gpt_mesh.data.prepare.options import TokenizeOptions
    from gpt_mesh.documents.reading import ReadOptions

_PROBE = "Let N be 5 ,  it's Ａ café ✓ .\n\tEnd"  # noqa: RUF001


def add_tokenize(parser: argparse.ArgumentParser, output_dir: str | None = None) -> None:
    _add_input(parser, output_dir)
    add = parser.add_argument
    add("--tokenizer", default="gpt2", help="gpt2 (default), bytes, a hub name, a tokenizer.json or a folder")
    add("--eval-fraction", type=float, default=0.0, metavar="F", help="share of the text to hold out")
    add(
        "--eval-input",
        action="append",
        default=[],
        metavar="INPUT",
        help="hold out all of this; may be repeated",
    )
    add("--format", choices=["tfrecord", "bin"], default="tfrecord", help="gpt-neo's (default) or llm.c's")
    add(
        "--chunk-size", type=int, metavar="N", help="a tfrecord holds N + 1 ids (2048); any n_ctx can read it"
    )
    add(
        "--shard-size",
        type=int,
        metavar="N",
        help="tokens in a shard, and between resume points (33,554,432)",
    )
    add("--ftfy", action="store_true", help="repair mojibake and the like with ftfy; this changes the text")
    add(
        "--processes",
        type=int,
        metavar="N",
        help="cores to use (default: up to 6); the output does not depend on it",
    )


def add_train_tokenizer(parser: argparse.ArgumentParser) -> None:
    _add_input(parser)
    parser.add_argument("--vocab-size", type=int, required=True, metavar="N", help="ids in all, 258 or more")
    parser.add_argument(
        "--special-token",
        action="append",
        default=[],
        metavar="TEXT",
        help="reserve an id for a control token, such as '<|im_end|>'; may be repeated",
    )


def _add_input(parser: argparse.ArgumentParser, output_dir: str | None = None) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="a corpus file, archive, folder or glob; tfds:NAME; - for stdin",
    )
    add(
        "--output-dir",
        required=not output_dir,
        default=output_dir,
        metavar="DIR",
        help="where to write; other files there are left alone",
    )
    add("--overwrite", action="store_true", help="replace an earlier result in that folder")
    add("--text-key", default="text", metavar="KEY", help="the JSON key or the column with the text (text)")
    add("--split-on", metavar="TEXT", help="start a new document at this text, such as '<|endoftext|>'")
    add(
        "--encoding",
        metavar="NAME",
        help="the encoding of files with no byte-order mark; by default detected (a run's key is encoding)",
    )
    add("--keep-crlf", action="store_true", help="keep the line ends of files that were saved on Windows")
    add("--skip-bad", action="store_true", help="skip and count broken lines and files instead of stopping")


def _read_options(args: argparse.Namespace) -> "ReadOptions":
    from gpt_mesh.documents.reading import ReadOptions

    return ReadOptions(args.text_key, args.encoding, args.keep_crlf, args.split_on, args.skip_bad)


def run_tokenize(args: argparse.Namespace) -> None:
    from gpt_mesh.data.prepare.options import TokenizeOptions
    from gpt_mesh.documents.cleaning import Cleaning

    sizes = {key: value for key in ("chunk_size", "shard_size") if (value := getattr(args, key)) is not None}
    options = TokenizeOptions(
        format=args.format,
        eval_fraction=args.eval_fraction,
        cleaning=Cleaning(ftfy=args.ftfy),
        reading=_read_options(args),
        **sizes,
    )
    if args.format == "bin" and args.chunk_size is not None:
        print("--chunk-size has no effect on --format bin, which has no records.", file=sys.stderr)
    write_dataset(
        args.inputs, args.output_dir, args.tokenizer, options, args.processes, args.overwrite, args.eval_input
    )


def write_dataset(
    inputs: list[str],
    folder: str,
    spec: str,
    options: "TokenizeOptions",
    processes: int | None,
    overwrite: bool,
    held_out: Sequence[str] = (),
) -> dict:
    """Tokenizes and prints the report. Returns the content of `dataset.json`."""
    from gpt_mesh.data.prepare.tokenizing import tokenize
    from gpt_mesh.documents.reading import Tally
    from gpt_mesh.tokenizer import load_tokenizer

    if processes is not None and not 1 <= processes <= 1024:
        raise InputError(f"--processes: must be from 1 to 1024, not {processes}.")
    tokenizer = load_tokenizer(spec)
    if tokenizer.decode(tokenizer.encode(_PROBE)) != _PROBE:
        print(
            f"{tokenizer.name} is a lossy tokenizer: its ids do not decode to the exact text.",
            file=sys.stderr,
        )
    values = tokenize(
        inputs, folder, tokenizer, options, held_out=held_out, processes=processes, overwrite=overwrite
    ).values
    report, splits = values["report"], values["splits"]
    lines = [
        f"Read      {_count(report['documents'], 'document')}, {_count(report['characters'], 'character')}, "
        f"{_count(values['tokens'] + report['skipped_tokens'], 'token')} with end-of-text",
        f"Wrote     {_amount(values)} to {folder} ({options.format}, tokenizer {tokenizer.name})",
    ]
    if options.eval_fraction or held_out:
        lines += [f"Training  {_amount(splits['train'])}", f"Held out  {_amount(splits['eval'])}"]
    lines += Tally(report["skipped"], report["converted"], report["first_seen"]).lines()
    if report["skipped_tokens"]:
        lines.append(f"Skipped tokens in short documents: {report['skipped_tokens']:,}")
    print("\n".join(lines if report["skipped"] else [*lines, "Skipped   nothing"]))
    return values


def _amount(counts: dict) -> str:
    tokens = _count(counts["tokens"], "token")
    return f"{_count(counts['documents'], 'document')}, {tokens}" if counts["documents"] else tokens


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def run_train_tokenizer(args: argparse.Namespace) -> None:
    write_tokenizer(
        args.inputs,
        args.output_dir,
        args.vocab_size,
        _read_options(args),
        args.overwrite,
        reserved=args.special_token,
    )


def write_tokenizer(
    inputs: list[str],
    folder: str,
    vocab_size: int,
    options: "ReadOptions",
    overwrite: bool,
    file: str | None = None,
    reserved: Sequence[str] = (),
) -> None:
    """Trains a tokenizer and saves it as a folder's tokenizer, or as the one `file` in the folder."""
    from gpt_mesh.documents.inputs import absolute, find_inputs
    from gpt_mesh.documents.reading import Reading
    from gpt_mesh.tokenizer.training import train_tokenizer

    targets = [
        files.join(folder, name) for name in ([file] if file else ["tokenizer.json", "tokenizer_config.json"])
    ]
    if files.exists(folder) and not files.is_dir(folder):
        raise InputError(f"--output-dir: {folder} is a file. Give a folder.")
    for target in targets:
        if files.exists(target) and not overwrite:
            raise InputError(f"{target}: is already there. Use another --output-dir, or add --overwrite.")
    reading = Reading(options)
    own = set(map(absolute, targets))
    found = find_inputs(inputs, reading.tally, lambda path: absolute(path) in own)
    tokenizer = train_tokenizer(found, vocab_size, reading, targets[0], reserved)
    try:
        files.make_dirs(folder)
        if file:
            files.write_bytes(targets[0], tokenizer.to_json().encode())
        else:
            tokenizer.save(folder)
    except OSError as error:
        raise InputError(f"{folder}: cannot be written ({error.strerror or error}).") from None
    print(f"Wrote {targets[0]}: {tokenizer.n_vocab:,} ids, end-of-text {tokenizer.eos_id}")
    if tokenizer.n_vocab < vocab_size:
        print(f"The text is too short for {vocab_size:,} ids: each of its words is one token already.")
    for line in reading.tally.lines():
        print(line)
