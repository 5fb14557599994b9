"""What runs of earlier releases need in order to go on as they began: their defaults, prompts, records and splits."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gpt_mesh import files
from gpt_mesh.checkpoint import lookup
from gpt_mesh.checkpoint.native import Checkpoint, is_complete
from gpt_mesh.checkpoint.origins import data_of
from gpt_mesh.checkpoint.source import Progress, Source
from gpt_mesh.config import Config
from gpt_mesh.console import note
from gpt_mesh.data.batches import Batch
from gpt_mesh.data.fingerprint import Fingerprint
from gpt_mesh.data.formats.examples import ExampleFile
from gpt_mesh.data.packing import Packing
from gpt_mesh.data.prepare.holdout import LONG, SHORTEST_TAIL, Holdout, Seen
from gpt_mesh.data.prepare.split_names import SplitFiles, by_name
from gpt_mesh.data.rules import Rules
from gpt_mesh.data.sources import lookup as data_lookup
from gpt_mesh.data.sources.entries import parse_entries
from gpt_mesh.data.sources.splitting import Division, Split, size_of
from gpt_mesh.data.stream import Stream
from gpt_mesh.documents.archives.containers import Member, read_members
from gpt_mesh.documents.conversations import Conversation, Pair
from gpt_mesh.documents.documents import RECORD_READERS, format_of
from gpt_mesh.documents.inputs import FORMATS, TFDS, Input
from gpt_mesh.documents.json_values import as_json, list_of
from gpt_mesh.documents.reading import AS_DETECTED, BrokenInput, Reading, ReadOptions, find_keys
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer
from gpt_mesh.tokenizer.loading import LocalFolder
from gpt_mesh.tokenizer.pieces import Piece

_KEYS: tuple[str, ...] = (
    "prompt",
    "completion",
    "messages",
    "conversations",
    "instruction",
    "input",
    "output",
)
_KEYS += ("system", "history", "tools")
_ROLES = dict.fromkeys(["gpt", "chatgpt", "model", "bot", "function_call"], "assistant")
_ROLES |= {"human": "user", "observation": "tool"}
_BY_TEXT = ReadOptions(columns=(("text", "text"),))


def defaults_of(source: Source) -> dict[str, Any]:
    """The values of the keys that a run was not given. Checkpoints 1 and 2 store none, so theirs are here."""
    if not isinstance(source, Checkpoint) or source.manifest["version"] > 2:
        return source.defaults
    config = source.config
    defaults = {key: value for key, value in config.resolved.items() if key not in config.given}
    # Whoever changes a default adds its earlier value here.
    defaults["eval_batch_size"] = min(config.batch_size, 16)
    names = [
        name for name, weight in parse_entries("datasets", data_of(source).get("datasets")) if weight != 0
    ]
    # Records with a column `text` were documents, whatever else they held.
    local = [name for name in names if not (files.is_url(name) or name.startswith(TFDS))]
    if any(_holds_examples(name, AS_DETECTED) and not _holds_examples(name, _BY_TEXT) for name in local):
        defaults["columns"] = dict(_BY_TEXT.columns)
    if config.data.mask_documents and config.data.pack_examples is not False:
        defaults["restart_positions"] = any(_holds_examples(name, _BY_TEXT) for name in names)
    return defaults


def earlier_run(config: Config) -> Source | None:
    """The run that a shipped pretraining config with `init_from` made in a folder of its own name."""
    if config.run.model_path or config.shipped in (None, config.name):
        return None
    with contextlib.suppress(InputError):
        source = lookup.newest_in(os.path.join("runs", str(config.shipped)))
        if source and all(
            source.settings.get(key) == config.given.get(key) for key in ("init_from", "datasets")
        ):
            return source
    return None


def has_new_held_out(source: Source, config: Config, fingerprint: str) -> bool:
    """For a checkpoint without a fingerprint of its held-out data, names and the training data must tell."""
    named = config.given.get("eval_datasets")
    if named not in (source.settings.get("eval_datasets"), data_of(source).get("eval_datasets")):
        return True
    return not named and source.progress.data_fingerprint not in (None, fingerprint)


def with_best(source: Source) -> Progress:
    """The progress of a checkpoint that may not have recorded its run's best one."""
    progress = source.progress
    if (
        progress.best_step is None
        and is_complete(source.path)
        and (best := lookup.best_of(Checkpoint.open(source.path)))
    ):
        return dataclasses.replace(progress, best_step=best.progress.step, best_loss=best.progress.eval_loss)
    return progress


