"""A run's data: its mixture of datasets, its held-out part, and the batch at any position."""

import contextlib
import functools
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.config.objective import EXAMPLES
from gpt_mesh.data import mixture
from gpt_mesh.data.batches import Batch, Batches, blank, rows_of
from gpt_mesh.data.cache import digest
from gpt_mesh.data.fingerprint import Fingerprint
from gpt_mesh.data.formats.examples import CONVERSATIONS, ExampleFile
from gpt_mesh.data.formats.token_file import TokenFile
from gpt_mesh.data.held_out import HeldOut
from gpt_mesh.data.order import Order, StripedOrder, count_sequences, is_worth_striping, permutation
from gpt_mesh.data.packing import ALONE, ExampleStream, Packing
from gpt_mesh.data.records import Prompted, Ranked, RecordStream
from gpt_mesh.data.rules import Rules
from gpt_mesh.data.sources.dataset import Dataset, LazyTokenizer
from gpt_mesh.data.sources.token_datasets import one_tokenizer
from gpt_mesh.data.stream import Stream
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer

_GROUP_TOKENS = 1 << 17
_permutation = functools.lru_cache(16)(permutation)


class Weighted(NamedTuple):
    dataset: Dataset
    weight: float | None


def _shares(entries: list[Weighted]) -> list[int] | None:
    """None for a list that gives no weights."""
    is_weighted = len(entries) > 1 and any(weight is not None for _, weight in entries)
    return mixture.integer_shares([weight or 1 for _, weight in entries]) if is_weighted else None


def _targets(token_files: list[TokenFile]) -> int:
    if token_files and isinstance(token_files[0], ExampleFile):
        return token_files[0].counted
    return sum(file.tokens for file in token_files) - 1


