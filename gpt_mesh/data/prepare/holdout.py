"""Choosing the held-out text by its content, so that copies fall on one side and an edit moves nothing else."""

import dataclasses
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import cast

from gpt_mesh.tokenizer.pieces import Piece, cut
from gpt_mesh.tokenizer.tokenizer import Tokenizer

# In characters. Longer documents are cut rather than held out whole, but not for less than a page or two.
LONG = 1 << 17
SHORTEST_TAIL = 1 << 12
FEWEST_RECORDS = 10  # Of fewer different ones, even one is more than a tenth.


def key_of(text: str) -> float:
    """A number from 0 to below 1 that stands for a text. A record is held out if this is below a fraction."""
    checksum = hashlib.sha256(text.encode(errors="surrogatepass")).digest()
    return (int.from_bytes(checksum[:8], "big") >> 11) / 2**53


def dividing(fraction: float, lowest: float, highest: float) -> float:
    """`fraction` if it has keys on both sides. Else the one that holds out just the lowest, if others remain."""
    if lowest < fraction <= highest:
        return fraction
    return math.nextafter(lowest, 1) if lowest < highest else 0.0


@dataclasses.dataclass
class Seen:
    """Running counts, which a resumed `tokenize` restores."""

    characters: int = 0
    held: int = 0
    count: int = 0


@dataclasses.dataclass(frozen=True)
class Holdout:
    """Holds out whole documents by their keys, and the ends of long ones, or with `cuts_all` of all."""

    fraction: float = 0.0
    cuts_all: bool = False

    @classmethod
    def fitted(cls, fraction: float, pieces: Iterable[Piece], inputs: int) -> "Holdout":
        """One that leaves text on both sides. It reads only as many pieces as it takes to be sure."""
        count, lowest, highest = 0, math.inf, 0.0
        keys: set[float] = set()
        for piece in pieces:
            count, key = count + 1, _key(piece)
            if len(keys) < FEWEST_RECORDS:
                keys.add(key)
            lowest, highest = min(lowest, key), max(highest, key if _is_short(piece) else math.inf)
            if not piece.ends or (len(keys) == FEWEST_RECORDS and lowest < fraction <= highest):
                return cls(fraction)
        if len(keys) < FEWEST_RECORDS:
            return cls(fraction, cuts_all=max(count, inputs) > 1)
        return cls(dividing(fraction, lowest, highest))

    def assign(
        self, pieces: Iterable[Piece], seen: Seen, tokenizer: Tokenizer, is_last_input: bool
    ) -> Iterator[Piece]:
        if not self.fraction:
            yield from pieces
            return
        for current, following in itertools.pairwise(itertools.chain(pieces, [None])):
            piece, is_last = cast(Piece, current), is_last_input and following is None
            for part in _parts(piece, self.tail(piece, seen, is_last), tokenizer, is_last):
                seen.held += part.held_out * len(part.text)
                yield part

    def tail(self, piece: Piece, seen: Seen, is_last: bool) -> int:
        """How many characters at the end of a piece are held out."""
        if piece.starts:
            seen.characters, seen.held, seen.count = 0, 0, seen.count + 1
        length = len(piece.text)
        seen.characters += length
        shortfall = round(seen.characters * self.fraction) - seen.held
        last_chance = piece.ends and not seen.held
        if last_chance and (self.cuts_all or (is_last and seen.count == 1)):
            return min(max(shortfall, 1), length - 1)
        if _is_short(piece):
            return length if _key(piece) < self.fraction else 0
        if shortfall >= SHORTEST_TAIL or (last_chance and _key(piece) < self.fraction):
            return min(max(shortfall, SHORTEST_TAIL), length - 1)
        return 0


def _is_short(piece: Piece) -> bool:
    return piece.starts and piece.ends and len(piece.text) <= LONG


def _key(piece: Piece) -> float:
    """A long document gives only a short tail, so it is chosen that much more often."""
    return key_of(piece.text) * (1 if _is_short(piece) else SHORTEST_TAIL / len(piece.text))


def _parts(piece: Piece, tail: int, tokenizer: Tokenizer, is_last: bool) -> list[Piece]:
    if tail <= 0:
        return [piece]
    if tail == len(piece.text):
        return [piece._replace(held_out=True)]
    first, second = cut(piece, len(piece.text) - tail, tokenizer)
    # The end-of-text id stays with the training text whenever another document will follow it there.
    if is_last:
        return [first, second._replace(held_out=True)]
    return [first._replace(ends=piece.ends), second._replace(held_out=True, ends=False)]
