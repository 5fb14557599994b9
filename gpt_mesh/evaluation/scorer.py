"""The forward pass on any mesh, for any number of sequences of any length up to the context."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gpt_mesh import ops
from gpt_mesh.config import Config
from gpt_mesh.data import Batch, bins
from gpt_mesh.errors import InputError
from gpt_mesh.host import runtime
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.mesh.programs import Program, Programs, State
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model import Tokens, gpt
from gpt_mesh.objectives import objective_of
from gpt_mesh.objectives.objective import counted, targets_of
from gpt_mesh.ops.slicewise import Slicewise
from gpt_mesh.placement import PlacedModel, packing
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.placement.companion import Companion, CompanionGraph
from gpt_mesh.placement.weights import DeviceWeights

_SPARE_TOKENS = 1024
_LEAST_ELEMENTS = (
    1 << 16
)  # Of a row's residual stream. Below it, tracing more parts costs more than it gains.
_MOST_PARTS = 4
_CPU_TOKENS = 1024  # A CPU is no faster with more at once.


class Scorer:
    """Every process passes the same sequences, and gets all results."""

    def __init__(
        self,
        model: PlacedModel,
        tokens_at_once: int,
        boundaries: Boundaries,
        companion: Callable[[], tuple[Companion, State] | None] = lambda: None,
    ) -> None:
        """`companion` loads the model that the objective's loss needs, if it needs one."""
        self._companion = companion
        self.model, self._tokens_at_once, self._boundaries = model, tokens_at_once, boundaries
        self.objective, self._programs = objective_of(model.settings), Programs()
        self._shapes: set[tuple] = set()  # The rows, length and feeds of the calls that `_run` has made.

    def losses(self, batch: Batch, key: int, first: int) -> tuple[Batch, list[np.ndarray]]:
        """The objective's prepared columns, and each token's loss and metrics. The rows are numbered from `first`."""
        (count, n_ctx), columns = batch["weights"].shape, dict(batch)
        sizes = n_ctx + 1 - np.argmax(batch["weights"][:, ::-1] > 0, 1)  # The ids up to the last that counts.
        ids, firsts, shared = batch["ids"][:, :-1], columns.pop("firsts"), columns.pop("shared", None)
        columns |= (
            self._bounds(ids, sizes, firsts)
            if shared is None
            else self._boundaries.columns(ids, firsts, shared)
        )
        columns["sequence_ids"] = np.arange(first, first + count, dtype=np.int32)
        with tf.device(self.model.host), jit.targeting(JitMode.OFF):
            prepared = self.objective.prepare(columns, tf.constant(key))
        # A short text does not pay for a long context. A masked model also reads its last id, and perhaps CLS.
        length = sizes.max() + (-1 if self.model.settings.is_causal else 1)
        span = np.s_[:] if self.objective.needs_whole_rows else np.s_[:, :length]
        columns = {name: np.asarray(x)[span] for name, x in prepared.items() if name != "sequence_ids"}
        return columns, self._run("losses", columns)

    def logits(self, ids: np.ndarray) -> np.ndarray:
        return self._run("logits", self._whole_rows(ids))[0][..., : self.model.settings.vocab_size]

    def logits_at(self, ids: np.ndarray, sizes: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[rows, n_vocab], at one position of each row. A row holds `sizes` ids, and then padding."""
        feeds = {"ids": ids, "scored": positions[:, None], **self._bounds(ids, sizes)}
        return self._run("logits", feeds)[0][:, 0, : self.model.settings.vocab_size]

    def hidden_states(self, ids: np.ndarray) -> np.ndarray:
        return np.stack(self._run("hidden_states", self._whole_rows(ids)))

    def score_ends(
        self, texts: Sequence[Sequence[int]], counts: Sequence[int]
    ) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
        """For the last `counts` ids of each text: its index, their cross-entropies, and whether each was the likeliest.

        The texts come in any order. Short texts share a row, and only the scored positions get logits.
        """
        model, layout = self.model, self.model.mesh.layout
        bounded, by_width = [packing.Text(text, self._boundaries) for text in texts], defaultdict(list)
        usual = min(model.context, packing.ROW_TOKENS)
        for row in bins.pack([len(text) - 1 for text in texts], usual):
            by_width[model.padded_length(max(bins.used(row), usual))].append(row)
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
        rows: list[bins.Row],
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
        losses, correct = self._call("scores", feeds, each)
        return ((text, losses[index, span], correct[index, span] > 0) for text, index, span in found)

    def _whole_rows(self, ids: np.ndarray) -> Batch:
        return {"ids": ids.astype(np.int32), **self._bounds(ids, np.full(len(ids), ids.shape[1]))}

    def _bounds(self, ids: np.ndarray, sizes: np.ndarray, firsts: np.ndarray | None = None) -> Batch:
        """The `starts` and `origins` of rows that hold `sizes` ids, and then padding."""
        settings, boundaries = self.model.settings, self._boundaries
        if settings.is_causal:
            return boundaries.columns_if_any(ids, firsts)
        starts = boundaries.columns(ids)["starts"]
        # As in training, a CLS token belongs to the document that follows it.
        starts[(starts == 1) & (ids[:, :1] == settings.mlm_cls_token_id)] = 0
        # Padding is a document of its own, so that attention which sees both ways does not see it.
        starts = np.where(np.arange(ids.shape[1]) < sizes[:, None], starts, sizes[:, None]).astype(np.int32)
        return {"starts": starts, **({"origins": starts} if boundaries.restart_positions else {})}

    def _run(self, wanted: str, feeds: Batch) -> list[np.ndarray]:
        """Pads the rows to a length that is worth a program, and takes as many at once as fit."""
        model, (count, length) = self.model, feeds["ids"].shape
        padded, parts = model.padded_length(length), model.mesh.layout.parts("batch")
        feeds = feeds | {
            name: np.pad(x, ((0, 0), (0, padded - length)), constant_values=length * (name == "starts"))
            for name, x in feeds.items()
            if x.ndim == 2 and name != "scored"
        }
        needed, key = model.mesh.layout.share(count), (padded, wanted, *feeds)
        # Padding a few rows is cheaper than tracing another program.
        most = max(2 * needed, _SPARE_TOKENS // padded)
        traced = [shape[0] for shape in self._shapes if shape[1:] == key and needed <= shape[0] <= most]
        rows = min(traced) if traced else max(1, min(needed, self._tokens_at_once // padded))
        rows += -rows % self._side_by_side(padded) if rows > 1 else 0
        self._shapes.add((rows, *key))
        results = [
            self._call(wanted, {name: x[start:] for name, x in feeds.items()}, rows)
            for start in range(0, count, rows * parts)
        ]
        return [
            np.concatenate([x[:, :length] for x in pieces])[:count] for pieces in zip(*results, strict=True)
        ]

    def _side_by_side(self, length: int) -> int:
        """In a run that gives each core a part of its batch, an op has one core, so scoring does the same."""
        mesh = self.model.mesh
        is_one_cpu = mesh.layout.size == 1 and mesh.devices.jit_mode is JitMode.KERNELS
        is_large = length * self.model.settings.n_embd >= _LEAST_ELEMENTS
        return min(_MOST_PARTS, runtime.ops_side_by_side()) if is_one_cpu and is_large else 1

    def _call(self, wanted: str, feeds: Batch, rows: int) -> list[np.ndarray]:
        """Runs the first of the feeds' rows, `rows` on each device."""
        inputs = self.model.shard_batch(feeds, rows)
        outputs = self._programs.run((wanted, *feeds), inputs, lambda: self._program(wanted, inputs[0]))
        return [x.numpy() for x in outputs[0]]

    def _program(self, wanted: str, example: Batch) -> Program:
        """With the feed `scored`, the head sees only those positions of each row."""
        model, graph, (rows, length) = self.model, self.model.graph(), example["ids"].shape
        count = math.gcd(rows, self._side_by_side(length))
        streams: dict[range, mtf.Tensor] = {}
        companion, state = (wanted == "losses" and self._companion()) or (None, {})
        with model.mesh.targeted():
            tokens = Tokens.of(graph, rows // count * model.mesh.layout.parts("batch"), length, example)
            beside = companion and CompanionGraph(companion, self.objective, graph, tokens, model.dtype)
            head, _ = gpt(graph, model.settings, tokens, model.dtype, streams=streams)
            if "scored" in example:
                dims = [tokens.ids.shape[0], mtf.Dimension("scored", example["scored"].shape[1])]
                head = replace(head, hidden=_at(head.hidden, graph.input("scored", dims, tf.int32)))
            outputs = {
                "losses": lambda: self.objective.losses(graph, counted(graph, head)),
                "scores": lambda: ops.score(head, targets_of(graph, head)),
                "logits": lambda: [ops.logits(head)],
                "hidden_states": lambda: [*streams.values(), head.hidden],  # With that, a loop runs whole.
            }[wanted]()

        def run(device: Device, slices: Mapping[str, Any], feeds: dict[str, tf.Tensor]) -> list[tf.Tensor]:
            columns = zip(*(tf.split(x, count) for x in feeds.values()), strict=True)
            parts = [of_part(device, slices, dict(zip(feeds, own, strict=True))) for own in columns]
            return [tf.concat(pieces, 0) for pieces in zip(*parts, strict=True)]

        def of_part(
            device: Device, slices: Mapping[str, Any], feeds: dict[str, tf.Tensor]
        ) -> list[tf.Tensor]:
            feeds = feeds | {"positions": ops.positions_of(feeds["ids"])}
            feeds |= beside.lower(device, slices, feeds) if beside else {}
            results = graph.lower(device, feeds, DeviceWeights(device, model.storage, slices), outputs)
            results = [_gathered(device, x, output) for x, output in zip(results, outputs, strict=True)]
            if wanted != "hidden_states":
                return results
            layers = (tf.unstack(x) if x.shape.rank > 3 else [x] for x in results[:-1])
            by_layer = dict(zip(itertools.chain(*streams), itertools.chain(*layers), strict=True))
            return [by_layer[index] for index in sorted(by_layer)]

        return model.mesh.program(run, {**model.weights, **state}, model.layout_for(length))


def _gathered(device: Device, x: tf.Tensor, output: mtf.Tensor) -> tf.Tensor:
    """All of a tensor, in float32. One from inside a loop over layers is a stack."""
    for along, name in enumerate(
        ["layers"] * (x.shape.rank - output.shape.ndims) + output.shape.dimension_names
    ):
        x = device.gather(x, device.layout.axes_of(name), along)
    return tf.cast(x, tf.float32)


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
