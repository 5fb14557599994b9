"""Getting texts into rows of a key-value cache, with as little reading as what is there allows."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gpt_mesh.data import bins
from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.mesh.programs import Function, Programs
from gpt_mesh.placement import packing
from gpt_mesh.placement.model import pad_rows
from gpt_mesh.placement.packing import Text
from gpt_mesh.sampling.cache import move
from gpt_mesh.sampling.decoder import Decoder

# The tokens of a pass that goes on with a text. No shorter start of a text is worth looking for.
CPU_CHUNK, ACCELERATOR_CHUNK = 32, 256
KEPT_TOKENS = 8192  # Of finished chats. The latest is kept whatever its length.
# Prompts up to this length get a program of their own, since padding to 64 costs several steps.
_SHORT_PROMPT = 16

Place = tuple[int, int]  # A part of the batch, which some devices hold, and a row of it.


@dataclass(eq=False)
class Store:
    """Keys and values on the devices: in each part of the batch, `rows` rows of `length` tokens."""

    rows: int = 0
    length: int = 0
    tensors: list[dict] = field(default_factory=list)  # Each local device's, once something is written.
    texts: dict[Place, Text] = field(default_factory=dict)  # What the rows hold.


class Reader:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self._model, mesh = decoder, decoder.model, decoder.model.mesh
        self.on_cpu = mesh.devices.jit_mode is JitMode.KERNELS
        self.parts = mesh.layout.parts("batch")
        self.local_parts = [
            mesh.layout.index(number, self._model.storage.batch_axes) for number in mesh.local
        ]
        self.kept: list[Store] = []  # The least recently used first.
        self._chunk = CPU_CHUNK if self.on_cpu else ACCELERATOR_CHUNK
        self._programs, self._moves = Programs(), Programs()

    def read(self, cache: Store, texts: Mapping[Place, Text]) -> None:
        pending = dict(texts)
        while pending:
            for place, text in list(pending.items()):
                if found := self._longest_start(text, [cache, *self.kept], place[0]):
                    self._read_on(cache, place, pending.pop(place), *found)
            # Of texts that begin alike, one is read now, and the others go on from it.
            leaders: dict[tuple, Text] = {}
            now = {}
            for place, text in pending.items():
                leader = leaders.setdefault((place[0], text.ids[: self._chunk]), text)
                if leader == text or not self._reusable(leader, text):
                    now[place] = text
            if now:
                self._prefill(cache, now)
            pending = {place: text for place, text in pending.items() if place not in now}

    def resized(self, cache: Store, rows: int, length: int, places: Mapping[Place, Place]) -> Store:
        """Another cache. `places` has the old place of each row that it keeps, by its new one in the same part."""
        new = Store(rows, length, texts={place: cache.texts[old] for place, old in places.items()})
        if places:
            self._move(cache, new, {place: old[1] * cache.length for place, old in places.items()})
        return new

    def keep(self, cache: Store, place: Place) -> None:
        """Copies a row for a later text to go on from. It replaces the copies that it goes on from itself."""
        text = cache.texts[place]
        if len(text.ids) < self._chunk:
            return
        for store in list(self.kept):
            if all(_common(old, text) == len(old.ids) for old in store.texts.values()):
                self.kept.remove(store)
        length = self._model.padded_length(len(text.ids))
        while self.kept and length + sum(store.length for store in self.kept) > KEPT_TOKENS:
            del self.kept[0]
        self.kept.append(self.resized(cache, 1, length, {(place[0], 0): place}))

    def part_that_kept(self, text: Text) -> int | None:
        found = self._longest_start(text, self.kept)
        return found[2][0] if found else None

    def rounded_up(self, size: int) -> int:
        """To a power of two, since each size is another program. A CPU traces quickly, and also takes 3/4 of one."""
        power = power_of_two(size)
        return power * 3 // 4 if self.on_cpu and power > 2 and size <= power * 3 // 4 else power

    def run(self, function: Function, inputs: list, variant: Any = None) -> list[Any]:
        model = self._model
        # Each device keeps whole sequences, since one token cannot be split.
        layout = model.mesh.layout.without("sequence", "memory_length")
        programs, state = (self._moves, {}) if function is move else (self._programs, model.weights)
        return programs.run(
            (function.__name__, variant), inputs, lambda: model.mesh.program(function, state, layout)
        )

    def _reusable(self, held: Text, text: Text) -> int:
        """The tokens that are better copied than read. The rest is read for one text at a time, which is slower."""
        count = _common(held, text) if held.ids[: self._chunk] == text.ids[: self._chunk] else 0
        if self._model.settings.is_recurrent and count < len(held.ids):  # A state cannot be taken back.
            return 0
        return count if count >= (len(text.ids) - count) * self.parts else 0

    def _longest_start(
        self, text: Text, stores: Iterable[Store], part: int | None = None
    ) -> tuple[int, Store, Place] | None:
        found = [
            (count, store, place)
            for store in stores
            for place, held in store.texts.items()
            if part in (None, place[0]) and (count := self._reusable(held, text))
        ]
        return max(found, key=lambda one: one[0], default=None)

    def _read_on(self, cache: Store, place: Place, text: Text, count: int, store: Store, old: Place) -> None:
        if store in self.kept:
            self.kept.append(self.kept.pop(self.kept.index(store)))
        size, width = len(text.ids), self._chunk
        length = next(x for x in (256 * 4**power for power in itertools.count()) if x > size)
        row = self.resized(store, 1, min(length, self._model.context), {(place[0], 0): old})
        ids = np.array([[*text.ids, 0]], np.int32)
        columns = {"ids": ids, "positions": np.arange(size + 1, dtype=np.int32)[None]}
        columns |= text.boundaries.columns(ids)
        for start in range(count, size, width):
            # The last pass is filled up at the text's next position, which the next step writes again.
            places = np.minimum(np.arange(start, start + width, dtype=np.int32), size)
            feeds = {name: x[:, places] for name, x in columns.items()} | {
                "lengths": np.array([size], np.int32)
            }
            row.tensors = self.run(self._decoder.read_on, [feeds | {"cache": own} for own in row.tensors])
        cache.texts[place] = text
        self._move(row, cache, {place: 0})

    def _prefill(self, cache: Store, texts: Mapping[Place, Text]) -> None:
        """Each part reads the texts of its rows. They are packed, and equal ones are read once."""
        shares = [
            list(dict.fromkeys(text for place, text in texts.items() if place[0] == part))
            for part in range(self.parts)
        ]
        width = self._width(
            max(packing.ROW_TOKENS * self.on_cpu, *(len(text.ids) for text in texts.values()))
        )
        packs = [self._rows_of(share, width) for share in shares]
        # A CPU takes a few rows at a time, which needs less memory and fewer shapes. An accelerator takes all.
        count = power_of_two(max(map(len, packs)))
        count = min(count, max(1, packing.ROW_TOKENS // width)) if self.on_cpu else count
        for first in range(0, max(map(len, packs)), count):
            taken = [pack[first : first + count] for pack in packs]
            packed = Store(count, self._width(max(map(bins.used, itertools.chain(*taken)))))
            feeds = [packing.feeds_of(taken[x], shares[x], (count, packed.length)) for x in self.local_parts]
            for part, own in zip(self.local_parts, feeds, strict=True):
                own["lengths"] = pad_rows(np.array(list(map(bins.used, taken[part])), np.int32), count)
            packed.tensors = self.run(self._decoder.prefill, feeds)
            starts = {
                (part, shares[part][span.text]): index * packed.length + span.start
                for part, rows in enumerate(taken)
                for index, row in enumerate(rows)
                for span in row
            }
            firsts = {
                place: starts[key] for place, text in texts.items() if (key := (place[0], text)) in starts
            }
            cache.texts |= {place: texts[place] for place in firsts}
            self._move(packed, cache, firsts)

    def _rows_of(self, texts: list[Text], width: int) -> list[bins.Row]:
        if self._model.settings.is_recurrent:  # A row gives one state.
            return [[bins.Span(index, 0, len(text.ids))] for index, text in enumerate(texts)]
        return bins.pack([len(text.ids) for text in texts], width)

    def _width(self, size: int) -> int:
        if size <= _SHORT_PROMPT and self._model.context > 64:
            return _SHORT_PROMPT
        return min(self._model.padded_length(size), max(64, self.rounded_up(size)))

    def _move(self, source: Store, target: Store, firsts: Mapping[Place, int]) -> None:
        """`firsts` has where each row's text starts among the source's tokens."""
        places = np.full((self.parts, target.rows, target.length), -1, np.int32)
        for place, first in firsts.items():
            # Whole rows are written, so that nothing of an earlier text, such as an overflow, stays in them.
            last = min(len(target.texts[place].ids), source.length) - 1
            within = np.minimum(np.arange(target.length), max(last, 0))
            places[place] = np.minimum(first + within, source.rows * source.length - 1)
        inputs = [
            {"source": own, "places": places[part], "rows": places[part, :, :1] // source.length}
            for part, own in zip(self.local_parts, source.tensors, strict=True)
        ]
        for mine, own in zip(inputs, target.tensors, strict=False):
            mine["cache"] = own
        if source.tensors[0]:  # A model without attention has no keys.
            target.tensors, source.tensors = map(
                list, zip(*self.run(move, inputs, bool(target.tensors)), strict=True)
            )
        else:
            target.tensors = source.tensors


def power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def _common(one: Text, other: Text) -> int:
    """How many first tokens have the same keys and values in both."""
    size = min(len(one.ids), len(other.ids)) * (one.boundaries == other.boundaries)
    return next((index for index in range(size) if one.ids[index] != other.ids[index]), size)
