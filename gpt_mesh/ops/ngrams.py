"""Hashing the few tokens that end at each position, to look them up in a table as one."""

from collections.abc import Mapping, Sequence

from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops import random
from gpt_mesh.ops.operation import Operation, spec_of


def hash_ngrams(
    text: mtf.Tensor, positions: mtf.Tensor, bounds: Mapping[str, mtf.Tensor], sizes: Sequence[int]
) -> list[mtf.Tensor]:
    """For 2-grams, 3-grams and so on, each position's row in a table of that one of `sizes`.

    `text` has each sequence's ids by position, and only its batch may be split. Before a text the ids count as -1.
    """
    return _Hashes([text, positions, *bounds.values()], sizes).outputs


class _Hashes(Operation):
    def __init__(self, inputs: list[mtf.Tensor], sizes: Sequence[int]) -> None:
        super().__init__(inputs, [spec_of(inputs[1])] * len(sizes))
        self._sizes = sizes

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        text, positions, start = *slices[:2], slices[2] if len(slices) > 2 else 0
        origin, prefix = slices[3:] or (start, start)
        text = tf.reshape(tf.cast(text, tf.int32), [text.shape[0], -1])
        state, hashes = tf.constant(0), []
        for back in range(len(self._sizes) + 1):
            at = positions - back
            ids = tf.gather(text, tf.maximum(tf.where(at < start, at - origin + prefix, at), 0), batch_dims=1)
            # Stored tables depend on these very bits.
            state = tf.bitcast(random.bits(state, tf.where(at >= origin, ids, -1)), tf.int32)
            hashes.append(state)
        return [x % size for x, size in zip(hashes[1:], self._sizes, strict=True)]
