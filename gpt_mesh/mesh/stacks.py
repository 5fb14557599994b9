"""Reading and writing one layer's part of a stack, inside a loop over layers."""

from collections.abc import Sequence
from typing import NamedTuple

from gpt_mesh.mesh.jit import JitMode, current_gpu, current_mode
from gpt_mesh.mesh.shim import tf, uninitialized


def row(stack: tf.Tensor, index: tf.Tensor) -> tf.Tensor:
    """On a CPU this slice shares the stack's memory. XLA makes the simplest code of a gather."""
    if current_mode() is not JitMode.KERNELS:
        return tf.gather(stack, index)
    begin = tf.reshape(index, [1])  # Half the ops of `stack[index]`.
    return tf.strided_slice(stack, begin, begin, [1], shrink_axis_mask=1)


class Rows(NamedTuple):
    """A stack that a loop fills row by row, without copying the rest. It can be a loop variable.

    In a program that XLA compiles whole it is one buffer; elsewhere a list.
    """

    array: tf.TensorArray

    @classmethod
    def empty(cls, count: int, shape: Sequence[int], dtype: tf.DType) -> "Rows":
        return cls(tf.TensorArray(dtype, count, element_shape=shape, clear_after_read=False))

    @classmethod
    def unwritten(cls, count: int, shape: Sequence[int], dtype: tf.DType) -> "Rows":
        """For a loop that writes every row. A GPU is spared filling them with zeros first."""
        if not current_gpu():
            return cls.empty(count, shape, dtype)
        return cls.of(uninitialized([count, *shape], dtype))

    @classmethod
    def of(cls, stack: tf.Tensor) -> "Rows":
        return cls(cls.empty(stack.shape[0], stack.shape[1:], stack.dtype).array.unstack(stack))

    def read(self, index: tf.Tensor) -> tf.Tensor:
        return self.array.read(index)

    def write(self, index: tf.Tensor, value: tf.Tensor) -> "Rows":
        value = tf.cast(value, self.array.dtype)
        return Rows(self.array.write(index, value))

    def stack(self, count: int) -> tf.Tensor:
        stack = self.array.stack()
        stack.set_shape([count, *self.array.element_shape])
        return stack