class Corpus:
    """Made by `open_corpus`. A position counts training sequences from the start of the run."""

    def __init__(
        self,
        entries: list[Weighted],
        eval_entries: list[Weighted],
        tokenizer: LazyTokenizer,
        n_ctx: int,
        seed: int | None,
        packing: Packing,
        stored: Fingerprint | None,
        rules: Rules,
        kind: str = EXAMPLES,
    ) -> None:
        self._kind = kind
        self._tokenizer, self._n_ctx, self._seed, self._rules = tokenizer, n_ctx, seed, rules
        by_content = rules.splits_by_content
        train, evaluation = ([entry.dataset for entry in part] for part in (entries, eval_entries))
        self._is_named = one_tokenizer([*train, *evaluation]) is not None
        names = ", ".join(dataset.name for dataset in (train or evaluation)[:3])
        names += f" and {len(train) - 3} more" if len(train) > 3 else ""
        shares, train_files = _shares(entries), [file for dataset in train for file in dataset.train]
        if (
            train
            and kind == EXAMPLES
            and not shares
            and not any(isinstance(file, ExampleFile) for file in train_files)
        ):
            self._streams = [Stream(names, train_files)]
        else:
            self._streams = [self._stream(dataset.name, dataset.train, packing) for dataset in train]
        for stream in self._streams:
            if not count_sequences(stream, n_ctx):
                raise InputError(
                    f"{stream.name}: has {stream.tokens:,} tokens to train on, fewer than one sequence of "
                    f"n_ctx + 1 = {n_ctx + 1:,}. Use more data or a smaller n_ctx."
                )
        self._shares = shares or [count_sequences(stream, n_ctx) for stream in self._streams]
        sources, self.held_out_fingerprint = self._sources(eval_entries or entries, bool(eval_entries))
        held_out = [stream for source in sources for stream in source.streams]
        self._held_out = HeldOut(names, 1, held_out, n_ctx)
        self.held_out_sources = sources if by_content or not sources else [self._held_out]

        content = digest(shares, *(stream.checksum for stream in self._streams))
        splits = tuple(dataset.split for dataset in train) if by_content else None
        fingerprint = Fingerprint(content, any(map(is_worth_striping, self._streams)), splits)
        if stored and stored.content == content and by_content == (stored.splits is not None):
            fingerprint = stored
        self.fingerprint, self._is_striped = str(fingerprint), fingerprint.is_striped
        self.sequences_per_epoch = sum(count_sequences(stream, n_ctx) for stream in self._streams)
        self.held_out_sequences = self._held_out.sequences
        self.train_tokens = sum(stream.unpadded_tokens for stream in self._streams)
        self.is_packed = packing.joins and any(isinstance(stream, ExampleStream) for stream in self._streams)
        self.shares_prefixes = any(stream.shares_prefixes for stream in self._streams)
        self.has_examples = any(type(stream) is not Stream for stream in [*self._streams, *held_out])
        self.has_conversations = any(file.format == CONVERSATIONS for file in train_files)
        self.has_held_out = bool(held_out)
        self.description = f"{names}: {self.train_tokens:,} tokens" if train else names
        if held_out:
            self.description += f", {sum(stream.unpadded_tokens for stream in held_out):,} held out"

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
        chosen = np.arange(batch_size) if rows is None else np.array(rows)
        count = max(1, min(_GROUP_TOKENS // (batch_size * self._n_ctx), 64))
        orders = [self._order(index, n_vocab) for index in range(len(self._streams))]

        def read_group(index: int) -> list[Batch]:
            positions = position + index * count * batch_size + np.arange(count * batch_size)
            wanted = self._as_rows(positions.reshape(count, batch_size), orders)[:, chosen]
            ascending, placing = np.unique(wanted.ravel(), return_inverse=True)
            group = blank(len(ascending), self._n_ctx, self.has_examples, self.shares_prefixes)
            for order, (indices, turns) in zip(
                orders, mixture.interleave(self._shares, ascending), strict=True
            ):
                order.read(turns, group, indices)
            return [rows_of(group, rows) for rows in placing.reshape(wanted.shape)]

        def prefetched() -> Batches:
            """A thread reads the next group of batches while the model runs."""
            with contextlib.ExitStack() as stack:
                for order in orders:
                    stack.callback(order.close)
                pool = stack.enter_context(ThreadPoolExecutor(1))
                for group, _ in itertools.pairwise(pool.submit(read_group, n) for n in itertools.count()):
                    yield from group.result()

        return prefetched()

    def records(self, position: int, count: int, *, n_vocab: int) -> list[Ranked | Prompted]:
        """Like one batch, for records that are not rows."""
        found: list[Any] = [None] * count
        places = mixture.interleave(self._shares, position + np.arange(count))
        for number, (stream, (indices, turns)) in enumerate(zip(self._streams, places, strict=True)):
            assert isinstance(stream, RecordStream)
            for index, (epoch, turn) in zip(
                indices, (divmod(int(x), stream.count) for x in turns), strict=True
            ):
                which = (
                    turn
                    if self._seed is None
                    else _permutation(stream.count, self._seed, number, epoch)[turn]
                )
                found[index] = stream.record(which, n_vocab)
        return found

    def held_out(self, batch_size: int, *, n_vocab: int) -> Batches:
        """All held-out data once, one source after another."""
        return self._held_out.batches(batch_size, n_vocab)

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

    def _sources(self, entries: list[Weighted], are_for_evaluation: bool) -> tuple[list[HeldOut], str]:
        """The held-out sources and their fingerprint. With no weights, each counts as its size does."""
        shares, sources, checksums = _shares(entries), dict[str, HeldOut](), []
        for index, (dataset, _) in enumerate(entries):
            # A dataset that is named for evaluation gives its held-out part, or all of itself if it has none.
            name, part = dataset.name, dataset.held_out or (dataset.train if are_for_evaluation else [])
            if (stream := self._stream(name, part)).tokens < 2:
                if are_for_evaluation:
                    raise InputError(f"{name}: has fewer than 2 tokens, so there is nothing to predict.")
                continue
            weight = (
                shares[index] if shares else max(1, _targets(part if are_for_evaluation else dataset.train))
            )
            earlier = sources[name].weight if name in sources else 0
            sources[name] = HeldOut(name, earlier + weight, [stream], self._n_ctx)
            checksums.append([file.checksum for file in part])
        weights = mixture.integer_shares([source.weight for source in sources.values()]) if shares else None
        return list(sources.values()), digest(weights if len(sources) > 1 else None, *checksums)

    def _stream(self, name: str, token_files: list[TokenFile], packing: Packing = ALONE) -> Stream:
        if not (token_files and isinstance(file := token_files[0], ExampleFile)):
            if token_files and self._kind != EXAMPLES:
                raise InputError(
                    f"{name}: is plain text, and this objective needs records of {self._kind}. Give those."
                )
            return Stream(name, token_files)
        if self._kind != EXAMPLES:
            if not (stream := RecordStream(file, self._n_ctx, self._kind)).count:
                raise InputError(f"{name}: none of its {self._kind} fits n_ctx = {self._n_ctx}. Raise that.")
            return stream
        return self._rules.stream(file, self._n_ctx, packing, self._tokenizer.eos_id)