def conventions_of(source: Source | None, config: Config, resumes: bool) -> Callable[[Tokenizer], Tokenizer]:
    """Gives a tokenizer the ways in which this model's run wrote pairs and turns, if it did not record them."""

    @functools.cache
    def had_pairs() -> bool | None:
        if not isinstance(source, Checkpoint) or source.tokenizer != source.path:
            return None
        return None if load_tokenizer(source.path).conventions.is_recorded else _trained_on_pairs(source)

    def upgraded(tokenizer: Tokenizer) -> Tokenizer:
        rules, keeps_data = tokenizer.conventions, False
        if resumes and source and isinstance(source.tokenizer, LocalFolder):
            keeps_data = config.given.get("datasets") == data_of(source).get("datasets")
        if not rules.is_recorded and (pairs := had_pairs()) is not None:
            # Training put end-of-text before each pair, and nothing before a document.
            tokenizer = tokenizer.with_conventions(opening=(tokenizer.eos_id,) * pairs, legacy_pairs=pairs)
        return tokenizer.with_conventions(
            legacy_pairs=tokenizer.conventions.legacy_pairs and resumes,
            legacy_turns=rules.had_legacy_turns and keeps_data,
        )

    return upgraded


def rules_of(fingerprint: str | None) -> list[Rules]:
    """Those to try for the data of a run with this fingerprint. It keeps its own for as long as it keeps its data."""
    if not fingerprint:
        return [_PairsAsText()]
    return [_ByPlace() if Fingerprint.parse(fingerprint).splits is None else _InOrder(), _PairsAsText()]


class _PairsAsText(Rules):
    def stream(self, file: ExampleFile, n_ctx: int, packing: Packing, eos_id: Callable[[], int]) -> Stream:
        if file.has_firsts:
            return super().stream(file, n_ctx, packing, eos_id)
        return _PairStream(file, n_ctx, eos_id())


class _InOrder(_PairsAsText):
    """Before best fit."""

    def stream(self, file: ExampleFile, n_ctx: int, packing: Packing, eos_id: Callable[[], int]) -> Stream:
        return super().stream(file, n_ctx, Packing(packing.joins), eos_id)


