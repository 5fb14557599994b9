"""`gpt-mesh sample`."""

import argparse
import dataclasses
import os
import sys
from typing import Any

from gpt_mesh import files
from gpt_mesh.cli import arguments
from gpt_mesh.console import ProgressBar, note
from gpt_mesh.errors import InputError
from gpt_mesh.mesh.cluster import process_place
from gpt_mesh.sampling.options import SamplingOptions

_TYPES = {"max_new_tokens": int, "num_samples": int, "top_k": int, "seed": int}
_KINDS: dict[str, dict[str, Any]] = {
    "entmax": {"action": "store_true"},
    "logprobs": {"action": "store_true"},
    "stop": {"action": "append", "metavar": "TEXT"},
}


def add(parser: argparse.ArgumentParser) -> None:
    arguments.add_model(parser)
    parser.add_argument(
        "--prompt", metavar="TEXT", action="append", default=[], help="text to continue; may be repeated"
    )
    parser.add_argument(
        "--prompt-file",
        metavar="F",
        action="append",
        default=[],
        help="a file whose whole text is one prompt",
    )
    parser.add_argument(
        "--prompts",
        metavar="FILE",
        action="append",
        default=[],
        help="a file with a prompt in each line or record",
    )
    parser.add_argument(
        "--interactive", action="store_true", help="read prompts from the keyboard, a line each"
    )
    parser.add_argument(
        "--chat", action="store_true", help="each prompt is a user's turn; --interactive keeps the history"
    )
    parser.add_argument("--system", metavar="TEXT", help="with --chat, the system's message")
    for field in dataclasses.fields(SamplingOptions):
        kind = _KINDS.get(field.name) or {
            "type": _TYPES.get(field.name, float),
            "metavar": field.name.rpartition("_")[2][0].upper(),
        }
        default = f" Default: {field.default}." if field.default else ""
        parser.add_argument(
            "--" + field.name.replace("_", "-"), help=field.metadata["help"] + default, **kind
        )
    arguments.add_json(parser)


def run(args: argparse.Namespace) -> None:
    from gpt_mesh.documents.prompt_files import read_prompts
    from gpt_mesh.sampling.prompts import Prompts

    options = {field.name: getattr(args, field.name) for field in dataclasses.fields(SamplingOptions)}
    SamplingOptions.of(options)
    args.json |= args.logprobs
    if args.system is not None and not args.chat:
        raise InputError("--system: belongs to a conversation. Add --chat.")
    if args.interactive and process_place()[1] > 1:
        raise InputError("--interactive: the other processes would not get the prompts. Use --prompt.")
    prompts: list[Any] = args.prompt + [read_prompt(path) for path in args.prompt_file]
    prompts += [prompt for path in args.prompts for prompt in read_prompts(path)]
    if args.chat and not (prompts or args.interactive):
        raise InputError("--chat: needs a user's turn. Add --prompt, --prompts or --interactive.")
    history = [] if args.system is None else [{"role": "system", "content": args.system}]
    prompts = [_as_chat(prompt, history) for prompt in prompts] if args.chat else prompts
    inputs = arguments.open_model(args)
    if args.chat:  # A missing or broken template shows before the model is loaded.
        inputs.config.model.require_causal("--chat", "Drop it, and write [MASK] in the prompt.")
        trial = prompts[0] if prompts else _as_chat("a", history)
        Prompts(inputs.data.tokenizer, inputs.config.model.vocab_size).of(trial)
    estimator = arguments.estimator_of(inputs)

    if prompts or not args.interactive:
        first = _answer(estimator, prompts or [""], options, args.json)
        if args.chat and len(prompts) == 1:
            history = _history(first)
    while args.interactive:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        line = line.rstrip("\r\n")
        if args.chat:
            history = _history(_answer(estimator, [_as_chat(line, history)], options, args.json))
        else:
            _answer(estimator, [line], options, args.json)


def _as_chat(prompt: Any, history: list[dict[str, Any]]) -> Any:
    if isinstance(prompt, str):
        return [*history, {"role": "user", "content": prompt}]
    has_system = prompt.messages[0]["role"] == "system"
    return prompt if has_system else prompt._replace(messages=history + prompt.messages)


def _history(result: dict[str, Any]) -> list[dict[str, Any]]:
    return [*result["prompt"], {"role": "assistant", "content": result["text"]}]


def _answer(estimator: Any, prompts: list[Any], options: dict[str, Any], as_json: bool) -> dict[str, Any]:
    """Prints the samples in order, each as soon as it is done. Returns the very first."""
    count = len(prompts) * (options["num_samples"] or 1)
    # Samples grow together, so only a lone one can be printed as it grows.
    if count == 1 and not as_json:
        return _stream(estimator, prompts[0], options)
    if count == 1:  # This way the engine keeps a chat's history.
        results = estimator.predict(prompts, **options)
    else:
        chosen = estimator.sampling_options(options)
        results = estimator.model.results(prompts, chosen)
    first: dict[str, Any] = {}
    with ProgressBar("Sampling", count, unit=" samples") as progress:
        for result in results:
            if sys.stdout.isatty() and sys.stderr.isatty():
                progress.clear()
            if as_json:
                arguments.print_result(result, as_json=True)
            elif arguments.prints_results():
                rule = ("-" * 40 + "\n") * bool(first)
                print(rule + _shown(estimator, result["prompt"]) + result["text"], flush=True)
            first = first or result
            if count > estimator.config.run.predict_batch_size and arguments.prints_results():
                progress.advance(1)
    return first


def _shown(estimator: Any, prompt: Any) -> str:
    """A reply is printed without its conversation, and a masked model's text holds its prompt."""
    return prompt if isinstance(prompt, str) and estimator.config.model.is_causal else ""


def _stream(estimator: Any, prompt: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Every process streams, since all must draw the same number of tokens at a time."""
    # The prompt waits for the first text, so that no note or error lands in its middle.
    unprinted = [_shown(estimator, prompt)]

    def show(_: int, text: str) -> None:
        if arguments.prints_results():
            print(*unprinted, text, sep="", end="", flush=True)
        unprinted.clear()

    (result,) = estimator.predict([prompt], on_text=show, **options)
    show(0, "\n")
    return result


def read_prompt(path: str) -> str:
    from gpt_mesh.documents.decoding import decode
    from gpt_mesh.documents.reading import BrokenInput, Reading, invalid_at

    try:
        with files.open_file(os.path.expanduser(path)) as file:
            text = "".join(decode(file, path, Reading()))
    except OSError as error:
        raise InputError(f"{path}: the prompt file cannot be read ({error.strerror or error}).") from None
    except BrokenInput:
        text = None
    if text is None or invalid_at(text) is not None:
        raise InputError(f"{path}: the prompt file is not text in a known encoding. Save it as UTF-8.")
    if not text:
        note(f"{path} is empty, so its samples start from nothing.")
    return text.replace("\r\n", "\n").replace("\r", "\n")
