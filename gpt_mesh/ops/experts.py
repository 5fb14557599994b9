"""The MLPs of a mixture of experts, at the cost of the experts that were chosen.

Tokens are sorted by expert and taken in blocks, each for one expert, so no expert has a capacity to overflow.
Where XLA compiles the program, blocks are padded to one size, and only their number depends on the routing.
On a CPU they are not padded.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.stacks import row
from gpt_mesh.ops.elementwise import ACTIVATIONS
from gpt_mesh.ops.operation import Cost, Operation, slice_size, spec_of
from gpt_mesh.ops.parameter import Packing
from gpt_mesh.ops.quantized import Dequantize, dequantized
from gpt_mesh.ops.scatter import scatter_unique
from gpt_mesh.ops.weights import for_backward, is_frozen

_BLOCKS_PER_EXPERT = 4  # An expert's last block is half empty on average, so this wastes an eighth.
_LEAST_BLOCK, _MOST_BLOCK = 16, 2048


def experts(
    x: mtf.Tensor, chosen: mtf.Tensor, shares: mtf.Tensor, weights: Sequence[mtf.Tensor], activation: str
) -> mtf.Tensor:
    """For x [batch, sequence, embd], the sum of its chosen experts' outputs, each times its share.

    `weights` are the input matrices [experts, embd, hidden], a gate's like them if there is one,
    and the output matrices [experts, hidden, embd].
    """
    # A quantized matrix is expanded one expert at a time, and only if that is chosen.
    packings = [w.operation.packing if isinstance(w.operation, Dequantize) else None for w in weights]
    held = [
        one
        for w, packing in zip(weights, packings, strict=True)
        for one in (w.operation.inputs if packing else [w])
    ]
    count, embd, hidden = weights[0].shape.dims
    shape = _Shape(count, embd, hidden, activation, packings)
    return _Experts([chosen, x, shares, *held], [x], shape).outputs[0]


class _Shape(NamedTuple):
    experts: mtf.Dimension
    embd: mtf.Dimension
    hidden: mtf.Dimension
    activation: str
    packings: list[Packing | None]  # For each matrix.


class _Block(NamedTuple):
    expert: tf.Tensor  # Among this device's.
    choices: tf.Tensor  # [size]: indices into the flattened choices.
    tokens: tf.Tensor  # [size]
    is_real: tf.Tensor  # [size]: 0 for those that only fill the block.


class _Blocked(Operation):
    """What both directions share. The inputs start with the choices, x, the shares and the matrices."""

    def __init__(self, inputs: list[mtf.Tensor], results: list[mtf.Tensor], shape: _Shape) -> None:
        super().__init__(inputs, [spec_of(x) for x in results])
        self._shape, self._choices = shape, inputs[0].shape[-1]
        self._experts, self._embd, self._hidden, self._activation, _ = shape

    def _matrices(self, held: Sequence[tf.Tensor], expert: tf.Tensor) -> list[tf.Tensor]:
        rows, dtype = (row(x, expert) for x in held), self.inputs[1].dtype
        return [
            dequantized(next(rows), next(rows), next(rows), 0, packing.bits, packing.per_word, dtype)
            if packing
            else next(rows)
            for packing in self._shape.packings
        ]

    def _shared_axes(self, layout: Layout, dim: mtf.Dimension) -> Axes:
        """The axes that split both `dim` and the experts. Along those, a device's experts serve the tokens of all."""
        axes = layout.axes_of(dim.name)
        return axes if dim in self.inputs[0].shape.dims and axes == layout.axes_of(self._experts.name) else ()

    def _gathered_axes(self, layout: Layout, dim: mtf.Dimension) -> Axes:
        return layout.axes_of(dim.name) if dim.name == self._embd.name else self._shared_axes(layout, dim)

    def _whole_shape(self, layout: Layout, dims: Sequence[mtf.Dimension]) -> list[int]:
        return [slice_size(layout, [dim]) * layout.count(self._gathered_axes(layout, dim)) for dim in dims]

    def _whole_size(self, layout: Layout, dims: Sequence[mtf.Dimension]) -> int:
        return math.prod(self._whole_shape(layout, dims))

    def _block_size(self, layout: Layout) -> int:
        choices = self._whole_size(layout, self.inputs[0].shape.dims)
        if _is_ragged():
            return _MOST_BLOCK
        even = choices // (_BLOCKS_PER_EXPERT * self._experts.size)
        return min(choices // self._choices.size, max(_LEAST_BLOCK, min(_MOST_BLOCK, even + -even % 8)))

    def summed_over(self, layout: Layout, output: mtf.Tensor) -> Axes:
        whole = layout.axes_of(self._embd.name)
        return tuple(axis for axis in super().summed_over(layout, output) if axis not in whole)

    def add_block(self, block: _Block, operands: list[tf.Tensor], totals: list[tf.Tensor]) -> list[tf.Tensor]:
        raise NotImplementedError

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        layout, wholes = device.layout, []
        for x, value in zip(self.inputs, slices, strict=True):
            for along, dim in enumerate(x.shape.dims):
                value = device.gather(value, self._gathered_axes(layout, dim), along)
            wholes.append(value)
        chosen, *operands = wholes
        shapes = [self._whole_shape(layout, y.shape.dims) for y in self.outputs]
        operands = [self._flat(x, value) for x, value in zip(self.inputs[1:], operands, strict=True)]
        count, block_at = _blocks(chosen, device.coordinates(self._experts), self._block_size(layout))
        _, totals = jit.loop(
            lambda index, _: index < count,
            lambda index, totals: (index + 1, self.add_block(block_at(index), operands, totals)),
            (0, [self._flat(y, _zeros(shape)) for y, shape in zip(self.outputs, shapes, strict=True)]),
        )
        results = []
        for y, total, shape in zip(self.outputs, totals, shapes, strict=True):
            total = tf.reshape(tf.cast(total, y.dtype), shape)
            for along, dim in enumerate(y.shape.dims):
                keep = device.split if dim == self._embd else device.scatter
                total = keep(total, self._gathered_axes(layout, dim), along)
            results.append(total)
        return results

    def _flat(self, x: mtf.Tensor, value: tf.Tensor) -> tf.Tensor:
        """One row for each token, or one element for each choice."""
        if self._experts in x.shape.dims:
            return value
        return tf.reshape(value, [-1] if self._choices in x.shape.dims else [-1, self._embd.size])

    def _cost(self, layout: Layout, matmuls: int) -> Cost:
        """The cost, assuming an even routing."""
        size, local = self._block_size(layout), slice_size(layout, [self._experts])
        choices = self._whole_size(layout, self.inputs[0].shape.dims)
        rows = choices * local / self._experts.size + (not _is_ragged()) * local * size / 2
        size = max(1, min(size, round(rows / local)))
        hidden = slice_size(layout, [self._hidden])
        moved = [
            (self._whole_size(layout, x.shape.dims) - slice_size(layout, x.shape.dims)) * x.dtype.size
            for x in self.inputs + self.outputs
        ]
        totals = sum(4 * self._whole_size(layout, y.shape.dims) for y in self.outputs)
        return Cost(
            flops=2 * matmuls * rows * self._embd.size * hidden,
            workspace=totals + sum(moved) + 4 * matmuls * size * hidden,
            touched=4 * matmuls * rows * (hidden + self._embd.size + hidden * self._embd.size / size),
            traffic=sum(moved),
            collectives=sum(map(bool, moved)),
        )


class _Experts(_Blocked):
    def add_block(self, block: _Block, operands: list[tf.Tensor], totals: list[tf.Tensor]) -> list[tf.Tensor]:
        x, shares, *held = operands
        x, (*inward, outward) = tf.gather(x, block.tokens), self._matrices(held, block.expert)
        before = [tf.matmul(x, weight) for weight in inward]
        hidden = _activated(before, tf.gather(shares, block.choices), block.is_real, self._activation)
        return [_added(totals[0], block.tokens, block.is_real, tf.matmul(hidden, outward))]

    def cost(self, layout: Layout) -> Cost:
        return self._cost(layout, matmuls=len(self._shape.packings))

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        inputs = [*map(for_backward, self.inputs), grad_ys[0]]
        wanted = [*self.inputs[1:3], *(x for x in self.inputs[3:] if not is_frozen(x))]
        operation = _ExpertsGradient(inputs, wanted, self._shape)
        firsts = itertools.accumulate(
            (3 if packing else 1 for packing in self._shape.packings[:-1]), initial=3
        )
        operation.trains = [not is_frozen(self.inputs[first]) for first in firsts]
        gradients = dict(zip(wanted, operation.outputs, strict=True))
        return [gradients.get(x) for x in self.inputs]


class _ExpertsGradient(_Blocked):
    """Computes each block's hidden layer again, so that none is stored."""

    trains: list[bool]  # For each matrix.

    def add_block(self, block: _Block, operands: list[tf.Tensor], totals: list[tf.Tensor]) -> list[tf.Tensor]:
        x, shares, *held, dy = operands
        x, dy = tf.gather(x, block.tokens), tf.gather(dy, block.tokens)
        *inward, outward = self._matrices(held, block.expert)
        hidden, d_shares, *d_before = _hidden_gradient(
            [tf.matmul(x, weight) for weight in inward],
            tf.gather(shares, block.choices),
            block.is_real,
            tf.matmul(dy, outward, transpose_b=True),
            self._activation,
        )
        dx = tf.add_n([tf.matmul(d, w, transpose_b=True) for d, w in zip(d_before, inward, strict=True)])
        pairs = itertools.compress([*((x, d) for d in d_before), (hidden, dy)], self.trains)
        parts = [(block.tokens, block.is_real, dx), (block.choices, block.is_real, d_shares)]
        parts += [(block.expert[None], 1.0, tf.matmul(a, b, transpose_a=True)[None]) for a, b in pairs]
        return [_added(total, *part) for total, part in zip(totals, parts, strict=True)]

    def cost(self, layout: Layout) -> Cost:
        return self._cost(layout, matmuls=2 * len(self.trains) - 1 + sum(self.trains))


def _is_ragged() -> bool:
    return jit.current_mode() is jit.JitMode.KERNELS


def _zeros(shape: list[int]) -> tf.Tensor:
    """Never a constant, if it is going to be added to in place."""
    return tf.raw_ops.Empty(shape=shape, dtype=tf.float32, init=True) if _is_ragged() else tf.zeros(shape)


def _blocks(chosen: tf.Tensor, held: tf.Tensor, size: int) -> tuple[tf.Tensor, Callable[[tf.Tensor], _Block]]:
    """How many blocks the experts that this device holds need, and a function from a number to that block."""
    top_k, chosen = chosen.shape[-1], tf.reshape(chosen, [-1])
    order = tf.argsort(chosen)
    firsts, counts = (
        tf.reduce_sum(tf.cast(compare(chosen, held[:, None]), tf.int32), 1) for compare in (tf.less, tf.equal)
    )
    blocks = (counts + size - 1) // size
    ends = tf.cumsum(blocks)

    def block_at(index: tf.Tensor) -> _Block:
        expert = tf.reduce_sum(tf.cast(ends <= index, tf.int32))
        first = (index - ends[expert] + blocks[expert]) * size
        ranks = first + tf.range(tf.minimum(size, counts[expert] - first) if _is_ragged() else size)
        choices = tf.gather(order, firsts[expert] + tf.minimum(ranks, counts[expert] - 1))
        return _Block(expert, choices, choices // top_k, tf.cast(ranks < counts[expert], tf.float32))

    return ends[-1], block_at


def _added(total: tf.Tensor, rows: tf.Tensor, is_real: tf.Tensor | float, part: tf.Tensor) -> tf.Tensor:
    """Adds `part` to those rows of `total`. Rows that only pad a block repeat a real one, and hold zeros."""
    part = tf.cast(part, tf.float32)
    if _is_ragged():  # A CPU's scatter would copy the total.
        return tf.raw_ops.InplaceAdd(x=total, i=rows, v=part)
    if jit.current_gpu():
        return scatter_unique(total, tf.where(is_real > 0, rows, total.shape[0]), part, add=True)
    return tf.tensor_scatter_nd_add(total, rows[:, None], part)


def _activated(before: list[tf.Tensor], shares: tf.Tensor, is_real: tf.Tensor, activation: str) -> tf.Tensor:
    *linear, gates = (tf.cast(x, tf.float32) for x in before)
    hidden = ACTIVATIONS[activation](gates) * (shares * is_real)[:, None]
    return tf.cast(hidden * linear[0] if linear else hidden, before[0].dtype)


def _hidden_gradient(
    before: list[tf.Tensor], shares: tf.Tensor, is_real: tf.Tensor, d_hidden: tf.Tensor, activation: str
) -> list[Any]:
    hidden = _activated(before, shares, is_real, activation)
    return [hidden, *tf.gradients(hidden, [shares, *before], d_hidden)]
