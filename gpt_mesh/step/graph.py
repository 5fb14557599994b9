"""The graph of one micro-batch: the model, its loss, and every gradient."""

from collections.abc import Mapping
from dataclasses import dataclass

from gpt_mesh import ops
from gpt_mesh.config import Config
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model import Tokens, gpt
from gpt_mesh.optim import make_optimizer
from gpt_mesh.placement import Storage
from gpt_mesh.placement.weights import DeviceWeights
from gpt_mesh.step import objective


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
        batch = mtf.Dimension("batch", batching.micro_batch * storage.layout.parts("batch"))
        dims = [batch, mtf.Dimension("sequence", settings.n_ctx)]

        def per_token(name: str, dtype: tf.DType = tf.int32) -> mtf.Tensor:
            return graph.input(name, dims, dtype, whole=["sequence"])

        data = config.data
        used = {"starts": data.masks_attention, "origins": data.pack_examples or data.restart_positions}
        self.boundary_columns = [name for name, is_used in used.items() if is_used]
        tokens = Tokens(
            per_token("ids"),
            per_token("positions"),
            **{name: per_token(name) for name in self.boundary_columns},
            sequence_ids=graph.input("sequence_ids", [batch], tf.int32),
            rng_key=graph.input("rng_key", [], tf.int32),
        )
        head, penalties = gpt(
            graph, settings, tokens, tf.as_dtype(precision), recompute=config.mesh.recompute_grad
        )
        self.losses, gradients = objective.loss_and_gradients(
            settings, head, per_token("targets"), per_token("weights", tf.float32)
        )
        row_weights = graph.input("row_weights", [batch], tf.float32)
        graph.backward([*head.trained, *penalties], [*gradients, *[row_weights] * len(penalties)])
        self.parameters, self.gradient_order = graph.parameters, graph.gradient_order()
        self.trained = {name: parameter for name, parameter in graph.parameters.items() if parameter.trains}

        self.optimizer = make_optimizer(config.optimizer, precision)
        slots = {
            name: self.optimizer.slots(p.layer, storage.optimizer(p).layer)
            for name, p in self.trained.items()
        }
        self.slot_names = {name: list(shardings) for name, shardings in slots.items()}
        # Where each of the run's variables is stored.
        self.weights = {name: storage.weights(parameter) for name, parameter in self.parameters.items()}
        self.slots = {
            f"{name}/{slot}": sharding.stacked(self.parameters[name].layers)
            for name, shardings in slots.items()
            for slot, sharding in shardings.items()
        }

    def prepared(self, device: Device, inputs: Mapping[str, tf.Tensor]) -> Mapping[str, tf.Tensor]:
        """A step's inputs, with `weights` for the tokens that count. A masked model's also gain `targets`."""
        if self.config.model.is_causal:
            return inputs
        first = device.index(self.storage.batch_axes) * device.layout.share(self.config.batch_size)
        return objective.masked(
            self.config.model, inputs, inputs["rng_key"], first + tf.range(self.batching.size)
        )

    def lower(
        self, device: Device, weights: DeviceWeights, batch: Mapping[str, tf.Tensor], scale: tf.Tensor
    ) -> tf.Tensor:
        """Accumulates the gradient of `scale` times the summed loss. Returns that sum over this device's tokens."""
        (losses,) = self.graph.lower(device, self.feeds(batch, scale), weights, [self.losses])
        return self.total(device, losses, batch)

    def feeds(self, batch: Mapping[str, tf.Tensor], scale: tf.Tensor) -> dict[str, tf.Tensor]:
        counted = batch["weights"]
        return {
            **objective.with_targets(batch),
            "positions": ops.positions_of(counted),
            "weights": counted * scale,
            "row_weights": tf.reduce_sum(counted, 1) * scale,
        }

    def total(self, device: Device, losses: tf.Tensor, batch: Mapping[str, tf.Tensor]) -> tf.Tensor:
        return tf.reduce_sum(losses * device.split(batch["weights"], device.layout.axes_of("sequence"), 1))
