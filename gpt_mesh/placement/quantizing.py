"""Reading a stored model's matrices as codes and scales, a slice at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpt_mesh.mesh.variables import ReadRegion, Region
from gpt_mesh.ops import quantized
from gpt_mesh.ops.parameter import SCALES, Packing


def quantizing(read: ReadRegion, packings: Mapping[str, Packing]) -> ReadRegion:
    """Blocks are those of the whole matrix, so no layout changes a value."""
    # A matrix's scales are asked for after its codes.
    waiting: dict[str, np.ndarray] = {}

    def read_as_held(name: str, shape: tuple[int, ...], region: Region) -> Any:
        matrix, is_scales = name.removesuffix(SCALES), name.endswith(SCALES)
        if not (packing := packings.get(matrix)):
            return read(name, shape, region)
        along, block = packing.along, quantized.block_of(packing)
        every = packing.per_scale if is_scales else packing.per_word
        start, stop = region[along].start * every, region[along].stop * every
        covered = slice(start - start % block, stop + -stop % block)
        wide = (*region[:along], covered, *region[along + 1 :])
        own, key = slice(start - covered.start, stop - covered.start), f"{matrix}{wide}"
        if not (is_scales and key in waiting):
            value = np.moveaxis(np.asarray(read(matrix, packing.shape, wide)), along, -1)
            codes, scales = quantized.quantized(value.reshape(-1, block), packing.bits)
            waiting[key] = scales.reshape(*value.shape[:-1], -1)
        if is_scales:
            held = waiting.pop(key)[..., np.arange(own.start, own.stop, every) // block]
        else:
            held = quantized.words_of(codes.reshape(value.shape)[..., own], packing)
        return np.moveaxis(held, -1, along)

    return read_as_held
