"""The forward pass of a masked model, and the held-out loss of one that was not trained by cross-entropy."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gpt_mesh import ops
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.programs import Program
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model import Tokens, gpt
from gpt_mesh.ops.random import key_of
from gpt_mesh.ops.slicewise import Slicewise
from gpt_mesh.placement import PlacedModel
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.step import objective

Columns = dict[str, np.ndarray]


class ObjectiveScorer:
    """Every process passes the same sequences, and gets all results.

    Padding is a document of its own, so that attention which sees both ways does not see it.
    """

    def __init__(self, model: PlacedModel, tokens_at_once: int, seed: int, boundaries: Boundaries) -> None:
        self.model, self._tokens_at_once, self._key = model, tokens_at_once, key_of(seed, "evaluation")
        self._boundaries = boundaries
        self._programs: dict[tuple, Program] = {}

    def losses(
        self, ids: np.ndarray, counted: np.ndarray, starts: np.ndarray, first: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each position's loss and whether it counts, for rows of n_ctx + 1 ids. Masks follow from `first` + row."""
        sizes = counted.shape[1] + 1 - np.argmax(counted[:, ::-1], 1)  # The ids up to the last that counts.
        with_cls = min(int(sizes.max()) + 1, counted.shape[1])
        length = min(self.model.padded_length(with_cls), counted.shape[1])
        columns = {
            "ids": ids[:, : length + 1].astype(np.int32),
            "weights": counted[:, :length].astype(np.float32),
            **self._bounds(starts[:, :length], sizes),
            "sequence_ids": np.arange(first, first + len(ids), dtype=np.int32),
        }
        losses, weights = self._run(self._losses, columns, length)
        return losses, weights > 0

    def logits(self, ids: np.ndarray) -> np.ndarray:
        count, length = ids.shape
        columns = self._padded(ids, np.full(count, length))
        (logits,) = self._run(self._logits, columns, columns["ids"].shape[1])
        return logits[:, :length, : self.model.settings.vocab_size]

    def logits_at(self, ids: np.ndarray, sizes: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """[rows, n_vocab], at one position of each row. A row holds `sizes` ids, and then padding."""
        columns = self._padded(ids, sizes)
        length = columns["ids"].shape[1]
        columns["picked"] = (np.arange(length) == positions[:, None]).astype(np.int32)
        return self._run(self._logits, columns, length)[0][:, 0, : self.model.settings.vocab_size]

    def _padded(self, ids: np.ndarray, sizes: np.ndarray) -> Columns:
        missing = self.model.padded_length(ids.shape[1]) - ids.shape[1]
        ids = np.pad(ids.astype(np.int32), ((0, 0), (0, missing)))
        starts = self._boundaries.columns(ids)["starts"]
        # As in training, a CLS token belongs to the document that follows it.
        starts[(starts == 1) & (ids[:, :1] == self.model.settings.mlm_cls_token_id)] = 0
        return {"ids": ids, **self._bounds(starts, sizes)}

    def _bounds(self, starts: np.ndarray, sizes: np.ndarray) -> Columns:
        """The same starts, with a last document that begins after each row's ids. No row holds several examples."""
        starts = np.where(np.arange(starts.shape[1]) < sizes[:, None], starts, sizes[:, None]).astype(
            np.int32
        )
        return {"starts": starts, **({"origins": starts} if self._boundaries.restart_positions else {})}

    def _run(self, function: Callable[..., Any], columns: Columns, length: int) -> list[np.ndarray]:
        model, count = self.model, len(columns["ids"])
        # A power of two, since each number of rows is another program to trace.
        rows = min(
            1 << (model.mesh.layout.share(count) - 1).bit_length(), max(1, self._tokens_at_once // length)
        )
        key = rows, length, *columns
        if key not in self._programs:
            self._programs[key] = model.mesh.program(function, model.weights, model.layout_for(length))
        results = []
        for start in range(0, count, rows * model.mesh.layout.parts("batch")):
            inputs = model.shard_batch({name: x[start:] for name, x in columns.items()}, rows)
            results.append([x.numpy() for x in self._programs[key](inputs)[0]])
        return [np.concatenate(pieces)[:count] for pieces in zip(*results, strict=True)]

    def _losses(self, device: Device, slices: Mapping[str, Any], rows: objective.Rows) -> list[tf.Tensor]:
        settings = self.model.settings
        if settings.mlm_training:
            rows = objective.masked(settings, rows, tf.constant(self._key), rows["sequence_ids"])
        losses = self._forward(
            device,
            slices,
            objective.with_targets(rows),
            lambda head, fed: objective.losses(settings, head, fed("targets")),
        )
        return [losses, device.gather(rows["weights"], device.layout.axes_of("batch"), 0)]

    def _logits(self, device: Device, slices: Mapping[str, Any], rows: objective.Rows) -> list[tf.Tensor]:
        def output(head: ops.Head, fed: Callable[[str], mtf.Tensor]) -> mtf.Tensor:
            if "picked" in rows:
                batch, _, embd = head.hidden.shape.dims
                spec = [batch, mtf.Dimension("picked", 1), embd], head.hidden.dtype
                head = replace(
                    head, hidden=Slicewise(_picked, [head.hidden, fed("picked")], [spec]).outputs[0]
                )
            return ops.logits(head)

        return [self._forward(device, slices, rows, output)]

    def _forward(
        self,
        device: Device,
        slices: Mapping[str, Any],
        rows: objective.Rows,
        output_of: Callable[..., mtf.Tensor],
    ) -> tf.Tensor:
        """The whole of the tensor that `output_of` makes from the head."""
        model, graph, (count, length) = self.model, self.model.graph(), rows["ids"].shape
        dims = [
            mtf.Dimension("batch", count * device.layout.parts("batch")),
            mtf.Dimension("sequence", length),
        ]

        def fed(name: str) -> mtf.Tensor:
            return graph.input(name, dims, tf.int32, whole=["sequence"])

        tokens = Tokens(
            fed("ids"), fed("positions"), fed("starts"), fed("origins") if "origins" in rows else None
        )
        head, _ = gpt(graph, model.settings, tokens, model.dtype)
        output, feeds = output_of(head, fed), {**rows, "positions": ops.positions_of(rows["ids"])}
        (result,) = graph.lower(device, feeds, model.reader(device, slices), [output])
        for along, dim in enumerate(output.shape):
            result = device.gather(result, device.layout.axes_of(dim.name), along)
        return tf.cast(result, tf.float32)


def _picked(hidden: tf.Tensor, picked: tf.Tensor) -> list[tf.Tensor]:
    return [tf.reduce_sum(hidden * tf.cast(picked, hidden.dtype)[..., None], 1, keepdims=True)]
