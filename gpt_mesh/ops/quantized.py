"""Frozen matrices in 8 or 4 bits: a signed code for each weight, and bfloat16 scales for inputs and for blocks of them.

Each input's weights are first divided by their mean size, so that the large ones of one input do not drown its
neighbours'. With 8 bits a weight is then its block's scale times its code c. With 4 it is that scale times
c (128 + c^2), which puts more of the 16 values near zero. Unlike a table, that is plain arithmetic for a kernel.
"""

import math
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from gpt_mesh.mesh import jit
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.spmd import Slice
from gpt_mesh.ops.operation import DeviceContext, value_of
from gpt_mesh.ops.parameter import BLOCK_SCALES, INPUT_SCALES, Packing, Parameter
from gpt_mesh.ops.weights import Read, Weight, for_backward

_BLOCK, _WORD = 32, 32
_BLOCKS_AT_ONCE = 2048
_STEPS = 1024  # Of the table that finds the nearest 4-bit code, on each side of zero.


def parameters_for(matrix: Parameter, bits: int, parts: int) -> list[Parameter]:
    """Its codes and its two scales. A layout cuts its last input dimension into `parts`."""
    shape, along = matrix.layer.shape, matrix.row_dims - 1
    share = shape[along] // parts
    packing = Packing(bits, shape, along, math.gcd(_WORD // bits, share), math.gcd(_BLOCK, share))

    def held(name: str, every: int, dtype: tf.DType) -> Parameter:
        dims, at = list(matrix.dims), along + bool(matrix.layers)
        dims[at] = mtf.Dimension(dims[at].name, dims[at].size // every)
        sizes = tuple(dim.size for dim in dims)
        return replace(matrix, name=name, dims=tuple(dims), shape=sizes, dtype=dtype, packing=packing)

    codes = held(matrix.name, packing.per_word, tf.int32)
    blocks, end = (
        held(matrix.name + BLOCK_SCALES, packing.per_scale, tf.bfloat16),
        matrix.row_dims + bool(matrix.layers),
    )
    inputs = replace(
        blocks, name=matrix.name + INPUT_SCALES, dims=matrix.dims[:end], shape=matrix.shape[:end], row_dims=0
    )
    return [codes, blocks, inputs]


def block_of(packing: Packing) -> int:
    return math.gcd(_BLOCK, packing.shape[packing.along])


def quantized(blocks: np.ndarray, bits: int) -> tuple[np.ndarray, np.ndarray]:
    """From [blocks, size]: the int8 codes, and the scales [blocks, 1]."""
    codes, scales = np.empty(blocks.shape, np.int8), np.empty((len(blocks), 1), ml_dtypes.bfloat16)
    levels = _levels(np.arange(-(2 ** (bits - 1)), 2 ** (bits - 1), dtype=np.float32), bits)
    steps = np.linspace(levels[0], -levels[0], 2 * _STEPS + 1)
    nearest = (np.searchsorted((levels[1:] + levels[:-1]) / 2, steps) - len(levels) // 2).astype(np.int8)
    for start in range(0, len(blocks), _BLOCKS_AT_ONCE):
        x = blocks[(some := slice(start, start + _BLOCKS_AT_ONCE))].astype(np.float32)
        # The lowest code is the largest in size, so it goes to the weight that is, whatever that one's sign.
        scale = np.take_along_axis(x, np.abs(x).argmax(1)[:, None], 1) / levels[0]
        scale = scale.astype(ml_dtypes.bfloat16).astype(np.float32)
        units = x / np.where(scale == 0, 1, scale)
        if bits == 8:
            codes[some], scales[some] = np.clip(np.rint(units), levels[0], levels[-1]), scale
            continue
        codes[some] = nearest.take(
            (units * (-_STEPS / levels[0]) + (_STEPS + 0.5)).astype(np.int32), mode="clip"
        )
        chosen = _levels(codes[some].astype(np.float32), bits)
        # The scale that fits these codes best.
        scales[some, 0] = (x * chosen).sum(1) / np.maximum(np.square(chosen).sum(1), 1)
    return codes, scales


def words_of(codes: np.ndarray, packing: Packing) -> np.ndarray:
    """Packs the last dimension."""
    fields = codes.view(np.uint8).reshape(*codes.shape[:-1], -1, packing.per_word) & (2**packing.bits - 1)
    words = np.zeros(fields.shape[:-1], np.uint32)
    for index in range(packing.per_word):
        words |= fields[..., index].astype(np.uint32) << (packing.bits * index)
    return words.view(np.int32)


@jit.always_fused
def dequantized(
    words: tf.Tensor,
    scales: tf.Tensor,
    inputs: tf.Tensor,
    along: int,
    bits: int,
    per_word: int,
    dtype: tf.DType,
) -> tf.Tensor:
    before, after = words.shape[:along], words.shape[along + 1 :]
    rows, blocks, columns = math.prod(before), scales.shape[along], math.prod(after)
    # Up to the word's top and down again, which keeps the sign.
    shifts = _WORD - bits * tf.range(1, per_word + 1)[:, None]
    tops = tf.bitwise.left_shift(tf.reshape(words, [rows * blocks, -1, 1, columns]), shifts)
    levels = _levels(tf.cast(tf.bitwise.right_shift(tops, _WORD - bits), tf.float32), bits)
    values = levels * tf.cast(tf.reshape(scales, [rows * blocks, 1, 1, columns]), tf.float32)
    values *= tf.cast(tf.reshape(inputs, [rows * blocks, -1, per_word, 1]), tf.float32)
    return tf.reshape(tf.cast(values, dtype), [*before, -1, *after])


def _levels(codes: Any, bits: int) -> Any:
    return codes * (128 + codes * codes) if bits == 4 else codes


class Dequantize(Weight):
    def __init__(self, parts: list[mtf.Tensor], dtype: tf.DType) -> None:
        codes = parts[0]
        read: Read = codes.operation
        assert read.parameter.packing
        self.packing, pairs = (
            read.parameter.packing,
            zip(codes.shape.dims, read.parameter.packing.shape, strict=True),
        )
        super().__init__(parts, [([mtf.Dimension(dim.name, size) for dim, size in pairs], dtype)])

    def reread(self) -> mtf.Tensor:
        return Dequantize(list(map(for_backward, self.inputs)), self.outputs[0].dtype).outputs[0]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[None]:
        return [None] * len(self.inputs)

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self)
        packing, latest = self.packing, [x for x in run.previous if isinstance(x, tf.Tensor)][:1]
        with run.in_order():
            # Tied to the latest result, or XLA would expand every matrix once and keep it.
            words, scales, inputs, *_ = jit.barrier([*(value_of(lowering, x) for x in self.inputs), *latest])
            value = dequantized(
                words, scales, inputs, packing.along, packing.bits, packing.per_word, self.outputs[0].dtype
            )
        lowering.set_tensor_lowering(self.outputs[0], Slice(value))
