"""From the micro-batches to the update: accumulating, summing over devices, clipping."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpt_mesh.mesh import jit
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.programs import Ref
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.variables import Sharding
from gpt_mesh.objectives.objective import DeviceBatch
from gpt_mesh.optim import Step, Update, apply_updates
from gpt_mesh.placement.buckets import BucketedWeights
from gpt_mesh.placement.weights import DeviceWeights, cast_once, optimizer_only_shards
from gpt_mesh.step.graph import TrainingGraph
from gpt_mesh.step.pipeline import Pipeline
from gpt_mesh.step.records import Metrics, Scalars

_OVERFLOWED = "overflowed"


class TrainStep:
    """A program for `Mesh.program`. It takes a batch and packed `Scalars`, and returns packed `Metrics`."""

    def __init__(self, graph: TrainingGraph) -> None:
        self._graph, self._config, self._storage = graph, graph.config, graph.storage
        self._batching, self._parameters = graph.batching, graph.trained
        names = [name for parameter in graph.trained.values() for name in parameter.names]
        self._logged = names if graph.config.optimizer.log_grads else []
        self.metric_names = [*graph.objective.declared.metrics, *(f"grad_norm/{x}" for x in self._logged)]
        # Variables that no checkpoint holds.
        is_scaled = graph.precision == "float16"
        self.scratch = {_OVERFLOWED: Sharding(graph.storage.layout, (), (), ())} if is_scaled else {}

    def signature(self) -> dict[str, tf.TensorSpec]:
        rows, n_ctx = self._batching.size, self._config.model.n_ctx
        shapes = self._graph.objective.declared.shapes(n_ctx)
        return {name: tf.TensorSpec([rows, *shape]) for name, shape in shapes.items()} | {
            **dict.fromkeys(self._graph.boundary_columns, tf.TensorSpec([rows, n_ctx], tf.int32)),
            "ids": tf.TensorSpec([rows, n_ctx + 1], tf.int32),
            "rng_key": tf.TensorSpec([], tf.int32),
            "scalars": tf.TensorSpec([len(Scalars._fields)]),
        }

    def __call__(
        self, device: Device, state: Mapping[str, Any], inputs: Mapping[str, tf.Tensor]
    ) -> tf.Tensor:
        rows, axes = dict(inputs), self._storage.batch_axes
        scalars, key = Scalars.unpack(rows.pop("scalars")), rows.pop("rng_key")
        first = device.index(axes) * device.layout.share(self._config.rows)
        batch = self._graph.objective.prepare(
            rows | {"sequence_ids": first + tf.range(self._batching.size)}, key
        )
        normalizer = device.sum(tf.reduce_sum(batch["weights"]), axes)
        normalizer = tf.where(normalizer > 0, normalizer, 1.0)
        totals, weights = self._accumulate(device, state, batch, key, scalars.loss_scale / normalizer)
        gradients = weights.summed_gradients(self._parameters)
        metrics = self._metrics(device, totals, normalizer, gradients, scalars)

        limit = self._config.optimizer.gradient_clipping
        scale = (limit / tf.maximum(metrics.grad_norm, limit) if limit else 1.0) / scalars.loss_scale
        applies = tf.math.is_finite(metrics.loss + metrics.grad_norm)
        if self.scratch:
            # A step that overflowed is taken again, so one that was queued behind it must change nothing.
            applies &= tf.equal(scalars.is_early * state[_OVERFLOWED].read_value(), 0.0)
            state[_OVERFLOWED].assign(1.0 - tf.cast(applies, tf.float32))
        self._update(device, state, gradients, Step(scalars.number, scalars.lr, scale, applies))
        return metrics.pack()

    def _accumulate(
        self,
        device: Device,
        state: Mapping[str, Any],
        rows: DeviceBatch,
        rng_key: tf.Tensor,
        scale: tf.Tensor,
    ) -> tuple[tf.Tensor, DeviceWeights]:
        size, count, key = self._batching.micro_batch, self._batching.count, {"rng_key": rng_key}

        def part(index: int | tf.Tensor) -> dict[str, tf.Tensor]:
            batch = {
                name: tf.gather(tf.reshape(x, [count, size, *x.shape[1:]]), index) for name, x in rows.items()
            }
            return batch | key

        def lowered(batch: dict, weights: DeviceWeights) -> tuple[tf.Tensor, DeviceWeights]:
            return self._graph.lower(device, state, weights, batch, scale), weights

        def add(batch: dict, gradients: dict, cast: dict | None = None) -> tuple[tf.Tensor, DeviceWeights]:
            return lowered(batch, DeviceWeights(device, self._storage, state, gradients, cast))

        needed = self._micro_batches(device, rows["weights"])
        if device.layout.axes_of("layers"):
            return Pipeline(self._graph, device, state, part, scale, needed).run()
        if count == 1 and not tf.is_tensor(needed):
            return lowered(
                {**rows, **key}, BucketedWeights(device, self._storage, state, self._graph.gradient_order)
            )

        if self._batching.concurrent:
            cast = cast_once(self._storage, state, self._graph.graph.needed(self._graph.outputs))
            losses, each = zip(*(add(part(index), {}, cast) for index in range(count)), strict=True)
            totals = {name: _sum([weights.gradients[name] for weights in each]) for name in self._parameters}
            return tf.add_n(losses), DeviceWeights(device, self._storage, state, totals)

        def body(index: tf.Tensor, total: tf.Tensor, gradients: dict) -> tuple:
            loss, weights = add(part(index), gradients)
            # The next micro-batch waits for this one, or both would be in memory.
            with tf.control_dependencies(list(weights.gradients.values())):
                return index + 1, self._graph.added(total, loss), weights.gradients

        zeros = {name: tf.zeros(self._graph.weights[name].slice_shape) for name in self._parameters}
        start = 0, tf.zeros([len(self._graph.outputs)]), zeros
        _, loss, gradients = jit.loop(lambda index, *_: index < needed, body, start)
        return loss, DeviceWeights(device, self._storage, state, gradients)

    def _micro_batches(self, device: Device, weights: tf.Tensor) -> Any:
        """How many to take. Groups fill the first rows, and all devices go on for as long as any has some."""
        count = self._batching.count
        if not self._graph.objective.declared.has_groups:
            return count
        is_used = tf.reduce_any(tf.reshape(weights, [count, -1]) > 0, 1)
        last = tf.reduce_max(tf.where(is_used, tf.range(1.0, count + 1), 0.0))
        return tf.cast(device.max(last, self._storage.batch_axes), tf.int32)

    def _metrics(
        self, device: Device, totals: tf.Tensor, normalizer: tf.Tensor, gradients: dict, scalars: Scalars
    ) -> Metrics:
        """Sums over all devices. A value that several of them hold is first divided among them."""
        layout, parameters = device.layout, self._parameters.values()
        copies = np.repeat(
            [self._storage.optimizer(p).copies for p in parameters], [len(p.names) for p in parameters]
        )
        squares = tf.concat([_squares(device, gradients[p.name], len(p.layers)) for p in parameters], 0)
        squares /= tf.constant(copies, tf.float32)
        share = layout.count(layout.axes_of("batch", "sequence")) / layout.size
        parts = [totals * share, scalars.stop, tf.reduce_sum(squares), squares[: len(self._logged)]]
        sums, stop, square, squares = device.sum_each(parts, [layout.split_axes] * len(parts))
        means = self._graph.either(sums / normalizer, lambda: device.max(totals, layout.split_axes))
        norm, norms = (tf.sqrt(x) / scalars.loss_scale for x in (square, squares))
        return Metrics(means[0], stop, norm, tf.concat([means[1:], norms], 0))

    def _update(
        self, device: Device, state: Mapping[str, Any], gradients: Mapping[str, tf.Tensor], step: Step
    ) -> None:
        axes, along = self._storage.batch_axes, optimizer_only_shards(self._storage, self._parameters)
        with tf.control_dependencies([step.scale]):
            shards = {name: Ref(device.split(state[name].read_value(), axes, along[name])) for name in along}
        updates = [
            Update(
                parameter,
                self._storage.optimizer(parameter),
                gradients[name],
                shards.get(name, state[name]),
                {slot: state[f"{name}/{slot}"] for slot in self._graph.slot_names[name]},
            )
            for name, parameter in self._parameters.items()
        ]
        apply_updates(self._graph.optimizer, device, updates, step)
        wholes = device.gather_each([ref.read_value() for ref in shards.values()], axes, list(along.values()))
        for name, whole in zip(shards, wholes, strict=True):
            state[name].assign(whole)


def _squares(device: Device, gradient: tf.Tensor, layers: int) -> tf.Tensor:
    """`_sums_of_squares`, with zeros for the layers of other stages."""
    sums, axes = _sums_of_squares(gradient, bool(layers)), device.layout.axes_of("layers")
    if not (layers and axes):
        return sums
    is_own = tf.equal(tf.range(device.layout.count(axes)), device.index(axes))
    return tf.reshape(tf.where(is_own[:, None], sums, 0.0), [layers])


@jit.lightly_fused
def _sums_of_squares(x: tf.Tensor, is_stack: bool) -> tf.Tensor:
    """A vector: one sum, or one for each layer."""
    return tf.reshape(
        tf.reduce_sum(tf.square(tf.cast(x, tf.float32)), list(range(is_stack, x.shape.rank))), [-1]
    )


def _sum(tensors: list[tf.Tensor]) -> tf.Tensor:
    """In the type that the whole batch's gradient would have."""
    # Unlike a compiled kernel, a plain sum reuses the memory of an operand.
    return tf.add_n(tensors) if tensors[0].dtype == tf.float32 else _rounded_sum(tensors)


@jit.fused
def _rounded_sum(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.cast(tf.add_n([tf.cast(x, tf.float32) for x in tensors]), tensors[0].dtype)
