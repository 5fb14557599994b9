"""Micro-batches flowing through pipeline stages: in each tick, one goes forward and one goes backward.

All stages run one program. In tick t of a pipeline of S stages, stage s takes

    the embedding, of micro-batch   t
    its layers forward              t - s
    the head and its gradient       t - (S - 1)
    its layers backward             t - 2 (S - 1) + s
    the embedding's gradient        t - 2 (S - 1)

So a stage holds the activations of at most 2 S - 1 micro-batches. It sends only to its neighbours. Every stage goes
through the embedding and the head, where it would otherwise wait; those of the first and the last count, and their
gradients are summed once a step. If the layout splits the vocabulary over the stages, all of them share that work.

A part is skipped only when no stage needs it, so that all devices reach the same collectives. A stage that has no
micro-batch yet, or none left, goes through the motions with a gradient of zero.
"""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.spmd import Slice
from gpt_mesh.mesh.stacks import Rows
from gpt_mesh.ops.graph import needed_of
from gpt_mesh.ops.operation import DeviceContext, slice_shape, value_of
from gpt_mesh.ops.scan import Carry, LayerLoop, Saved, grouped, lower_all
from gpt_mesh.ops.weights import AccumulateGrad
from gpt_mesh.placement.weights import DeviceWeights
from gpt_mesh.step.graph import TrainingGraph


def in_flight(stages: int, micro_batches: int) -> int:
    """How many micro-batches' activations a stage holds."""
    return min(2 * stages - 1, micro_batches + stages - 1)


def shares_ends(layout: Layout) -> bool:
    """Whether each stage holds a part of the embedding and the head."""
    return not set(layout.axes_of("layers")).isdisjoint(layout.axes_of("vocab", "embed_sequence"))


class _State(NamedTuple):
    output: tf.Tensor  # Of this stage's last forward pass.
    gradient: tf.Tensor  # The same for the backward pass.
    received: tuple[tf.Tensor, tf.Tensor]  # The output of the stage before, and the next one's gradient.
    dy: tf.Tensor  # The head's gradient.
    saved: list[Rows]  # A ring of the activations of the last few ticks.
    stacks: dict[str, Any]  # The totals of the layers' gradients, as rows.
    totals: dict[str, tf.Tensor]  # Those of the embedding and the head.
    loss: tf.Tensor


