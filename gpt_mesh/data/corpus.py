"""A run's data: its mixture of datasets, its held-out part, and the batch at any position."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gpt_mesh.console import note
from gpt_mesh.data import mixture
from gpt_mesh.data.batches import Batches, chosen_rows, is_first, padded, to_batch
from gpt_mesh.data.cache import digest
from gpt_mesh.data.formats.token_file import TokenFile
from gpt_mesh.data.order import BLOCK_TOKENS, Order, StripedOrder, count_sequences, is_worth_striping
from gpt_mesh.data.packing import ExampleStream, LegacyPairStream
from gpt_mesh.data.sources import lookup
from gpt_mesh.data.sources.dataset import Dataset, LazyTokenizer
from gpt_mesh.data.sources.entries import parse_entries
from gpt_mesh.data.sources.examples import CONVERSATIONS
from gpt_mesh.data.sources.token_datasets import one_tokenizer
from gpt_mesh.data.stream import Stream
from gpt_mesh.documents.reading import AS_DETECTED, ReadOptions
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer

_GROUP_TOKENS = 1 << 17
# Ends the fingerprint of data that is read in the striped order. A position means nothing without its order.
_STRIPED = "order-2"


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
    adapt: Callable[[Tokenizer], Tokenizer] = lambda tokenizer: tokenizer,
    reading: ReadOptions = AS_DETECTED,
    resumed: str | None = None,
) -> "Corpus":
    """Opens the config's `datasets` and `eval_datasets`.

    Data that names a tokenizer other than `tokenizer` is an error. If neither names one, the default serves.
    `adapt` gives the tokenizer the model's conventions, before it encodes anything.
    `resumed` is the fingerprint in the checkpoint that a run goes on from. The same data keeps the order that it had.
    """
    entries, eval_entries = parse_entries("datasets", datasets), parse_entries("eval_datasets", eval_datasets)
    if not entries and not eval_entries:
        raise InputError("datasets: is not set. Give a text file, or a folder from `gpt-mesh tokenize`.")
    if entries and all(entry.weight == 0 for entry in entries):
        raise InputError("datasets: every weight is 0. Give at least one dataset a larger weight.")
    entries, eval_entries = ([one for one in part if one.weight != 0] for part in (entries, eval_entries))
    names = dict.fromkeys(entry.name for entry in (*entries, *eval_entries))
    chosen, opened = LazyTokenizer.named(tokenizer or default_tokenizer), {}
    # Token files come first, since text is to be encoded with the tokenizer that they name.
    for name in sorted(names, key=lookup.is_text):
        dataset = opened[name] = lookup.open_dataset(name, chosen.adapted(adapt), not eval_entries, reading)
        if tokenizer is None:
            chosen = dataset.tokenizer or chosen
        elif dataset.tokenizer and dataset.tokenizer.get().fingerprint != chosen.get().fingerprint:
            raise InputError(
                f"{name}: was tokenized with {dataset.tokenizer.get().name}, but this run's tokenizer is "
                f"another one, {chosen.get().name}. Tokenize the text again with --tokenizer {tokenizer}."
            )
        elif dataset.tokenizer:
            _compare_openings(name, dataset.tokenizer.get(), adapt(chosen.get()))
    train, weights = [opened[entry.name] for entry in entries], [entry.weight for entry in entries]
    evaluation = [opened[entry.name] for entry in eval_entries]
    return Corpus(weights, train, evaluation, chosen, n_ctx, seed if shuffle else None, packed, resumed)


def example_lengths(
    datasets: Any, tokenizer: LazyTokenizer, reading: ReadOptions = AS_DETECTED
) -> np.ndarray | None:
    """The `n_ctx` that each example needs in order to stay whole. None if any of the data is plain text."""
    lengths = []
    for name, weight in parse_entries("datasets", datasets):
        if weight == 0:
            continue
        if not (lookup.is_text(name) and lookup.holds_examples(name, reading)):
            return None
        for file in lookup.open_dataset(name, tokenizer, False, reading).train:
            ids = file.read(0, file.tokens)
            parts = np.split(ids, np.flatnonzero(is_first(ids))[1:])
            lengths += [np.flatnonzero(part >= 0)[-1] for part in parts]
    return np.array(lengths) if lengths else None


def _compare_openings(name: str, written: Tokenizer, model: Tokenizer) -> None:
    theirs, ours = (one.decode(one.conventions.document_opening) or "nothing" for one in (written, model))
    if theirs != ours:
        note(
            f"{name}: its documents open with {theirs}, and this model's with {ours}. Tokenize the text again."
        )


def _is_striped(streams: list[Stream], content: str, resumed: str | None) -> bool:
    stored_content, _, order = str(resumed).partition("/")
    if stored_content != content:
        return any(map(is_worth_striping, streams))
    if order not in ("", _STRIPED):
        raise InputError(
            f"model_path: its run reads the data in {order!r:.40}, a later order. Upgrade gpt-mesh."
        )
    return bool(order)


class Corpus:
    """Made by `open_corpus`. A position counts training sequences from the start of the run."""

    def __init__(
        self,
        weights: list[float | None],
        train: list[Dataset],
        evaluation: list[Dataset],
        tokenizer: LazyTokenizer,
        n_ctx: int,
        seed: int | None,
        packed: bool,
        resumed: str | None = None,
    ) -> None:
        self._tokenizer, self._n_ctx, self._seed = tokenizer, n_ctx, seed
        self._is_named = one_tokenizer([*train, *evaluation]) is not None
        names = ", ".join(dataset.name for dataset in (train or evaluation)[:3])
        names += f" and {len(train) - 3} more" if len(train) > 3 else ""
        is_weighted = len(train) > 1 and any(weight is not None for weight in weights)
        train_files = [file for dataset in train for file in dataset.train]
        if train and not is_weighted and not any(file.examples for file in train_files):
            self._streams = [Stream(names, train_files)]
        else:
            self._streams = [self._stream(dataset.name, dataset.train, packed) for dataset in train]
        for stream in self._streams:
            if not count_sequences(stream, n_ctx):
                raise InputError(
                    f"{stream.name}: has {stream.tokens:,} tokens to train on, fewer than one sequence of "
                    f"n_ctx + 1 = {n_ctx + 1:,}. Use more data or a smaller n_ctx."
                )
        shares = mixture.integer_shares([weight or 1 for weight in weights]) if is_weighted else None
        self._shares = shares or [count_sequences(stream, n_ctx) for stream in self._streams]
        # A dataset that is named for evaluation gives its held-out part, or all of itself if it has none.
        sources = evaluation or [dataset for dataset in train if dataset.held_out]
        held_out = [self._stream(dataset.name, dataset.held_out or dataset.train) for dataset in sources]
        if evaluation and (short := [stream.name for stream in held_out if stream.tokens < 2]):
            raise InputError(f"{short[0]}: has fewer than 2 tokens, so there is nothing to predict.")
        self._held_out = [stream for stream in held_out if stream.tokens >= 2]

        content = digest(shares, *(stream.checksum for stream in self._streams))
        self._is_striped = _is_striped(self._streams, content, resumed)
        self.fingerprint = f"{content}/{_STRIPED}" if self._is_striped else content
        self.sequences_per_epoch = sum(count_sequences(stream, n_ctx) for stream in self._streams)
        self.held_out_sequences = sum(-(-(stream.tokens - 1) // n_ctx) for stream in self._held_out)
        self.train_tokens = sum(stream.unpadded_tokens for stream in self._streams)
        self.is_packed = packed and any(isinstance(stream, ExampleStream) for stream in self._streams)
        self.has_examples = any(type(stream) is not Stream for stream in [*self._streams, *held_out])
        self.has_conversations = any(file.format == CONVERSATIONS for file in train_files)
        self.has_held_out = bool(self._held_out)
        self.held_out_fingerprint = digest(*(stream.checksum for stream in self._held_out))
        self.description = f"{names}: {self.train_tokens:,} tokens" if train else names
        if self._held_out:
            self.description += f", {sum(stream.unpadded_tokens for stream in self._held_out):,} held out"

    @property
    def tokenizer(self) -> Tokenizer:
        return self._tokenizer.get()

    @property
    def named_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the data names or was encoded with; None where it is only assumed."""
        return self.tokenizer if self._is_named else None

    def batches(
        self, position: int, batch_size: int, rows: Sequence[int] | None = None, *, n_vocab: int
    ) -> Batches:
        """Endless. Batch k has the sequences from `position + k * batch_size` on, of which it gives `rows`."""
        if not self._streams:
            raise InputError("datasets: is not set, so there is nothing to train on.")
        for stream in self._streams:
            stream.check_ids(n_vocab)
        chosen = chosen_rows(rows, batch_size)
        count = max(1, min(_GROUP_TOKENS // (batch_size * self._n_ctx), 64))
        orders = [self._order(index, n_vocab) for index in range(len(self._streams))]

        def read_group(index: int) -> np.ndarray:
            positions = position + index * count * batch_size + np.arange(count * batch_size)
            wanted = self._as_rows(positions.reshape(count, batch_size), orders)[:, chosen]
            ascending, placing = np.unique(wanted.ravel(), return_inverse=True)
            group = np.empty((len(ascending), self._n_ctx + 1), np.int32)
            for order, (indices, turns) in zip(
                orders, mixture.interleave(self._shares, ascending), strict=True
            ):
                group[indices] = order.read(turns)
            return group[placing.reshape(wanted.shape)]

        def prefetched() -> Batches:
            """A thread reads the next group of batches while the model runs."""
            with contextlib.ExitStack() as stack:
                for order in orders:
                    stack.callback(order.close)
                pool = stack.enter_context(ThreadPoolExecutor(1))
                for group, _ in itertools.pairwise(pool.submit(read_group, n) for n in itertools.count()):
                    yield from map(to_batch, group.result())

        return prefetched()

    def held_out(self, batch_size: int, *, n_vocab: int) -> Batches:
        """The held-out data once, in order. Padding of weight 0 fills the last sequence and batch."""
        for stream in self._held_out:
            stream.check_ids(n_vocab)
        waiting = np.empty((0, self._n_ctx + 1), np.int32)
        for sequences in self._held_out_sequences(n_vocab):
            waiting = np.concatenate([waiting, sequences])
            while len(waiting) >= batch_size:
                yield to_batch(waiting[:batch_size])
                waiting = waiting[batch_size:]
        if len(waiting):
            yield to_batch(padded(waiting, batch_size))

    def _order(self, index: int, n_vocab: int) -> Order:
        stream, key = self._streams[index], None if self._seed is None else f"{self._seed} {index}"
        kind = StripedOrder if key and self._is_striped and is_worth_striping(stream) else Order
        return kind(stream, self._n_ctx, n_vocab, key)

    def _as_rows(self, positions: np.ndarray, orders: list[Order]) -> np.ndarray:
        """Each batch's positions in the order of its rows. Every host works out the same, and reads nothing for it."""
        if not any(isinstance(order, StripedOrder) for order in orders):
            return positions
        stripes, sources = np.empty(positions.size), mixture.interleave(self._shares, positions.ravel())
        for order, (indices, turns) in zip(orders, sources, strict=True):
            stripes[indices] = order.stripes(turns)
        return np.take_along_axis(positions, stripes.reshape(positions.shape).argsort(1, kind="stable"), 1)

    def _held_out_sequences(self, n_vocab: int) -> Iterator[np.ndarray]:
        step = max(1, BLOCK_TOKENS // self._n_ctx)
        for stream in self._held_out:
            count = -(-(stream.tokens - 1) // self._n_ctx)
            for first in range(0, count, step):
                yield stream.sequences(first, min(count, first + step), self._n_ctx, n_vocab)

    def _stream(self, name: str, token_files: list[TokenFile], packed: bool = False) -> Stream:
        if not (token_files and (examples := token_files[0].examples)):
            return Stream(name, token_files)
        if is_first(examples[0][0]):
            return ExampleStream(token_files[0], self._n_ctx, packed)
        return LegacyPairStream(token_files[0], examples, self._n_ctx, self._tokenizer.eos_id())
