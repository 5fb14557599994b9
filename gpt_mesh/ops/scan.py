"""A loop over layers, whose body is built, traced and compiled once.

The body stays in the graph's flat list of operations, between an `Enter` and an `Exit`. The gradient of each marker is
the other one, so `mtf.gradients` builds the backward loop by itself. Lowering turns each such span into a while loop.
Where the layout splits `layers`, a device loops over those of its own stage.
"""

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.spmd import Slice
from gpt_mesh.mesh.stacks import Rows
from gpt_mesh.ops.operation import STATE, DeviceContext, PassThrough, spec_of, value_of
from gpt_mesh.ops.weights import AccumulateGrad


def scan(function: Callable[[mtf.Tensor], mtf.Tensor], x: mtf.Tensor, count: int) -> mtf.Tensor:
    """Applies `function` to its own result `count` times. Loops cannot be nested."""
    (inside,) = Enter(x, count, is_reversed=False).outputs
    with x.mesh.looping():
        y = function(inside)
    return Exit([inside, y], [spec_of(x)]).outputs[0]


class Enter(PassThrough):
    reverse: "Enter"  # The start of the backward loop, once there is one.

    def __init__(self, x: mtf.Tensor, count: int, is_reversed: bool) -> None:
        super().__init__([x], [spec_of(x)])
        self.count, self.is_reversed = count, is_reversed

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor]:
        return Exit([*self.reverse.outputs, *grad_ys], [spec_of(grad_ys[0])]).outputs


class Exit(PassThrough):
    """Its inputs are the output of its `Enter`, and the body's result."""

    @property
    def accumulates(self) -> bool:
        """Whether the body accumulates a gradient, in which case it runs even if nothing uses its result."""
        operations = self.graph.operations
        body = operations[operations.index(self.inputs[0].operation) : operations.index(self)]
        return any(isinstance(op, AccumulateGrad) for op in body)

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        enter = self.inputs[0].operation
        enter.reverse = Enter(grad_ys[0], enter.count, is_reversed=True)
        return [None, *enter.reverse.outputs]


@dataclass(frozen=True)
class Saved:
    """A body's tensor from every pass. A later loop reads it row by row, and anything else as a stack."""

    rows: Rows
    count: int
    first: int | tf.Tensor = 0  # The row of the first pass.

    def to_laid_out_tensor(self) -> Slice:
        return Slice(self.rows.stack(self.count))


class Carry(NamedTuple):
    """What goes from one pass to the next."""

    x: tf.Tensor
    saved: list[Rows]
    totals: dict[str, Rows | tf.Tensor]  # The gradients so far.
    buffers: dict[str, tf.Tensor]


@dataclass(frozen=True)
class LayerLoop:
    enter: Enter
    body: list[mtf.Operation]
    exit: Exit
    saved: list[mtf.Tensor]  # The body's tensors that are used after the loop.
    name = "layers"

    @property
    def captured(self) -> list[mtf.Tensor]:
        """The tensors that the body takes from outside."""
        return [x for x in outside_inputs(self.body) if x.operation is not self.enter]

    @property
    def inputs(self) -> list[mtf.Tensor]:
        return [*self.enter.inputs, *self.captured]

    @property
    def uses(self) -> list[AccumulateGrad]:
        return [op for op in self.body if isinstance(op, AccumulateGrad)]

    def count(self, layout: Layout) -> int:
        """The passes of one device."""
        return self.enter.count // layout.parts("layers")

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self.enter)
        count, uses = self.count(run.device.layout), self.uses
        started = {*run.weights.gradients, *(op.parameter.name for op in uses if not op.parameter.layers)}
        passes = functools.partial(self.passes, run, self.given(lowering), started)
        with run.in_order():
            saved = [Rows.unwritten(count, run.slice_shape(y.shape), y.dtype) for y in self.saved]
            totals = {op.parameter.name: _first_total(run, op, count) for op in uses}
            start = Carry(value_of(lowering, self.enter.inputs[0]), saved, totals, run.buffers)
            x, saved, totals, buffers = _through_stages(run.device, passes, start)
        run.buffers.update(buffers)
        lowering.set_tensor_lowering(self.exit.outputs[0], Slice(x))
        lowering.tensors.update({y: Saved(rows, count) for y, rows in zip(self.saved, saved, strict=True)})
        totals = {
            name: total.stack(count) if isinstance(total, Rows) else total for name, total in totals.items()
        }
        run.previous = [x, *(run.weights.set_grad(op.parameter, totals[op.parameter.name]) for op in uses)]

    def given(self, lowering: mtf.Lowering) -> dict[mtf.Tensor, Slice | Saved]:
        """The captured tensors. A partial sum is finished here, or the loop would do that in each pass."""
        values = {x: lowering.tensors[x] for x in self.captured}
        return {x: v if isinstance(v, Saved) else v.to_laid_out_tensor() for x, v in values.items()}

    def passes(
        self,
        run: DeviceContext,
        given: Mapping[mtf.Tensor, Slice | Saved],
        started: Container[str],
        start: Carry,
        first: int | tf.Tensor = 0,
    ) -> Carry:
        """Runs this device's layers. It adds to the `started` totals, and saves from row `first` on."""
        count = self.count(run.device.layout)

        def one_pass(done: tf.Tensor, carry: Carry) -> tuple:
            index = count - 1 - done if self.enter.is_reversed else done
            earlier = {name: _row(total, index) for name, total in carry.totals.items() if name in started}
            weights = run.weights.for_layer(index, earlier)
            context = DeviceContext(run.device, run.feeds, weights, dict(carry.buffers), index)
            values = {
                y: Slice(v.rows.read(v.first + index)) if isinstance(v, Saved) else v
                for y, v in given.items()
            }
            values[self.enter.outputs[0]] = Slice(carry.x)
            inner = lower_all(self.enter.mesh, self.body, context, values)
            pairs = zip(carry.saved, self.saved, strict=True)
            saved = [rows.write(first + index, value_of(inner, y)) for rows, y in pairs]
            totals = {
                name: _with_row(total, index, weights.gradients[name]) for name, total in carry.totals.items()
            }
            x = value_of(inner, self.exit.inputs[1])
            with context.in_order():  # The next pass waits for this one, or both would be in memory.
                return done + 1, Carry(x, saved, totals, context.buffers)

        return jit.loop(lambda done, _: done < count, one_pass, (tf.constant(0), start))[1]


