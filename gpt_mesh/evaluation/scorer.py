"""The forward pass on any mesh, for any number of sequences of any length up to the context."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpt_mesh import ops
from gpt_mesh.config import Config
from gpt_mesh.errors import InputError
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.mesh.programs import Program, Programs
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model import Tokens, gpt
from gpt_mesh.ops.slicewise import Slicewise
from gpt_mesh.placement import PlacedModel, packing
from gpt_mesh.placement.boundaries import Boundaries

_SPARE_TOKENS = 1024
_CPU_TOKENS = 1024  # A CPU is no faster with more at once.


class Scorer:
    """Every process passes the same sequences, and gets all results."""

    def __init__(self, model: PlacedModel, tokens_at_once: int, boundaries: Boundaries) -> None:
        self.model, self._tokens_at_once, self._boundaries = model, tokens_at_once, boundaries
        self._programs = Programs()
        self._shapes: set[tuple] = set()  # The rows, length and feeds of the calls that `_run` has made.

    def score(
        self, ids: np.ndarray, eos_id: int | None = None, firsts: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """For each id after the first, its cross-entropy and whether it was the likeliest.

        With `eos_id`, attention does not cross documents, except in the rows that `firsts` marks as examples.
        """
        columns = replace(self._boundaries, eos_id=eos_id).columns_if_any(ids[:, :-1], firsts)
        losses, correct = self._run({"ids": ids[:, :-1], "targets": ids[:, 1:], **columns})
        return losses, correct > 0

    def logits(self, ids: np.ndarray) -> np.ndarray:
        (logits,) = self._run({"ids": ids, **self._boundaries.columns_if_any(ids)})
        return logits[..., : self.model.settings.vocab_size]

    def score_ends(
        self, texts: Sequence[Sequence[int]], counts: Sequence[int]
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """As `score`, for the last `counts` ids of texts of any lengths. Yields in any order, each with its index.

        Short texts share a row, and only the scored positions get logits.
        """
        model, layout = self.model, self.model.mesh.layout
        bounded, by_width = [packing.Text(text, self._boundaries) for text in texts], defaultdict(list)
        usual = min(model.context, packing.ROW_TOKENS)
        for row in packing.pack([len(text) - 1 for text in texts], usual):
            by_width[model.padded_length(max(packing.used(row), usual))].append(row)
        for width, rows in by_width.items():
            # Rows with like numbers of scored ids share a call.
            rows.sort(key=lambda row: sum(counts[place.text] for place in row))
            most = self._tokens_at_once
            if self.model.mesh.devices.jit_mode is JitMode.KERNELS:
                most = min(most, _CPU_TOKENS)
            each = max(1, min(most // width, _power_of_two(layout.share(len(rows)))))
            size = each * layout.parts("batch")
            for first in range(0, len(rows), size):
                yield from self._score_rows(rows[first : first + size], bounded, counts, each, width)

    def _score_rows(
        self,
        rows: list[packing.Row],
        texts: Sequence[packing.Text],
        counts: Sequence[int],
        each: int,
        width: int,
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        most = max(sum(counts[place.text] for place in row) for row in rows)
        scored, targets = np.zeros((2, len(rows), min(width, _power_of_two(max(most, 8)))), np.int32)
        found = []
        for index, row in enumerate(rows):
            span = slice(0)
            for text, _, stop in row:
                span = slice(span.stop, span.stop + counts[text])
                scored[index, span] = range(stop - counts[text], stop)
                targets[index, span] = texts[text].ids[-counts[text] :]
                found.append((text, index, span))
        feeds = packing.feeds_of(rows, texts, (len(rows), width)) | {"scored": scored, "targets": targets}
        losses, correct = self._call(feeds, each)
        return ((text, losses[index, span], correct[index, span] > 0) for text, index, span in found)

    def _run(self, feeds: dict[str, np.ndarray]) -> list[np.ndarray]:
        model, (count, length) = self.model, feeds["ids"].shape
        padded, parts = model.padded_length(length), model.mesh.layout.parts("batch")
        feeds = {
            name: np.pad(x.astype(np.int32), ((0, 0), (0, padded - length))) for name, x in feeds.items()
        }
        needed = model.mesh.layout.share(count)
        # Padding a few rows is cheaper than tracing another program.
        most = max(2 * needed, _SPARE_TOKENS // padded)
        traced = [key[0] for key in self._shapes if key[1:] == (padded, *feeds) and needed <= key[0] <= most]
        rows = min(traced) if traced else max(1, min(needed, self._tokens_at_once // padded))
        self._shapes.add((rows, padded, *feeds))
        results = [
            [x[:, :length] for x in self._call({name: x[start:] for name, x in feeds.items()}, rows)]
            for start in range(0, count, rows * parts)
        ]
        return [np.concatenate(pieces)[:count] for pieces in zip(*results, strict=True)]

    def _call(self, feeds: dict[str, np.ndarray], rows: int) -> list[np.ndarray]:
        """Runs the first of the feeds' rows, `rows` on each device."""
        inputs, lengths = self.model.shard_batch(feeds, rows), {name: x.shape[1] for name, x in feeds.items()}
        outputs = self._programs.run(tuple(feeds), inputs, lambda: self._program(rows, lengths))
        return [x.numpy() for x in outputs[0]]

    def _program(self, rows: int, lengths: dict[str, int]) -> Program:
        model, graph, is_packed = self.model, self.model.graph(), "scored" in lengths
        batch, fed = mtf.Dimension("batch", rows * model.mesh.layout.parts("batch")), {}
        for name, length in (lengths | {"positions": lengths["ids"]}).items():
            along = mtf.Dimension(
                "scored" if is_packed and name in ("scored", "targets") else "sequence", length
            )
            fed[name] = graph.input(name, [batch, along], tf.int32, whole=["sequence"])
        with model.mesh.targeted():
            tokens = Tokens(fed["ids"], fed["positions"], fed.get("starts"), fed.get("origins"))
            head, _ = gpt(graph, model.settings, tokens, model.dtype)
            if is_packed:
                head = replace(head, hidden=_at(head.hidden, fed["scored"]))
            outputs = ops.score(head, fed["targets"]) if "targets" in fed else [ops.logits(head)]

        def run(device: Device, slices: Mapping[str, Any], feeds: dict[str, tf.Tensor]) -> list[tf.Tensor]:
            positions = ops.positions_of(feeds["ids"])
            results = graph.lower(
                device, feeds | {"positions": positions}, model.reader(device, slices), outputs
            )
            for along, dim in enumerate(outputs[0].shape):
                results = [device.gather(x, device.layout.axes_of(dim.name), along) for x in results]
            return [tf.cast(x, tf.float32) for x in results]

        return model.mesh.program(run, model.weights, model.layout_for(lengths["ids"]))


def _at(hidden: mtf.Tensor, positions: mtf.Tensor) -> mtf.Tensor:
    """Some positions of each row, from whichever devices hold them."""
    inputs = [ops.rename(hidden, "sequence", "whole_sequence"), positions]
    result = [*positions.shape.dims, hidden.shape[-1]], hidden.dtype
    return Slicewise(lambda x, index: [tf.gather(x, index, batch_dims=1)], inputs, [result]).outputs[0]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def checked_ids(ids: Any, config: Config) -> np.ndarray:
    """A user's ids as an array [batch, length] that the model can take."""
    try:
        ids = np.asarray(ids)
    except ValueError:
        raise InputError("ids: the sequences differ in length. Pad them at the end.") from None
    if ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size or ids.shape[1] > config.context:
        raise InputError(
            f"ids: must be integers [batch, length up to the context of {config.context}], "
            f"not {ids.dtype} {list(ids.shape)}."
        )
    n_vocab = config.model.vocab_size
    if outside := [int(id_) for id_ in (ids.min(), ids.max()) if not 0 <= id_ < n_vocab]:
        raise InputError(f"ids: {outside[0]} is not a token; n_vocab is {n_vocab}.")
    return ids
