"""A worker's job: from a batch of text to the ids that each split gains."""

import collections
from typing import NamedTuple

import numpy as np

from gpt_mesh.data.formats.manifest import SPLITS
from gpt_mesh.data.prepare.options import TokenizeOptions
from gpt_mesh.data.prepare.text_batches import Position, TextBatch
from gpt_mesh.tokenizer.pieces import encode
from gpt_mesh.tokenizer.tokenizer import BatchEncoder


class EncodedBatch(NamedTuple):
    ids: dict[str, np.ndarray]
    counts: collections.Counter[str]
    after: Position


def to_ids(
    encoder: BatchEncoder,
    options: TokenizeOptions,
    opening: np.ndarray,
    separator: np.ndarray,
    batch: TextBatch,
) -> EncodedBatch:
    pieces, counts = batch.pieces, collections.Counter[str]()
    counts["characters"] = sum(len(piece.text) for piece in pieces)
    if clean := options.cleaning:
        pieces = [piece._replace(text=clean(piece.text), context=clean(piece.context)) for piece in pieces]
        counts["cleaned"] = sum(old.text != new.text for old, new in zip(batch.pieces, pieces, strict=True))
    parts: dict[str, list[np.ndarray]] = {split: [separator[:0]] for split in SPLITS}
    for piece, ids in zip(pieces, encode(pieces, encoder), strict=True):
        split = "eval" if piece.held_out else "train"
        if piece.starts and piece.ends and len(ids) < options.minimum_size:
            counts.update({"short documents": 1, "short tokens": len(ids)})
            continue
        counts[split] += piece.starts
        if piece.starts and len(opening):
            ids = np.concatenate([opening, ids])
        if options.format == "bin":  # llm.c has the separator before each document.
            parts[split] += [separator, ids] if piece.starts else [ids]
        else:
            parts[split] += [ids, separator] if piece.ends else [ids]
    joined = {split: np.concatenate(parts[split]) for split in parts}
    counts["tokens"] = sum(map(len, joined.values()))
    return EncodedBatch(joined, counts, batch.after)
