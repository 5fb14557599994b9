"""The engine under all sampling. It draws for many samples at once, and admits the next whenever one ends."""

import dataclasses
import itertools
from collections import deque
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np

from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.placement import PlacedModel
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.placement.packing import Text
from gpt_mesh.sampling.choose import Numbers, Stages
from gpt_mesh.sampling.decoder import STEPS_PER_CALL, Decoder
from gpt_mesh.sampling.reader import Place, Reader, Store, power_of_two
from gpt_mesh.sampling.sample import Sample

STREAMED_STEPS = 4
_AHEAD = 256  # The cache has room for so many more tokens of each row, and grows after those.
_SHRINK_FLOPS = 3e10  # A smaller cache must save this much, since it is a copy and perhaps a new program.
_MOST_ENDS = 4  # A row's end tokens are padded to a multiple of this.


class Engine:
    """Every process makes the same calls, and gets all results. One thread at a time may use it."""

    def __init__(self, model: PlacedModel, n_tokens: int, batch_size: int, boundaries: Boundaries) -> None:
        """No id from `n_tokens` on is drawn."""
        self._model, self._batch_size, self._boundaries = model, batch_size, boundaries
        self._decoder = Decoder(model, min(n_tokens, model.settings.vocab_size), boundaries.restart_positions)
        self._reader, self._cache = Reader(self._decoder), Store()
        self._waiting: deque[Sample] = deque()
        self._active: dict[Place, Sample] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting or self._active)

    def submit(self, sample: Sample) -> None:
        """To cancel it, set its `is_cancelled`."""
        self._waiting.append(sample)

    def step(self, most: int = STEPS_PER_CALL) -> list[Sample]:
        """Draws up to `most` tokens for each row. Returns the samples that have grown or ended."""
        self._active = {place: sample for place, sample in self._active.items() if sample.remaining}
        newcomers: list[Sample] = []
        ended: list[Sample] = []
        while self._waiting and len(self._active) + len(newcomers) < self._batch_size:
            sample = self._waiting.popleft()
            (newcomers if sample.remaining else ended).append(sample)
        if not (self._active or newcomers):
            self._cache = Store()
            return ended
        # Only the host sees a stop string.
        if any(sample.options.stop for sample in (*self._active.values(), *newcomers)):
            most = min(most, STREAMED_STEPS)
        fresh = self._admit(newcomers, most)
        # A text that has outgrown the context is read afresh for each token, since all its positions move.
        fresh |= {
            place: sample for place, sample in self._active.items() if sample.size > self._model.context
        }
        self._reader.read(self._cache, {place: self._text_of(sample) for place, sample in fresh.items()})
        grown = list(self._active.values())
        self._draw(most)
        return ended + grown

    def run(self, samples: Iterable[Sample], most: int = STEPS_PER_CALL) -> Generator[Sample, None, None]:
        """Takes samples as there is room for them, and yields each whenever it has grown or ended."""
        source = iter(samples)
        try:
            while True:
                room = 2 * self._batch_size - len(self._active) - len(self._waiting)
                self._waiting += itertools.islice(source, room)
                if not self.is_busy:
                    return
                yield from self.step(most)
        finally:
            self.clear()

    def clear(self) -> None:
        """Drops all samples, and the cache. After a fault it may be half written."""
        self._waiting, self._active, self._cache = deque(), {}, Store()

    def _admit(self, newcomers: list[Sample], steps: int) -> dict[Place, Sample]:
        """Gives them rows, in a cache that is large enough for all to take their steps."""
        shares: list[list[Sample]] = [[] for _ in range(self._reader.parts)]
        for (part, _), sample in self._active.items():
            shares[part].append(sample)
        most_rows = self._model.mesh.layout.share(self._batch_size)
        for sample in newcomers:
            home = self._reader.part_that_kept(self._text_of(sample)) if len(shares) > 1 else 0
            share = min(shares, key=len) if home is None or len(shares[home]) == most_rows else shares[home]
            share.append(sample)
        rows, length = self._shape_for(max(map(len, shares)), [*itertools.chain(*shares)], steps)
        if (shape := (min(rows, most_rows), length)) != (self._cache.rows, self._cache.length):
            counters = [itertools.count() for _ in shares]
            places = {(old[0], next(counters[old[0]])): old for old in self._active}
            self._cache = self._reader.resized(self._cache, *shape, places)
            self._active = {place: self._active[old] for place, old in places.items()}
        admitted: dict[Place, Sample] = {}
        for part, share in enumerate(shares):
            free = ((part, row) for row in range(shape[0]) if (part, row) not in self._active)
            admitted |= dict(zip(free, (sample for sample in share if sample in newcomers), strict=False))
        self._active |= admitted
        return admitted

    def _shape_for(self, count: int, samples: list[Sample], steps: int) -> tuple[int, int]:
        """The cache's rows and length. Each new shape is another program, so it changes only where that pays."""
        cache, context, rounded_up = self._cache, self._model.context, self._reader.rounded_up

        def longest(ahead: int) -> int:
            return min(context, max(one.size + min(max(one.remaining, 1), ahead) - 1 for one in samples))

        length = min(context, max(64, rounded_up(longest(_AHEAD))))
        if not self._active:
            return rounded_up(count), length
        rows = power_of_two(count)
        if count > cache.rows or longest(steps) > cache.length:
            return rows if count > cache.rows else cache.rows, max(length, cache.length)
        # A CPU pays for each idle row.
        if self._reader.on_cpu and 2 * rows * length <= cache.rows * cache.length:
            weights = sum(parameter.count for parameter in self._model.parameters.values())
            saved = weights * cache.rows * min(_AHEAD, max(sample.remaining for sample in samples))
            if saved > _SHRINK_FLOPS:
                return rows, length
        return cache.rows, cache.length

    def _draw(self, steps: int) -> None:
        cache, context, active, decoder = self._cache, self._model.context, self._active, self._decoder
        fed, state = self._columns(steps)
        if self._model.mesh.devices.jit_mode is JitMode.WHOLE:
            decoder = dataclasses.replace(decoder, stages=Stages.of_any(np.concatenate(fed["numbers"])))
        state["seen"] = self._seen(not decoder.stages or decoder.stages.penalty)
        # The loop ends as soon as a row has to be read afresh, or leaves room for a sample that waits.
        steps = max(1, min(steps, context + 1 - max(sample.size for sample in active.values())))
        until = len(active) - 1 if self._waiting else 0
        common = {"steps": np.array(steps, np.int32), "until": np.array(until, np.float32)}
        inputs = [
            common
            | {name: x[part] for name, x in fed.items()}
            | {"state": {name: x[part] for name, x in state.items()} | {"cache": own}}
            for part, own in zip(self._reader.local_parts, cache.tensors, strict=True)
        ]
        outputs = self._reader.run(decoder.extend, inputs, decoder.stages)
        cache.tensors, cache.texts = [own["cache"] for _, own in outputs], {}
        record = outputs[0][0].numpy().reshape(self._reader.parts, cache.rows, STEPS_PER_CALL, -1)
        for place, sample in list(active.items()):
            window = sample.all_ids[-context:]
            drawn = record[place][:, 0]
            cache.texts[place] = self._text([*window, *map(int, drawn[drawn >= 0])], sample)
            sample.append(record[place])
            if not sample.remaining:
                del active[place]
                if sample.is_kept:
                    self._reader.keep(cache, place)

    def _columns(self, steps: int) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        """What `Decoder.extend` takes beside its state, and that state, each as [parts, rows, ...]."""

        def column(idle: Any, dtype: type = np.int32) -> np.ndarray:
            return np.full((self._reader.parts, self._cache.rows, *np.shape(idle)), idle, dtype)

        ends = max(len(sample.prompt.end_ids) for sample in self._active.values())
        fed = {"numbers": column(Numbers(), np.float32), "keys": column([0] * 3)}
        fed["ends"] = column([-1] * (ends + -ends % _MOST_ENDS))
        state = {name: column(0) for name in ("token", "position", "totals", "left")}
        if self._boundaries.eos_id is not None:
            fed["eos_id"], state["start"] = column(-1), column(0)
        for place, sample in self._active.items():
            window, rule = sample.all_ids[-self._model.context :], self._rule_of(sample)
            fed["numbers"][place], fed["keys"][place] = (
                Numbers.of(sample.options, sample.alternatives, sample.is_tempered),
                sample.key,
            )
            fed["ends"][place][: len(sample.prompt.end_ids)] = list(sample.prompt.end_ids)
            state["token"][place], state["position"][place] = window[-1], len(window) - 1
            state["totals"][place], state["left"][place] = sample.size, min(steps, max(1, sample.remaining))
            if rule.eos_id is not None:
                fed["eos_id"][place] = rule.eos_id
                state["start"][place] = rule.columns(np.array([window]))["starts"][0, -1]
        return fed, state

    def _seen(self, is_read: bool) -> np.ndarray:
        """Which tokens each row's text has. A program without the penalty is spared the copy."""
        count = self._decoder.n_tokens
        seen = np.zeros((self._reader.parts, self._cache.rows, count if is_read else 1), bool)
        for place, sample in self._active.items():
            if sample.options.repetition_penalty != 1 and is_read:
                ids = np.array(sample.all_ids)
                seen[place][ids[ids < count]] = True
        return seen

    def _text_of(self, sample: Sample) -> Text:
        return self._text(sample.all_ids[-self._model.context :], sample)

    def _text(self, ids: list[int], sample: Sample) -> Text:
        """What the cache holds of these ids: all but the last, which the next step reads."""
        return Text(tuple(ids[:-1]), self._rule_of(sample))

    def _rule_of(self, sample: Sample) -> Boundaries:
        """As in training, a conversation is one text, even if its turns end with end-of-text."""
        return Boundaries() if sample.prompt.is_conversation else self._boundaries
