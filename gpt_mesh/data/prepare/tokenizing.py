"""From a corpus to a dataset folder: streaming, parallel, and able to go on after a kill."""

import collections
import contextlib
import copy
import functools
import glob
import json
import os
from collections.abc import Sequence
from typing import Any

import loky
import msgspec
import numpy as np

from gpt_mesh import files
from gpt_mesh.config import limits
from gpt_mesh.console import ProgressBar, note
from gpt_mesh.data.cache import cache_path, digest, identity
from gpt_mesh.data.formats import manifest
from gpt_mesh.data.formats.detection import has_token_extension
from gpt_mesh.data.formats.manifest import SPLITS, Manifest, SplitName
from gpt_mesh.data.prepare import workers
from gpt_mesh.data.prepare.encoding import to_ids
from gpt_mesh.data.prepare.holdout import Holdout, Seen
from gpt_mesh.data.prepare.options import TokenizeOptions
from gpt_mesh.data.prepare.output_folder import OutputFolder
from gpt_mesh.data.prepare.shard_writer import ShardWriter
from gpt_mesh.data.prepare.split_names import by_name
from gpt_mesh.data.prepare.text_batches import Position, fitted_holdout, text_batches
from gpt_mesh.documents.inputs import STDIN, TFDS, Input, absolute, find_inputs
from gpt_mesh.documents.reading import Reading, ReadOptions, Tally
from gpt_mesh.errors import InputError, RunError
from gpt_mesh.tokenizer import Tokenizer

_MOST_PROCESSES = 6  # By default. Together they stay under 1 GB.
_WORD_CACHE_BYTES = 1 << 27


class _State(msgspec.Struct):
    """What is stored after each shard, for a later run to go on from."""

    signature: str
    position: Position
    counts: dict[str, int]
    shards: dict[SplitName, int]
    pending: dict[SplitName, bytes]


def tokenize(
    names: Sequence[str],
    output_dir: str,
    tokenizer: Tokenizer,
    options: TokenizeOptions,
    *,
    held_out: Sequence[str] = (),
    processes: int | None = None,
    overwrite: bool = False,
) -> Manifest:
    """Writes the dataset, or returns the one that is there if it came from the same input and settings."""
    folder, tally = OutputFolder(str(output_dir), options.name, tokenizer, overwrite), Tally()
    if held_out and options.eval_fraction:
        raise InputError("--eval-input and --eval-fraction both choose the held-out text. Give one of them.")
    inputs = _inputs(names, held_out, tally, folder)
    job = _Job(", ".join(map(str, names[:3])), inputs, tokenizer, options, folder)
    return job.write(tally, processes, may_reuse=not overwrite)


def tokenize_once(
    name: str, inputs: list[Input], tokenizer: Tokenizer, reading: ReadOptions, holdout: Holdout
) -> Manifest:
    """Into the cache. Several processes of one run may get here together; one works and the others wait."""
    options = TokenizeOptions(reading=reading)
    path = cache_path("text", options.signature(tokenizer), holdout, *map(identity, inputs))
    try:
        files.make_dirs(os.path.dirname(path))
    except OSError as error:
        raise InputError(f"{path}: cannot be written ({error.strerror}). Change GPT_MESH_CACHE.") from None
    job = _Job(name, inputs, tokenizer, options, OutputFolder(path, options.name, tokenizer, False), holdout)
    return job.write(Tally(), wait=True)