def _through_stages(device: Device, passes: Callable[[Carry], Carry], start: Carry) -> Carry:
    """Takes one batch through all stages, for evaluation and sampling. Training has `step/pipeline.py`.

    In each round every stage runs on what the one before it last gave. So stage i is right from round i on, and what
    all of them save and write in the last round is right.
    """
    axes = device.layout.axes_of("layers")
    if not axes:
        return passes(start)
    stage, stages = device.index(axes), device.layout.count(axes)

    def one_round(done: tf.Tensor, carry: Carry) -> tuple:
        x = tf.where(stage > 0, device.collectives.next(carry.x, axes), start.x)
        states = {name: state for name, state in start.buffers.items() if name.endswith(STATE)}
        return done + 1, passes(carry._replace(x=x, buffers=carry.buffers | states))

    _, carry = jit.loop(lambda done, _: done < stages, one_round, (tf.constant(0), start))
    return carry._replace(x=device.broadcast(carry.x, axes, stages - 1))


def outside_inputs(operations: Sequence[mtf.Operation]) -> list[mtf.Tensor]:
    """The tensors that these operations take and do not make, each once."""
    inside = {y for op in operations for y in op.outputs}
    return list(dict.fromkeys(x for op in operations for x in op.inputs if x not in inside))


def last_uses(
    items: Sequence[mtf.Operation | LayerLoop], outputs: Iterable[mtf.Tensor]
) -> dict[mtf.Tensor, int]:
    """The index of the last item that takes each tensor. `outputs` are used after all."""
    return {x: index for index, item in enumerate(items) for x in item.inputs} | dict.fromkeys(
        outputs, len(items)
    )


def grouped(
    operations: Sequence[mtf.Operation], outputs: Iterable[mtf.Tensor]
) -> list[mtf.Operation | LayerLoop]:
    """The operations, with a `LayerLoop` in place of each span from an `Enter` to its `Exit`."""
    last_use = last_uses(operations, outputs)
    items: list[Any] = []
    for index, op in enumerate(operations):
        if isinstance(op, Exit):
            start = items.index(op.inputs[0].operation)
            enter, *body = items[start:]
            saved = [y for each in (enter, *body) for y in each.outputs if last_use.get(y, 0) > index]
            items[start:] = [LayerLoop(enter, body, op, saved)]
        else:
            items.append(op)
    return items


def lower_all(
    mesh: mtf.Mesh,
    items: Sequence[mtf.Operation | LayerLoop],
    run: DeviceContext,
    given: Mapping[mtf.Tensor, Any],
) -> mtf.Lowering:
    """Lowers operations in order. `given` holds the slices of tensors that none of them makes."""
    lowering = mtf.Lowering(mtf.Graph(), {mesh: run}, autostack=False)
    lowering.tensors.update(given)
    for item in items:
        with tf.name_scope(item.name):
            item.lower(lowering)
    return lowering


def _first_total(run: DeviceContext, use: AccumulateGrad, count: int) -> Rows | tf.Tensor:
    """A parameter's gradient before the loop: rows for a stack, and one sum for a parameter that layers share."""
    parameter, total = use.parameter, run.weights.gradients.get(use.parameter.name)
    shape = run.weights.slice_shape(parameter.layer)
    if not parameter.layers:
        return tf.zeros(shape) if total is None else tf.cast(total, tf.float32)
    return Rows.unwritten(count, shape, use.inputs[0].dtype) if total is None else Rows.of(total)


def _row(total: Rows | tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    return total.read(index) if isinstance(total, Rows) else total


def _with_row(total: Rows | tf.Tensor, index: tf.Tensor, value: tf.Tensor) -> Rows | tf.Tensor:
    return total.write(index, value) if isinstance(total, Rows) else value
