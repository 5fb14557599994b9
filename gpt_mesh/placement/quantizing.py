"""Reading a stored model's matrices as codes and scales, a slice at a time."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from gpt_mesh.mesh.variables import ReadRegion, Region
from gpt_mesh.ops import quantized
from gpt_mesh.ops.parameter import BLOCK_SCALES, INPUT_SCALES, Packing


def quantizing(read: ReadRegion, packings: Mapping[str, Packing]) -> ReadRegion:
    """Blocks and scales are those of the whole matrix, so no layout changes a value."""
    # A matrix's scales are asked for after its codes, and mostly for the same region.
    waiting: dict[str, np.ndarray] = {}

    def read_as_held(name: str, shape: tuple[int, ...], region: Region) -> Any:
        matrix = name.removesuffix(BLOCK_SCALES).removesuffix(INPUT_SCALES)
        if not (packing := packings.get(matrix)):
            return read(name, shape, region)
        part, along, block = name.removeprefix(matrix), packing.along, quantized.block_of(packing)
        every = {"": packing.per_word, BLOCK_SCALES: packing.per_scale, INPUT_SCALES: 1}[part]
        start, stop = region[along].start * every, region[along].stop * every
        covered = slice(start - start % block, stop + -stop % block)
        inputs, outputs = (*region[:along], covered), region[along + 1 :]
        own = slice(start - covered.start, stop - covered.start)
        keys = {BLOCK_SCALES: f"{matrix}{inputs}{outputs}", INPUT_SCALES: f"{matrix}{inputs}"}
        if keys.get(part) not in waiting:
            whole = (slice(0, size) for size in packing.shape[along + 1 :])
            value = np.asarray(read(matrix, packing.shape, (*inputs, *whole))).astype(np.float32)
            sizes = np.abs(value).mean(tuple(range(along + 1, value.ndim)), np.float64, keepdims=True)
            sizes = np.where(sizes > 0, sizes, 1).astype(ml_dtypes.bfloat16)
            waiting[keys[INPUT_SCALES]] = sizes.reshape(value.shape[: along + 1])
            if part != INPUT_SCALES:
                value = value[(*[slice(None)] * len(inputs), *outputs)]
                value /= sizes.astype(np.float32)
                value = np.moveaxis(value, along, -1)
                codes, scales = quantized.quantized(value.reshape(-1, block), packing.bits)
                waiting[keys[BLOCK_SCALES]] = scales.reshape(*value.shape[:-1], -1)
        if part == INPUT_SCALES:
            return waiting.pop(keys[part])[..., own]
        if part == BLOCK_SCALES:
            held = waiting.pop(keys[part])[..., np.arange(own.start, own.stop, every) // block]
        else:
            held = quantized.words_of(codes.reshape(value.shape)[..., own], packing)
        return np.moveaxis(held, -1, along)

    return read_as_held
