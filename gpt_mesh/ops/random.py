"""Random numbers as a hash of a key and of global coordinates, so that no layout can change them."""

import hashlib

from gpt_mesh.mesh.shim import tf


def key_of(*parts: object) -> int:
    """A signed 32-bit key, from a seed, a step, a name and the like."""
    return int.from_bytes(
        hashlib.blake2b(repr(parts).encode(), digest_size=4).digest(), "little", signed=True
    )


def bits(key: tf.Tensor, *coordinates: tf.Tensor) -> tf.Tensor:
    """32 random bits for each point. The int32 arguments broadcast, so put the largest last."""
    state = tf.bitcast(key, tf.uint32)
    for coordinate in coordinates:
        state = _mix(state + tf.bitcast(coordinate, tf.uint32) * tf.constant(0x9E3779B9, tf.uint32))
    return state


def uniform(key: tf.Tensor, *coordinates: tf.Tensor) -> tf.Tensor:
    """Strictly between 0 and 1."""
    top = tf.bitcast(tf.bitwise.right_shift(bits(key, *coordinates), 9), tf.int32)
    return (tf.cast(top, tf.float32) + 0.5) * 2.0**-23


def normal(key: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    # The key enters twice; once, and two tensors could be shifted copies of each other.
    return 2.0**0.5 * tf.math.erfinv(2.0 * uniform(key, index, key) - 1.0)


def keep_scale(rate: float, key: tf.Tensor, *coordinates: tf.Tensor) -> tf.Tensor:
    """Dropout's factor: 0 with probability `rate`, else what keeps the mean."""
    return tf.where(uniform(key, *coordinates) >= rate, 1.0 / (1.0 - rate), 0.0)


def _mix(x: tf.Tensor) -> tf.Tensor:
    """A bijection of xor-shifts and odd multipliers (MurmurHash3's) in which each bit affects all."""
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        x = tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, shift)) * tf.constant(multiplier, tf.uint32)
    return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, 16))
