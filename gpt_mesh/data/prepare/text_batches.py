"""The corpus as batches of text that are the same in every run, so that a later run can go on from any."""

import contextlib
import copy
import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from gpt_mesh.data.prepare.holdout import Holdout, Seen
from gpt_mesh.documents.documents import read_documents
from gpt_mesh.documents.inputs import TFDS, Input
from gpt_mesh.documents.reading import Reading, ReadOptions, Tally
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.tokenizer.pieces import Piece, divide, gather

# In characters: how much of a document is held at once, encoded at once, and given to a worker at once.
_SEGMENT = 1 << 21
_PIECE = 1 << 15
_BATCH = 1 << 18


@dataclasses.dataclass(frozen=True)
class Position:
    """A place after some batches of one input. The tally and `seen` are those at that input's start."""

    tally: Tally
    seen: Seen
    input: int = 0
    batches: int = 0
    checksum: int = 0


class TextBatch(NamedTuple):
    pieces: list[Piece]
    after: Position


def fitted_holdout(
    fraction: float, inputs: Sequence[Input], tokenizer: Tokenizer, options: ReadOptions
) -> Holdout:
    """Looks at the first documents, unless they come from a pipe, which can be read only once."""
    if not fraction or any(source.size is None and not source.path.startswith(TFDS) for source in inputs):
        return Holdout(fraction)
    fragments = (fragment for source in inputs for fragment in read_documents(source.path, Reading(options)))
    with contextlib.closing(fragments):
        return Holdout.fitted(fraction, gather(fragments, tokenizer, _SEGMENT), len(inputs))


def text_batches(
    inputs: Sequence[Input],
    tokenizer: Tokenizer,
    holdout: Holdout,
    minimum_size: int,
    start: Position,
    reading: Reading,
) -> Iterator[TextBatch]:
    """The batches after `start`. Its input is read again up to there, which is far quicker than encoding."""
    seen, last = copy.copy(start.seen), sum(not source.held_out for source in inputs) - 1
    size = max(_PIECE, 32 * minimum_size)  # A document under the minimum must be in one piece to be noticed.
    for index, source in enumerate(inputs[start.input :], start.input):
        at = Position(copy.deepcopy(reading.tally), copy.copy(seen), index)
        segments = gather(read_documents(source.path, reading), tokenizer, _SEGMENT)
        if source.held_out:
            segments = (segment._replace(held_out=True) for segment in segments)
        else:
            segments = holdout.assign(segments, seen, tokenizer, index == last)
        caught_up = index > start.input or not start.batches
        for pieces in _grouped(piece for segment in segments for piece in divide(segment, tokenizer, size)):
            content = "".join(f"{piece.text}{piece.ends:d}{piece.held_out:d}" for piece in pieces).encode()
            at = Position(at.tally, at.seen, index, at.batches + 1, zlib.crc32(content, at.checksum))
            if caught_up:
                yield TextBatch(pieces, at)
            elif at.batches == start.batches and not (caught_up := at.checksum == start.checksum):
                break
        if not caught_up:
            raise InputError(f"{source.path}: is not what the last run read. Add --overwrite to start again.")


def _grouped(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch: list[Piece] = []
    length = 0
    for piece in pieces:
        batch.append(piece)
        length += len(piece.text) + 32  # Even a very short document costs something.
        if length >= _BATCH:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch
