"""Biases, GELU and norms in the shapes that XLA's GPU back end turns into the fewest passes over memory.

`gpt-mesh plan --hardware h100 --compile` shows the effect of any change here.
"""

import functools
import math
from collections.abc import Sequence

from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import barrier
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.operation import Cost, Operation, PassThrough, spec_of


def apart_from(forward: Operation, slices: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """A gradient's inputs, such that XLA computes the forward pass's float32 temporaries again instead of keeping them.

    After a loop it cannot keep them, and a barrier would only make it copy the inputs out of their stacks.
    """
    return slices if forward.in_loop else barrier(slices)


class AddBias(Operation):
    """Adds a bias in the matmul's own type, so that cuBLAS does it. The bias has the last dimensions of x."""

    def __init__(self, x: mtf.Tensor, bias: mtf.Tensor) -> None:
        super().__init__([x, bias], [spec_of(x)])

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        x, bias = slices
        bias = tf.cast(tf.reshape(bias, [-1]), x.dtype)
        return [tf.reshape(tf.reshape(x, [-1, bias.shape[0]]) + bias, x.shape)]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor]:
        return [grad_ys[0], _BiasGradient(grad_ys[:1], [spec_of(self.inputs[1])]).outputs[0]]


class _BiasGradient(Operation):
    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        (dy,) = slices
        rows = list(range(dy.shape.rank - self.outputs[0].shape.ndims))
        # Sums the rounded gradient. Without the signs, XLA would skip the rounding and store it in float32.
        return [-tf.reduce_sum(tf.cast(-dy, tf.float32), rows)]


class AddBranch(Operation):
    """The float32 residual stream plus a branch in 16 bits. The second output is that sum in the branch's type."""

    is_rounded = False  # Set by a norm that takes the second output.

    def __init__(self, x: mtf.Tensor, branch: mtf.Tensor) -> None:
        super().__init__([x, branch], [spec_of(x), spec_of(branch)])

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        x, branch = slices
        total = x + tf.cast(branch, x.dtype)
        return stored_in_halves(total) if self.is_rounded else [total, tf.cast(total, branch.dtype)]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor]:
        return _BranchGradient(grad_ys[:1], list(map(spec_of, self.inputs))).outputs


class _BranchGradient(Operation):
    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        # Both are stored. XLA would otherwise rebuild the stream's gradient from several layers' terms.
        is_stored = isinstance(
            self.inputs[0].operation, PassThrough
        )  # At the start of a loop or a recomputation.
        if self.outputs[1].dtype == tf.bfloat16 and not is_stored:
            return stored_in_halves(slices[0])
        return barrier([tf.cast(slices[0], y.dtype) for y in self.outputs])


def stored_in_halves(x: tf.Tensor) -> list[tf.Tensor]:
    """Float32 x, and x as bfloat16. That is its upper half, so beside it only the lower half passes through memory."""

    def widened(half: tf.Tensor) -> tf.Tensor:
        return tf.bitwise.left_shift(tf.cast(tf.bitcast(half, tf.int16), tf.int32), 16)

    rounded = tf.cast(x, tf.bfloat16)
    # Only a tie that was rounded down is clipped, by one unit in float32's last place.
    lower = tf.clip_by_value(tf.bitcast(x, tf.int32) - widened(rounded), tf.int16.min, tf.int16.max)
    rounded, lower = barrier([rounded, tf.cast(lower, tf.int16)])
    return [tf.bitcast(widened(rounded) + tf.cast(lower, tf.int32), tf.float32), rounded]


class Gelu(Operation):
    """GELU in the form that XLA recognizes, so that cuBLAS applies it to the matmul's result."""

    def __init__(self, x: mtf.Tensor) -> None:
        super().__init__([x], [spec_of(x)])

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        (x,) = slices
        return [tf.reshape(_gelu(tf.reshape(x, [-1, x.shape[-1]])), x.shape)]

    @functools.cached_property
    def again(self) -> mtf.Tensor:
        return Gelu(*self.inputs).outputs[0]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor]:
        return _GeluGradient(self, grad_ys[0]).outputs


class _GeluGradient(Operation):
    def __init__(self, forward: Gelu, dy: mtf.Tensor) -> None:
        super().__init__([*forward.inputs, dy], [spec_of(dy)])
        self._forward = forward

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        x, dy = (tf.cast(x, tf.float32) for x in apart_from(self._forward, slices))
        return [tf.cast(tf.gradients(_gelu(x), x, dy)[0], slices[0].dtype)]


def _gelu(x: tf.Tensor) -> tf.Tensor:
    return x * (0.5 * (1.0 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * (x * (x * x))))))


