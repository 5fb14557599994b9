"""Sums, activations, dropout, norms and rotary positions."""

import math
from collections.abc import Callable, Sequence

from gpt_mesh.mesh.jit import barrier, current_gpu, fused
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops import gpu_kernels, random
from gpt_mesh.ops.kernel import kernel

ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": lambda x: 0.5 * x * (1.0 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))),
    "gelu_erf": lambda x: 0.5 * x * (1.0 + tf.math.erf(x * math.sqrt(0.5))),
    "relu": tf.nn.relu,
    "silu": lambda x: x * tf.sigmoid(x),
    "sigmoid": tf.sigmoid,
    "tanh": tf.tanh,
    "selu": tf.nn.selu,
    "elu": tf.nn.elu,
    "softplus": tf.math.softplus,
    "mish": lambda x: x * tf.tanh(tf.math.softplus(x)),
}


def add(x: mtf.Tensor, y: mtf.Tensor) -> mtf.Tensor:
    if current_gpu() and x.shape == y.shape and x.dtype != y.dtype:
        return gpu_kernels.AddBranch(x, y).outputs[0]
    return kernel(tf.add, x, y, affine=True)


def add_bias(x: mtf.Tensor, bias: mtf.Tensor) -> mtf.Tensor:
    if current_gpu():
        return gpu_kernels.AddBias(x, bias).outputs[0]
    return kernel(tf.add, x, bias, affine=True, inline=True)


def scale(x: mtf.Tensor, factor: float | mtf.Tensor) -> mtf.Tensor:
    if isinstance(factor, mtf.Tensor):
        return kernel(tf.multiply, x, factor, inline=True)
    return x if factor == 1 else kernel(_scale, x, affine=True, inline=True, factor=factor)


def arrange(x: mtf.Tensor, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
    """Puts the dimensions in another order."""
    return kernel(tf.identity, x, dims=dims, affine=True, inline=True)


def activate(x: mtf.Tensor, name: str) -> mtf.Tensor:
    if current_gpu() and name == "gelu":
        return gpu_kernels.Gelu(x).outputs[0]
    return kernel(ACTIVATIONS[name], x)


def gate(x: mtf.Tensor, gates: mtf.Tensor, name: str) -> mtf.Tensor:
    return kernel(_gate, x, gates, activation=name)


def dropout(x: mtf.Tensor, rate: float, key: mtf.Tensor, coordinates: Sequence[mtf.Tensor]) -> mtf.Tensor:
    """Whether an element is dropped depends on `key` and on its `coordinates` alone."""
    return kernel(_dropout, x, key, *coordinates, affine=True, inline=True, rate=rate)


def normalize(
    x: mtf.Tensor,
    gain: mtf.Tensor,
    bias: mtf.Tensor | None,
    *,
    center: bool,
    epsilon: float,
    dtype: tf.DType,
    offset: float = 0.0,
) -> mtf.Tensor:
    """Layer norm over the last dimension; without `center`, RMSNorm. `offset` is added to the gain."""
    inputs = [x, gain] if bias is None else [x, gain, bias]
    if current_gpu():
        return gpu_kernels.Normalize(inputs, dtype, center, epsilon, offset).outputs[0]
    return kernel(
        _normalize, *inputs, dtype=dtype, row_wise=True, center=center, epsilon=epsilon, offset=offset
    )


def rotate(
    x: mtf.Tensor, positions: mtf.Tensor, frequencies: tuple[float, ...], amplitude: float
) -> mtf.Tensor:
    """Rotary positions in the rotate-half form, on the last dimension, which must not be split.

    Each frequency turns two features. Any features after those pass unchanged.
    """
    return kernel(_rotate, x, positions, affine=True, frequencies=frequencies, amplitude=amplitude)


def soft_capped(x: tf.Tensor, cap: float | None) -> tf.Tensor:
    """For slices: x, squeezed smoothly to between -cap and cap, in float32."""
    return x if cap is None else cap * tf.tanh(tf.cast(x, tf.float32) / cap)


def soft_cap_slope(capped: tf.Tensor, cap: float) -> tf.Tensor:
    """The derivative of `soft_capped`, from its result. It is 0 where a mask has since put a huge negative number."""
    return 1.0 - tf.square(tf.maximum(capped / cap, -1.0))


def accumulate(total: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
    """For slices of gradients, whose running sum is float32 whatever their type."""
    # Unlike a compiled kernel, a plain sum reuses the memory of an operand.
    return total + part if total.dtype == part.dtype == tf.float32 else _widened_sum(total, part)


@fused
def _widened_sum(total: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
    return tf.cast(total, tf.float32) + tf.cast(part, tf.float32)


def _scale(x: tf.Tensor, factor: float) -> tf.Tensor:
    return x * factor


def _gate(x: tf.Tensor, gates: tf.Tensor, activation: str) -> tf.Tensor:
    return x * ACTIVATIONS[activation](gates)


def _dropout(x: tf.Tensor, key: tf.Tensor, *coordinates: tf.Tensor, rate: float) -> tf.Tensor:
    return x * random.keep_scale(rate, key, *coordinates)


def _normalize(
    x: tf.Tensor,
    gain: tf.Tensor,
    bias: tf.Tensor | None = None,
    *,
    mean: Callable,
    center: bool,
    epsilon: float,
    offset: float,
) -> tf.Tensor:
    if center:
        x = x - mean(x)
    y = x * tf.math.rsqrt(mean(tf.square(x)) + epsilon) * (gain + offset if offset else gain)
    return y if bias is None else y + bias


def _rotate(
    x: tf.Tensor, positions: tf.Tensor, frequencies: tuple[float, ...], amplitude: float
) -> tf.Tensor:
    half, unturned = len(frequencies), x.shape[-1] - 2 * len(frequencies)
    angles = tf.cast(positions, tf.float32) * tf.constant(frequencies)
    # Without the barrier, XLA would compute these again for each head.
    cos, sin = barrier([tf.cos(angles), tf.sin(angles)])
    if amplitude != 1:
        cos, sin = cos * amplitude, sin * amplitude
    first, second, *rest = tf.split(x, [half, half, unturned] if unturned else 2, -1)
    return tf.concat([first * cos - second * sin, second * cos + first * sin, *rest], -1)