def _inputs(names: Sequence[str], held_out: Sequence[str], tally: Tally, folder: OutputFolder) -> list[Input]:
    """The files to train on, and then those to hold out."""
    kept_back = {absolute(source.path): source for source in find_inputs(held_out, tally, folder.owns)}
    found, unused = find_inputs(names, tally, folder.owns), set()
    named = {absolute(os.path.expanduser(name)) for name in map(str, names)}
    for name in map(str, names):
        if name == STDIN or files.is_file(os.path.expanduser(name)):
            continue
        split = by_name(found if len(names) == 1 else find_inputs([name], Tally(), folder.owns))
        unused |= {absolute(source.path) for source in (*split.held_out, *split.unused)} - named
        if split.held_out and not held_out:
            note(f"{name}: {split.describe()}")
            kept_back |= {absolute(one.path): one for one in split.held_out if absolute(one.path) in unused}
    inputs = []
    for source in found:
        if absolute(source.path) in kept_back:  # A held-out file may lie in the folder to train on.
            continue
        if absolute(source.path) in unused:
            tally.skip("files of another split", source.path)
        else:
            inputs.append(source)
    return inputs + [source._replace(held_out=True) for source in kept_back.values()]


class _Job:
    def __init__(
        self,
        name: str,
        inputs: list[Input],
        tokenizer: Tokenizer,
        options: TokenizeOptions,
        folder: OutputFolder,
        holdout: Holdout | None = None,
    ) -> None:
        """With no `holdout`, one is fitted to the options' fraction."""
        for source in inputs:
            if has_token_extension(source.path):
                raise InputError(
                    f"{source.path}: holds tokens, not text. Give it as `datasets` to train on it."
                )
        self._name, self._holdout = name, holdout
        self._inputs, self._tokenizer, self._options, self._folder = inputs, tokenizer, options, folder
        self._separator = np.array(options.separator_ids(tokenizer), np.uint32)
        self._opening = np.array(tokenizer.conventions.document_opening, np.uint32)
        self._identities = [identity(source) for source in inputs]
        self._writers = {s: ShardWriter(options, tokenizer.n_vocab, s, folder.staging) for s in SPLITS}
        self.shards = {split: writer.shards for split, writer in self._writers.items()}
        self.counts = collections.Counter[str]()

    def write(
        self, tally: Tally, processes: int | None = None, may_reuse: bool = True, wait: bool = False
    ) -> Manifest:
        folder, most = self._folder, 1 if self._tokenizer.ids_are_bytes else _MOST_PROCESSES
        processes = processes or (loky.cpu_count() if self._options.cleaning else min(most, loky.cpu_count()))
        is_repeatable = all(one.size is not None or one.path.startswith(TFDS) for one in self._inputs)
        with folder.locked(wait):
            for finished in manifest.manifests_in(folder.path) if is_repeatable and may_reuse else []:
                if finished.values.get("source") == self.signature():
                    finished.open([*finished.shards["train"], *finished.shards["eval"]])
                    return finished
            try:
                with folder.staged():
                    start = self.resume() if files.exists(folder.state_path) else Position(tally, Seen())
                    tally = self.run(start, processes)
                    if not self.counts["tokens"]:
                        problem = f"{self._name}: there is no text to write."
                        raise InputError(" ".join([problem, *(f"{line}." for line in tally.lines())]))
                    return folder.publish(self.describe(tally), self.shards)
            except OSError as error:
                fix = "Make room, then run the same command to go on."
                raise RunError(
                    f"{folder.path}: cannot be written ({error.strerror or error}). {fix}"
                ) from None

    def signature(self, inputs: int | None = None) -> str:
        """Stands for the settings and the first `inputs` inputs, or all of them."""
        return digest(self._options.signature(self._tokenizer), *self._identities[:inputs])

    def resume(self) -> Position:
        staging, fix = self._folder.staging, "add --overwrite to start again"
        try:
            content = files.read_limited(self._folder.state_path, limits.DATASET_INDEX_BYTES)
            state = msgspec.convert(json.loads(content), _State)
            for split, writer in self._writers.items():
                writer.restore(state.shards[split], state.pending[split])
        except (msgspec.ValidationError, OSError, ValueError, KeyError, RecursionError) as error:
            raise InputError(f"{staging}: is damaged ({error}). Remove it, or {fix}.") from None
        # Later inputs may have changed: someone who repairs a broken line should not start again.
        done = state.position.input
        if not 0 <= done < len(self._inputs) or state.signature != self.signature(done):
            raise InputError(f"{staging}: is from other input or settings. Repeat that command, or {fix}.")
        self.counts.update(state.counts)
        note(f"Going on after {self.counts['tokens']:,} tokens that an earlier run wrote.")
        return state.position

    def run(self, start: Position, processes: int) -> Tally:
        sizes = [source.size or 0 for source in self._inputs]
        train, held_out = self._writers["train"], self._writers["eval"]
        reading = Reading(self._options.reading, copy.deepcopy(start.tally), sum(sizes[: start.input]))
        options, trained = self._options, [source for source in self._inputs if not source.held_out]
        holdout = self._holdout or fitted_holdout(
            options.eval_fraction, trained, self._tokenizer, options.reading
        )
        batches = text_batches(self._inputs, self._tokenizer, holdout, options.minimum_size, start, reading)
        encoder = self._tokenizer.corpus_encoder(_WORD_CACHE_BYTES // min(processes, _MOST_PROCESSES))
        encode = functools.partial(to_ids, encoder, self._options, self._opening, self._separator)
        with (
            contextlib.closing(train),
            contextlib.closing(held_out),
            ProgressBar("tokenizing", sum(sizes) or None, reading.bytes_read) as progress,
            contextlib.closing(workers.ordered_map(encode, batches, processes)) as results,
        ):
            for ids, counts, after in results:
                self.counts.update(counts)
                held_out.write(ids["eval"])
                if train.write(ids["train"]):
                    held_out.end_early()
                    self._save(after)
                done = reading.bytes_read or self.counts["characters"]
                progress.reach(done, f"{self.counts['tokens']:,} tokens")
            train.finish()
            held_out.finish()
        if short := self.counts["short documents"]:
            reading.tally.skipped[f"documents of under {self._options.minimum_size} tokens"] = short
        if cleaned := self.counts["cleaned"]:
            reading.tally.converted["texts by cleaning"] = cleaned
        return reading.tally

    def _save(self, position: Position) -> None:
        shards = {split: len(writer.shards) for split, writer in self._writers.items()}
        pending = {split: writer.pending.tobytes() for split, writer in self._writers.items()}
        state = _State(self.signature(position.input), position, dict(self.counts), shards, pending)
        files.write_bytes(self._folder.state_path, json.dumps(msgspec.to_builtins(state)).encode())

    def describe(self, tally: Tally) -> dict[str, Any]:
        """All of `dataset.json` but its shards."""
        folder, tokenizer, counts = absolute(self._folder.path), self._tokenizer, self.counts
        options, documents = self._options, counts["train"] + counts["eval"]
        tokens = {split: sum(shard.tokens for shard in self.shards[split]) for split in SPLITS}
        ending = "_[0-9]*.bin" if options.format == "bin" else "_[0-9]*.tfrecords"
        globs = {split: files.join(glob.escape(folder), options.prefix(split) + ending) for split in SPLITS}
        return {
            "writer": "gpt-mesh",
            "version": manifest.VERSION,
            "name": options.name,
            "format": options.format,
            "chunk_size": options.chunk_size if options.format == "tfrecord" else None,
            "path": globs["train"],
            "eval_path": globs["eval"] if tokens["eval"] else "",
            "n_vocab": tokenizer.n_vocab,
            "eos_id": int(self._separator[-1]),
            "opening": self._opening.tolist(),
            "padding_id": tokenizer.n_vocab,
            "tokenizer_is_pretrained": False,
            "tokenizer_path": files.join(folder, "tokenizer.json"),
            "tokenizer": {"name": tokenizer.name, "fingerprint": tokenizer.fingerprint},
            "documents": documents,
            "tokens": counts["tokens"],
            "splits": {split: {"documents": counts[split], "tokens": tokens[split]} for split in SPLITS},
            "source": self.signature(),
            "report": {
                "inputs": len(self._inputs),
                "characters": counts["characters"],
                "documents": documents + counts["short documents"],
                "skipped_tokens": counts["short tokens"],
                **vars(tally),
            },
        }