class Normalize(Operation):
    """Layer norm or RMSNorm. The second output is x for the backward pass: bfloat16, if the first one is."""

    def __init__(
        self, inputs: list[mtf.Tensor], dtype: tf.DType, center: bool, epsilon: float, offset: float = 0.0
    ) -> None:
        x = inputs[0]
        kept = dtype if dtype == tf.bfloat16 else x.dtype  # The residual stream can outgrow float16.
        source = x.operation
        is_sum = isinstance(source, AddBranch) and source.outputs[1].dtype == kept and not source.in_loop
        self._rounded = source.outputs[1:] if is_sum else []
        if is_sum:
            source.is_rounded = True
        super().__init__([*inputs, *self._rounded], [(x.shape.dims, dtype), (x.shape.dims, kept)])
        self.center, self.epsilon, self.row = center, epsilon, x.shape[-1]
        self.arguments, self._offset = inputs, offset

    @functools.cached_property
    def again(self) -> mtf.Tensor:
        return _NormalizeAgain(self).outputs[0]

    def factor(self, gain: tf.Tensor) -> tf.Tensor:
        return gain + self._offset if self._offset else gain

    def means(self, device: Device, *terms: tf.Tensor) -> list[tf.Tensor]:
        sums = [tf.reduce_sum(x, -1, keepdims=True) for x in terms]
        axes = device.layout.axes_of(self.row.name)
        return [total / self.row.size for total in device.sum_each(sums, [axes] * len(sums))]

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        x, gain, *bias = slices[: len(self.arguments)]
        kept = slices[-1] if self._rounded else tf.cast(x, self.outputs[1].dtype)
        if not (self._rounded or self.in_loop):
            # The barrier stores both now. Otherwise XLA would put off the rounding until the backward pass.
            kept = barrier([kept, x])[0] if kept.dtype != x.dtype else barrier([x])[0]
        x = tf.cast(kept, tf.float32)
        if self.center:
            x -= self.means(device, x)[0]
        y = x * tf.math.rsqrt(self.means(device, tf.square(x))[0] + self.epsilon) * self.factor(gain)
        return [tf.cast(y + bias[0] if bias else y, self.outputs[0].dtype), kept]

    def cost(self, layout: Layout) -> Cost:
        return Cost(collectives=2 * bool(layout.axes_of(self.row.name)))

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor]:
        return [*_NormalizeGradient(self, grad_ys[0]).outputs, *[None] * len(self._rounded)]

    def standardized(self, x: tf.Tensor, square: tf.Tensor, mean: tf.Tensor | float) -> list[tf.Tensor]:
        """From the means of x * x and of x, which take one pass: x before the gain, and the factor in that."""
        scale = tf.math.rsqrt(tf.maximum(square - mean * mean, 0.0) + self.epsilon)
        return [(x - mean) * scale, scale]


class _NormalizeAgain(Operation):
    """In the gradient's own terms, so that XLA makes one kernel of both."""

    def __init__(self, forward: Normalize) -> None:
        super().__init__([forward.outputs[1], *forward.arguments[1:]], [spec_of(forward.outputs[0])])
        self._forward = forward

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        forward, (x, gain, *bias) = self._forward, (tf.cast(x, tf.float32) for x in slices)
        square, *mean = forward.means(device, x * x, *[x] * forward.center)
        y = forward.standardized(x, square, mean[0] if mean else 0.0)[0] * forward.factor(gain)
        return [tf.cast(y + bias[0] if bias else y, self.outputs[0].dtype)]

    def cost(self, layout: Layout) -> Cost:
        return Cost(collectives=bool(layout.axes_of(self._forward.row.name)))


class _NormalizeGradient(Operation):
    """The norm's gradient in two passes over memory: one finds all sums along a row, and the other uses them."""

    def __init__(self, forward: Normalize, dy: mtf.Tensor) -> None:
        super().__init__([forward.outputs[1], dy, forward.inputs[1]], list(map(spec_of, forward.arguments)))
        self._forward = forward

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        forward, gain = self._forward, slices[2]
        x, dy = (tf.cast(x, tf.float32) for x in apart_from(forward, slices[:2]))
        pull = dy * forward.factor(gain)
        square, product, *rest = forward.means(
            device, x * x, pull * x, *([x, pull] if forward.center else [])
        )
        mean, mean_pull = rest or (0.0, 0.0)
        unit, scale = forward.standardized(x, square, mean)
        dx = scale * (pull - mean_pull - unit * (scale * (product - mean * mean_pull)))
        rows = list(range(x.shape.rank - gain.shape.rank))
        sums = [tf.reduce_sum(term, rows) for term in (dy * unit, dy)]
        return [tf.cast(dx, self.outputs[0].dtype), *sums[: len(self.outputs) - 1]]

    def cost(self, layout: Layout) -> Cost:
        return Cost(collectives=bool(layout.axes_of(self._forward.row.name)))