class _SplitByPlace(Split):
    """Records at even intervals, whatever their files are called."""

    def files(self, inputs: list[Input]) -> SplitFiles:
        return SplitFiles(inputs, [], [])

    def notes(self, inputs: list[Input]) -> list[str]:
        named = by_name(inputs)
        if self.only_held_out or not named.held_out:
            return []
        example = (named.unused or named.held_out)[0].path
        return [
            f"this run began by training on every split, even {example}, and goes on so. A new run would not."
        ]

    def records(self, keys: np.ndarray) -> tuple[np.ndarray, Division]:
        period = max(10, len(keys) // 2000)
        return (np.arange(1, len(keys) + 1) % period == 0) & self.holds_out, Division()

    def documents(
        self, inputs: list[Input], tokenizer: Tokenizer, reading: ReadOptions
    ) -> tuple[Holdout, Division]:
        return _EvenHoldout(min(0.1, (4 << 20) / size_of(inputs)) * self.holds_out), Division()


@dataclasses.dataclass(frozen=True)
class _EvenHoldout(Holdout):
    """Holds text out whenever the held-out part has fallen short of its fraction."""

    def tail(self, piece: Piece, seen: Seen, is_last: bool) -> int:
        length = len(piece.text)
        seen.characters, seen.count = seen.characters + length, seen.count + 1
        shortfall = round(seen.characters * self.fraction) - seen.held
        last_chance, is_short = is_last and not seen.held, piece.starts and piece.ends and length <= LONG
        is_due = shortfall >= seen.characters / seen.count / 2 or (last_chance and shortfall >= length)
        if is_short and is_due and seen.count > 1:
            return length
        if last_chance or (not is_short and shortfall >= SHORTEST_TAIL):
            return min(max(shortfall, 1), length - 1)
        return 0


class _PairStream(Stream):
    """Pairs as one text, each after an end-of-text."""

    def __init__(self, file: ExampleFile, n_ctx: int, eos_id: int) -> None:
        super().__init__(file.name, [file])
        # For each token, its place in the file. Padding has the place after the last.
        padding = np.full(n_ctx, file.tokens)
        ids, counts = file.read_counted(0, file.tokens)
        parts, used = [padding[:1]], 0
        for example in np.split(np.arange(file.tokens), file.starts[1:-1]):
            if used + len(example) > n_ctx:
                parts.append(padding[: -used % n_ctx])
                # The start of a long prompt is dropped, so that every sequence has something to learn.
                prompt = int((~counts[example]).sum())
                room = max(n_ctx - (len(example) - prompt), n_ctx // 2)
                used, example = 0, example[max(0, prompt - room) :]
            parts.append(example)
            used = (used + len(example)) % n_ctx
        places = np.concatenate([*parts, padding[: -used % n_ctx]])
        self._ids, self._counts = np.append(ids, eos_id)[places], np.append(counts, False)[places]
        self.checksum, self.tokens = file.checksum, len(places)

    def sequences(self, first: int, stop: int, n_ctx: int, n_vocab: int) -> Batch:
        places = np.arange(first, stop)[:, None] * n_ctx + np.arange(n_ctx + 1)
        return {"ids": self._ids[places], "weights": self._counts[places[:, 1:]]}


class _ByPlace(_InOrder):
    """Before checkpoint 3."""

    split, splits_by_content = _SplitByPlace, False

    def reading(self, options: ReadOptions) -> ReadOptions:
        names_columns = any(role != "text" for role, _ in options.columns)
        return options if names_columns else dataclasses.replace(options, examples_reader=_read_examples)


def _read_examples(inputs: Sequence[Input], reading: Reading) -> Iterator[tuple[Pair | Conversation, str]]:
    """The data was accepted once, so a record that does not fit has changed since. Today's reader will say how."""

    def read(member: Member, reading: Reading) -> Iterator[tuple[Pair | Conversation, str]]:
        where = member.name
        try:
            for record, where in RECORD_READERS[kind := format_of(member)](member, reading, _KEYS):
                values = {key: as_json(record[name], where) for key, name in find_keys(record, _KEYS).items()}
                if kind == "json" and ", line " in where:  # JSON Lines had floats for all numbers.
                    values = _with_whole_numbers(values, rounded=True)
                yield _example({key: x for key, x in values.items() if x is not None}, where), where
        except (LookupError, TypeError, AttributeError, OverflowError):
            raise BrokenInput(where, "is not a record that this run began with.") from None

    for source in inputs:
        yield from read_members(source.path, reading, read)


def _example(values: dict[str, Any], where: str) -> Pair | Conversation:
    def listed(key: str) -> list[Any]:
        return _with_whole_numbers(list_of(values.get(key) or None, key, where))

    if all(isinstance(values.get(key), str) for key in Pair._fields):
        return Pair(values["prompt"], values["completion"])
    if not (turns := listed("messages") or listed("conversations")):
        texts = [text for pair in listed("history") for text in pair]
        texts.append("\n\n".join(filter(None, [values["instruction"], values.get("input")])))
        texts += [values["output"]] if "output" in values else []
        turns = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    messages = list(map(_message, turns))
    if values.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message({"role": "system", "content": values["system"]}))
    return Conversation(messages, listed("tools") or None)


def _message(turn: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in turn.items() if value is not None}
    names = find_keys(fields, ["role", "from", "content", "value"])
    found = {key: fields.pop(name) for key, name in names.items()}
    role = (found["role"] if "role" in found else found["from"]).strip().lower()
    content = found.get("content", found.get("value", ""))
    text = content if isinstance(content, str) else "".join(part["text"] for part in content)
    return {"role": _ROLES.get(role, role), "content": text, **fields}


def _with_whole_numbers(value: Any, rounded: bool = False) -> Any:
    if isinstance(value, Mapping):
        return {key: _with_whole_numbers(item, rounded) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_whole_numbers(item, rounded) for item in value]
    number = float(value) if rounded and type(value) is int else value
    return int(number) if isinstance(number, float) and number.is_integer() else number


def _trained_on_pairs(checkpoint: Checkpoint) -> bool:
    if checkpoint.progress.data_fingerprint is None:  # Its data came from an input_fn.
        return False
    for name, weight in parse_entries("datasets", data_of(checkpoint).get("datasets")):
        try:
            if weight != 0 and data_lookup.is_text(name) and data_lookup.holds_examples(name):
                return True
        except InputError:
            if any(extension in name.lower() for extension, kind in FORMATS.items() if kind != "text"):
                note(
                    f"{checkpoint.path} does not record how its prompts start, and {name} is not there to "
                    "tell. It is taken to be plain text. If it held prompts and completions, put it back."
                )
    return False


def _holds_examples(name: str, reading: ReadOptions) -> bool:
    with contextlib.suppress(InputError):  # A model opens without its data.
        return data_lookup.is_text(name) and data_lookup.holds_examples(name, reading)
    return False
