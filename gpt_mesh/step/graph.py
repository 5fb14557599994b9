"""The graph of one micro-batch: the model, its loss, and every gradient."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpt_mesh import ops
from gpt_mesh.config import Config
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import tf
from gpt_mesh.model import Tokens, gpt
from gpt_mesh.objectives import objective_of
from gpt_mesh.objectives.objective import counted
from gpt_mesh.optim import make_optimizer
from gpt_mesh.placement import Storage
from gpt_mesh.placement.companion import PREFIX, Companion, CompanionGraph
from gpt_mesh.placement.weights import DeviceWeights


@dataclass(frozen=True)
class Batching:
    """How a device takes its share of a step's batch. Rows that nothing fills have weight zero."""

    micro_batch: int
    count: int
    concurrent: bool = False  # All micro-batches at once, a core each, rather than one after another.
    selective_recompute: bool = False  # See `ops.GraphOptions`.

    @classmethod
    def of(cls, rows: int, most: int | None) -> "Batching":
        """Even micro-batches of at most `most` rows."""
        count = -(-rows // max(1, most)) if most is not None else 1
        return cls(-(-rows // count), count)

    @property
    def size(self) -> int:
        return self.micro_batch * self.count


class TrainingGraph:
    """The planner walks it, and the run that follows the plan lowers it."""

    def __init__(self, config: Config, storage: Storage, batching: Batching, precision: str) -> None:
        self.config, self.storage, self.batching, self.precision = config, storage, batching, precision
        settings = config.model
        graph = self.graph = storage.graph(settings.vocab_size, batching.selective_recompute)
        data, rows = config.data, batching.micro_batch * storage.layout.parts("batch")
        self.objective = objective_of(settings)
        declared, dtype = self.objective.declared, tf.as_dtype(precision)
        used = {"starts": data.masks_attention, "origins": data.pack_examples or data.restart_positions}
        used["prefixes"] = bool(data.pack_examples) and config.may_share_prefixes
        self.boundary_columns = [name for name, is_used in used.items() if is_used]
        fed = [*self.boundary_columns, "sequence_ids", "rng_key"]
        if declared.has_groups:  # Without a key there is no dropout.
            fed = self.boundary_columns = ["starts", "origins", "prefixes"]
        tokens = Tokens.of(graph, rows, settings.n_ctx, fed)
        self.companion = companion = Companion.of(config, storage, precision)
        self.beside = companion and CompanionGraph(companion, self.objective, graph, tokens, dtype)
        head, penalties = gpt(graph, settings, tokens, dtype, recompute=config.mesh.recompute_grad)
        head = counted(graph, self.objective.head(head))
        self.outputs, gradients = self.objective.gradients(graph, head)  # Each token's loss and metrics.
        self._is_maximum = [name in declared.maxima for name in ("loss", *declared.metrics)]
        row_weights = graph.input("row_weights", tokens.ids.shape.dims[:1], tf.float32)
        graph.backward([*head.trained, *penalties], [*gradients, *[row_weights] * len(penalties)])
        self.parameters, self.gradient_order = graph.parameters, graph.gradient_order()
        self.trained = {name: parameter for name, parameter in graph.parameters.items() if parameter.trains}
        self.quantized = {name for name, parameter in graph.parameters.items() if parameter.packing}

        self.optimizer = make_optimizer(config.optimizer, precision)
        slots = {
            name: self.optimizer.slots(p.layer, storage.optimizer(p).layer)
            for name, p in self.trained.items()
        }
        self.slot_names = {name: list(shardings) for name, shardings in slots.items()}
        # Where each of the run's variables is stored.
        self.weights = {name: storage.weights(parameter) for name, parameter in self.parameters.items()}
        self.companion_weights = (
            {
                PREFIX + name: companion.storage.weights(parameter)
                for name, parameter in companion.parameters().items()
            }
            if companion
            else {}
        )
        self.slots = {
            f"{name}/{slot}": sharding.stacked(self.parameters[name].layers)
            for name, shardings in slots.items()
            for slot, sharding in shardings.items()
        }

    def lower(
        self,
        device: Device,
        slices: Mapping[str, Any],
        weights: DeviceWeights,
        batch: Mapping[str, tf.Tensor],
        scale: tf.Tensor,
    ) -> tf.Tensor:
        """Accumulates the gradient of `scale` times the summed loss. Returns this device's `totals`."""
        feeds = self.feeds(batch, scale)
        feeds |= self.beside.lower(device, slices, feeds) if self.beside else {}
        return self.totals(device, self.graph.lower(device, feeds, weights, self.outputs), batch)

    def feeds(self, batch: Mapping[str, tf.Tensor], scale: tf.Tensor) -> dict[str, tf.Tensor]:
        weights = batch["weights"]
        return {
            **batch,
            "positions": ops.positions_of(weights),
            "weights": weights * scale,
            "row_weights": tf.reduce_sum(weights, 1) * scale,
        }

    def totals(self, device: Device, outputs: list[tf.Tensor], batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """The weighted sums of the loss and of each metric, as a vector. Of some metrics it has the maximum."""
        weights = device.split(batch["weights"], device.layout.axes_of("sequence"), 1)
        pairs = zip(outputs, self._is_maximum, strict=True)
        return tf.stack(
            [tf.reduce_max(x) if is_maximum else tf.reduce_sum(x * weights) for x, is_maximum in pairs]
        )

    def either(self, sums: tf.Tensor, maxima: Callable[[], tf.Tensor]) -> tf.Tensor:
        """Combines `totals`, each in its own way."""
        return tf.where(self._is_maximum, maxima(), sums) if any(self._is_maximum) else sums

    def added(self, totals: tf.Tensor, more: tf.Tensor) -> tf.Tensor:
        return self.either(totals + more, lambda: tf.maximum(totals, more))
