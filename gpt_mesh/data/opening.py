"""From the config's `datasets` and `eval_datasets` to a `Corpus`."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gpt_mesh.config.objective import EXAMPLES
from gpt_mesh.console import note
from gpt_mesh.data import remarks
from gpt_mesh.data.corpus import Corpus, Weighted
from gpt_mesh.data.fingerprint import Fingerprint
from gpt_mesh.data.packing import Packing
from gpt_mesh.data.records import lengths_of
from gpt_mesh.data.rules import Rules
from gpt_mesh.data.sources import lookup, text_datasets
from gpt_mesh.data.sources.dataset import LazyTokenizer
from gpt_mesh.data.sources.entries import parse_entries
from gpt_mesh.data.sources.splitting import Split
from gpt_mesh.documents.inputs import find_inputs
from gpt_mesh.documents.preferences import holds_preferences
from gpt_mesh.documents.reading import AS_DETECTED, ReadOptions, Tally
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer


def open_corpus(
    datasets: Any,
    eval_datasets: Any = None,
    *,
    tokenizer: str | None = None,
    default_tokenizer: str = "gpt2",
    n_ctx: int,
    seed: int = 0,
    shuffle: bool = True,
    packed: bool = True,
    share_prefixes: bool = True,
    adapt: Callable[[Tokenizer], Tokenizer] = lambda tokenizer: tokenizer,
    reading: ReadOptions = AS_DETECTED,
    resumed: str | None = None,
    rules: Sequence[Rules] = (Rules(),),
) -> Corpus:
    """Opens the config's `datasets` and `eval_datasets`.

    Data that names a tokenizer other than `tokenizer` is an error. If neither names one, the default serves.
    `adapt` gives the tokenizer the model's conventions, before it encodes anything.
    `resumed` is the fingerprint in the checkpoint that a run goes on from. The same data keeps its order
    and its held-out part. The first of `rules` that gives that fingerprint is used, or else the last.
    """
    entries, eval_entries = parse_entries("datasets", datasets), parse_entries("eval_datasets", eval_datasets)
    if not entries and not eval_entries:
        raise InputError("datasets: is not set. Give a text file, or a folder from `gpt-mesh tokenize`.")
    if entries and all(entry.weight == 0 for entry in entries):
        raise InputError("datasets: every weight is 0. Give at least one dataset a larger weight.")
    entries, eval_entries = ([one for one in part if one.weight != 0] for part in (entries, eval_entries))
    names = dict.fromkeys(entry.name for entry in (*entries, *eval_entries))
    texts = [name for name in names if lookup.is_text(name)]
    chosen, opened = LazyTokenizer.named(tokenizer or default_tokenizer), {}
    # Token files come first, since text is to be encoded with the tokenizer that they name.
    for name in (name for name in names if name not in texts):
        dataset = opened[name] = lookup.open_dataset(name, chosen.adapted(adapt), Split(False))
        if tokenizer is None:
            chosen = dataset.tokenizer or chosen
        elif dataset.tokenizer:
            _check_tokenizer(name, dataset.tokenizer.get(), adapt(chosen.get()), tokenizer)
    encoder = chosen.adapted(adapt)
    chosen = encoder if texts and tokenizer is None else chosen
    stored = Fingerprint.parse(resumed) if resumed and entries else None
    marks = dict(zip((entry.name for entry in entries), (stored and stored.splits) or (), strict=False))

    def corpus_by(rule: Rules) -> Corpus:
        for name in texts:
            is_trained = any(entry.name == name for entry in entries)
            split = rule.split(not eval_entries, marks.get(name, ""), only_held_out=not is_trained)
            opened[name] = lookup.open_dataset(name, encoder, split, rule.reading(reading))
        train, evaluation = (
            [Weighted(opened[name], weight) for name, weight in part] for part in (entries, eval_entries)
        )
        packing = Packing(packed, shuffle, share_prefixes)
        return Corpus(
            train,
            evaluation,
            chosen,
            n_ctx,
            seed if shuffle else None,
            packing,
            stored,
            rule,
            reading.records,
        )

    for rule in rules[:-1]:
        with contextlib.suppress(InputError):
            if (corpus := corpus_by(rule)).fingerprint == resumed:
                break
    else:
        corpus = corpus_by(rules[-1])
        if (
            stored
            and stored.splits is None
            and len(rules) > 1
            and texts
            and corpus.has_held_out
            and not eval_entries
        ):
            note(
                "The data has changed and is split afresh, so this run may have trained on what is held out."
            )
    train = [opened[name] for name in dict.fromkeys(entry.name for entry in entries)]
    evaluated = [opened[entry.name] for entry in eval_entries] or [one for one in train if one.held_out]
    for line in (
        *(line for name in names for line in opened[name].notes),
        *remarks.cut_examples(train, evaluated, n_ctx, reading.records),
        *remarks.shared_records(train, evaluated, reading),
    ):
        note(line)
    return corpus


def example_lengths(
    datasets: Any, tokenizer: LazyTokenizer, reading: ReadOptions = AS_DETECTED
) -> np.ndarray | None:
    """The `n_ctx` that each example needs in order to stay whole. None if any of the data is plain text."""
    names = [name for name, weight in parse_entries("datasets", datasets) if weight != 0]
    if not names or not all(lookup.is_text(name) and lookup.holds_examples(name, reading) for name in names):
        return None
    needs = np.concatenate([text_datasets.example_needs(name, tokenizer.get(), reading) for name in names])
    return needs if reading.records == EXAMPLES else lengths_of(needs, reading.records)


def has_preferences(datasets: Any, reading: ReadOptions) -> bool:
    names = [name for name, weight in parse_entries("datasets", datasets) if weight != 0]
    texts = [name for name in names if name != text_datasets.PYTHON_DOCS and lookup.is_text(name)]
    return any(holds_preferences(find_inputs([name], Tally()), reading) for name in texts)


def _check_tokenizer(name: str, written: Tokenizer, model: Tokenizer, spec: str) -> None:
    if written.fingerprint != model.fingerprint:
        raise InputError(
            f"{name}: was tokenized with {written.name}, but this run's tokenizer is "
            f"another one, {model.name}. Tokenize the text again with --tokenizer {spec}."
        )
    theirs, ours = (one.decode(one.conventions.document_opening) or "nothing" for one in (written, model))
    if theirs != ours:
        note(
            f"{name}: its documents open with {theirs}, and this model's with {ours}. Tokenize the text again."
        )