class Pipeline:
    def __init__(
        self,
        graph: TrainingGraph,
        device: Device,
        slices: Mapping[str, Any],
        batch_at: Callable[[tf.Tensor], dict[str, tf.Tensor]],
        scale: tf.Tensor,
        count: Any,
    ) -> None:
        """`batch_at` gives a micro-batch by its number. The first `count` are taken, or one if that is 0."""
        self._graph, self._device, self._slices = graph, device, slices
        self._batch_at, self._scale = batch_at, scale
        self._axes = device.layout.axes_of("layers")
        self._stage, self._last = device.index(self._axes), device.layout.count(self._axes) - 1
        self._count, self._shares_ends = (
            tf.maximum(count, 1) if tf.is_tensor(count) else count,
            shares_ends(device.layout),
        )
        self._slots = in_flight(self._last + 1, graph.batching.count)

        items = grouped(graph.graph.needed(graph.outputs), graph.outputs)
        self._outside = [item for item in items if not isinstance(item, LayerLoop)]
        # There is no backward loop if only the head trains.
        self._forward, *self._backward = (item for item in items if isinstance(item, LayerLoop))
        self._passes = self._forward.count(device.layout)
        end = items.index(self._backward[0]) if self._backward else len(items)
        self._head_uses, self._embedding_uses = (
            [op for op in part if isinstance(op, AccumulateGrad)] for part in (items[:end], items[end:])
        )

    def run(self) -> tuple[tf.Tensor, DeviceWeights]:
        """The sums of the loss and the metrics, and the gradient of `scale` times the loss."""
        last, count = self._last, self._count
        parts = [(self._layers_forward, 0, count + last), (self._head, last, count + last)]
        parts += [(self._layers_backward, last, count + 2 * last)] * len(self._backward)
        parts += [(self._embedding_backward, 2 * last, count + 2 * last)] * bool(self._embedding_uses)

        def tick(number: tf.Tensor, state: _State) -> tuple:
            for part, start, stop in parts:
                state = jit.when((number >= start) & (number < stop), partial(part, number), state)
            with tf.control_dependencies([*state.received, *state.totals.values()]):
                return number + 1, state

        _, state = jit.loop(lambda number, _: number < parts[-1][2], tick, (0, self._start()))
        ends = [state.loss, *state.totals.values()]
        loss, *ends = ends if self._shares_ends else self._device.sum_each(ends, [self._axes] * len(ends))
        totals = dict(zip(state.totals, ends, strict=True))
        totals |= {name: rows.stack(self._passes) for name, rows in state.stacks.items()}
        return loss, DeviceWeights(self._device, self._graph.storage, self._slices, totals)

    def _start(self) -> _State:
        layout, graph = self._device.layout, self._graph
        x = tf.zeros(slice_shape(layout, self._forward.enter.inputs[0].shape.dims))
        saved = [
            Rows.empty(self._slots * self._passes, slice_shape(layout, y.shape.dims), y.dtype)
            for y in self._forward.saved
        ]
        # Rows that have not been written read as zeros.
        stacks = {
            name: Rows.empty(self._passes, graph.weights[name].layer.slice_shape, tf.float32)
            for name, parameter in graph.trained.items()
            if parameter.layers
        }
        totals = {
            name: tf.zeros(graph.weights[name].slice_shape) for name in graph.trained if name not in stacks
        }
        return _State(x, x, (x, x), x, saved, stacks, totals, tf.zeros([len(graph.outputs)]))

    def _layers_forward(self, tick: tf.Tensor, state: _State) -> _State:
        loop, (embedded,) = self._forward, self._forward.enter.inputs
        first = value_of(self._lower(self._context(tick), [embedded]), embedded)
        # A stage that the first micro-batch has not reached takes the embedding too, which keeps its numbers finite.
        x = tf.where(tf.minimum(self._stage, tick) > 0, state.received[0], first)
        run = self._context(tick - self._stage)
        given = loop.given(self._lower(run, loop.captured))
        x, saved, *_ = loop.passes(run, given, (), Carry(x, state.saved, {}, {}), self._first_row(tick))
        received = self._device.collectives.next(x, self._axes), state.received[1]
        return state._replace(output=x, received=received, saved=saved)

    def _head(self, tick: tf.Tensor, state: _State) -> _State:
        counts = 1.0 if self._shares_ends else tf.cast(tf.equal(self._stage, self._last), tf.float32)
        graph, run = self._graph, self._context(tick - self._last, state.totals, counts)
        wanted = [loop.enter.inputs[0] for loop in self._backward]
        given = {self._forward.exit.outputs[0]: Slice(self._of_stage(state.output, self._last))}
        lowering = self._lower(run, [*graph.outputs, *wanted], given, self._head_uses)
        outputs = [value_of(lowering, x) for x in graph.outputs]
        loss = graph.totals(self._device, outputs, self._batch_at(tick - self._last))
        dy = value_of(lowering, wanted[0]) if wanted else state.dy
        return state._replace(
            dy=dy, totals=run.weights.gradients, loss=graph.added(state.loss, counts * loss)
        )

    def _layers_backward(self, tick: tf.Tensor, state: _State) -> _State:
        (loop,), later = self._backward, self._last - self._stage
        number = tick - 2 * later - self._stage
        is_real = (number >= 0) & (number < self._count)
        dy = tf.where(is_real, tf.where(later > 0, state.received[1], state.dy), 0.0)
        forward_tick = tf.clip_by_value(tick - 2 * later, 0, self._count + self._last - 1)
        run = self._context(forward_tick - self._stage, factor=tf.cast(is_real, tf.float32))
        saved = {
            y: Saved(rows, self._passes, self._first_row(forward_tick))
            for y, rows in zip(self._forward.saved, state.saved, strict=True)
        }
        given = loop.given(self._lower(run, loop.captured, saved))
        dx, _, stacks, _ = loop.passes(run, given, state.stacks, Carry(dy, [], state.stacks, {}))
        received = state.received[0], self._device.collectives.previous(dx, self._axes)
        return state._replace(gradient=dx, received=received, stacks=stacks)

    def _embedding_backward(self, tick: tf.Tensor, state: _State) -> _State:
        run = self._context(tick - 2 * self._last, state.totals)
        given = {self._backward[0].exit.outputs[0]: Slice(self._of_stage(state.gradient, 0))}
        self._lower(run, [], given, self._embedding_uses)
        return state._replace(totals=run.weights.gradients)

    def _context(
        self,
        number: tf.Tensor,
        totals: Mapping[str, tf.Tensor] | None = None,
        factor: float | tf.Tensor = 1.0,
    ) -> DeviceContext:
        """For the micro-batch of this number, or the nearest."""
        batch = self._batch_at(tf.clip_by_value(number, 0, self._count - 1))
        weights = DeviceWeights(self._device, self._graph.storage, self._slices, totals)
        return DeviceContext(self._device, self._graph.feeds(batch, self._scale * factor), weights, {})

    def _lower(
        self,
        run: DeviceContext,
        outputs: Iterable[mtf.Tensor],
        given: Mapping[mtf.Tensor, Any] | None = None,
        uses: Iterable[AccumulateGrad] = (),
    ) -> mtf.Lowering:
        """Lowers what `outputs` and `uses` need of the operations outside the loops."""
        operations = needed_of(self._outside, outputs, set(uses).__contains__)
        return lower_all(self._graph.graph.mesh, operations, run, given or {})

    def _first_row(self, tick: tf.Tensor) -> tf.Tensor:
        return tick % self._slots * self._passes

    def _of_stage(self, x: tf.Tensor, stage: int) -> tf.Tensor:
        """What the head or the embedding takes from the stage next to it."""
        return (self._device.broadcast if self._shares_ends else self._device.only_on)(x, self._axes, stage)
