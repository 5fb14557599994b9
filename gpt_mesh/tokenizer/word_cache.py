"""Encoding each distinct word once. Most of a corpus is words that it has had before.

A dictionary knows every word. In front of it, a hash table that NumPy reads for a whole batch at once holds the
short ones that were met last, so that few words ever become Python objects.
"""

import array
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from gpt_mesh.tokenizer.words import END, Bounds, word_bounds

_BYTES_PER_ENTRY = 128
_MOST_SLOT_BITS = 18
_KEY_BYTES = 16
# A key is the word itself, filled up with END. For each length, the filling of the key's two halves.
_FILLINGS = np.frombuffer(
    b"".join(bytes(length).ljust(_KEY_BYTES, END) for length in range(_KEY_BYTES + 1)), np.int64
).reshape(-1, 2)
_MIXERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9], np.uint64).view(np.int64)


class WordCache:
    """Gives the same ids as a tokenizer that splits text at least at `bounds`."""

    def __init__(
        self,
        encode: Callable[[Sequence[str]], list[np.ndarray]],
        most_bytes: int,
        bounds: Bounds = word_bounds,
    ) -> None:
        self._encode, self._most_bytes, self._bounds = encode, most_bytes, bounds
        self._slot_bits = min(_MOST_SLOT_BITS, max(1, (most_bytes // _BYTES_PER_ENTRY).bit_length()))
        self._clear()

    def encode_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        if not texts:
            return []
        if self._bytes > self._most_bytes:
            self._clear()
        encoded = [text.encode() for text in texts]
        content = END.join([*encoded, b""])
        bounds = self._bounds(content)
        spans = self._spans_of(content, bounds)
        firsts, counts = spans >> 32, spans & 0xFFFFFFFF
        stops = counts.cumsum()
        places = np.repeat(firsts + counts - stops, counts) + np.arange(stops[-1])
        ids = np.frombuffer(self._ids, np.uint32).take(places)
        ends = np.searchsorted(bounds, np.cumsum([len(text) + 1 for text in encoded]) - 1)
        return [ids[start:stop] for start, stop in itertools.pairwise([0, *stops[ends].tolist()])]

    def _clear(self) -> None:
        self._ids = array.array("I")  # Of all known words, end to end.
        self._spans = {END: 0}  # Where a word's ids begin, shifted up by 32 bits, plus their number.
        # A row is a key's two halves and its span, and is padded to a size that is quick to copy.
        self._table = np.zeros((1 << self._slot_bits, 4), np.int64)
        self._table[:, :2] = _FILLINGS[0]  # END's own key, which has no ids.
        self._bytes = 0

    def _spans_of(self, content: bytes, bounds: np.ndarray) -> np.ndarray:
        starts, lengths = bounds[:-1], np.diff(bounds)
        following = np.ndarray(len(content), f"V{_KEY_BYTES}", content + bytes(_KEY_BYTES), strides=(1,))
        keys = following[starts].view(np.int64).reshape(-1, 2) | _FILLINGS.take(lengths, 0, mode="clip")
        low, high = keys.T
        slots = ((low ^ high * _MIXERS[0]) * _MIXERS[1] >> 64 - self._slot_bits) & (len(self._table) - 1)
        rows = self._table.take(slots, 0)
        missed = np.flatnonzero((rows[:, 0] != low) | (rows[:, 1] != high) | (lengths > _KEY_BYTES))
        edges = zip(starts[missed].tolist(), bounds[missed + 1].tolist(), strict=True)
        rows[missed, 2] = self._look_up([content[start:stop] for start, stop in edges])
        short = missed[lengths[missed] <= _KEY_BYTES]
        rows[short, :2] = keys[short]
        self._table[slots[short]] = rows[short]
        return rows[:, 2]

    def _look_up(self, words: list[bytes]) -> list[int]:
        new = list(set(words).difference(self._spans))
        for word, ids in zip(new, self._encode([word.decode() for word in new]), strict=True):
            self._spans[word] = len(self._ids) << 32 | len(ids)
            self._ids.frombytes(ids.tobytes())
            self._bytes += _BYTES_PER_ENTRY + len(word) + ids.nbytes
        return list(map(self._spans.__getitem__, words))
