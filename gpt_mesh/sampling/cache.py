"""The cache of keys and values, and of recurrent states, as the model sees it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import JitMode, current_gpu, current_mode
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.spmd import Slice
from gpt_mesh.mesh.stacks import row
from gpt_mesh.ops.operation import STATE, DeviceContext, Operation, spec_of, value_of
from gpt_mesh.ops.scatter import scatter_unique


class EmptyCache:
    """For the pass over the prompt: records each layer's keys and values."""

    is_empty = True

    def __init__(self) -> None:
        self.tensors: dict[str, mtf.Tensor] = {}

    def extend(self, layer: str, k: mtf.Tensor, v: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
        self.tensors |= {f"{layer}keys": k, f"{layer}values": v}
        return k, v

    def recall(self, layer: str, dims: Sequence[mtf.Dimension]) -> None:
        return None

    def remember(self, layer: str, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        self.tensors[layer + STATE] = state
        return result


class FedCache:
    """For a few more tokens. The earlier keys and values are the lowering's buffers, under their recorded names."""

    is_empty = False

    def __init__(self, positions: mtf.Tensor, length: int) -> None:
        self._positions, self._length = positions, mtf.Dimension("memory_length", length)

    def extend(self, layer: str, k: mtf.Tensor, v: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
        keys, values = (
            _Write(f"{layer}{name}", new, self._positions, self._length).outputs[0]
            for name, new in (("keys", k), ("values", v))
        )
        return keys, values

    def recall(self, layer: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor:
        return _Recall(layer + STATE, dims, self._positions.mesh).outputs[0]

    def remember(self, layer: str, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        return _Remember(layer + STATE, state, result).outputs[0]


def move(device: Device, slices: Mapping[str, Any], inputs: Mapping[str, Any]) -> list[dict[str, tf.Tensor]]:
    """A program that copies keys and values from a `source` into rows of a `cache`. It returns both.

    `places` [rows, length] counts through the source's tokens, and is -1 in the rows that stay as they are. Without
    a `cache` it makes one, with any token in those rows. `rows` [rows, 1] is the same for recurrent states.
    """
    cache, is_in_place = {}, "cache" in inputs and current_mode() is JitMode.KERNELS
    targets = tf.cast(tf.where(inputs["rows"][:, 0] >= 0)[:, 0], tf.int32) if is_in_place else None
    for name, source in inputs["source"].items():
        places = inputs["rows" if name.endswith(STATE) else "places"]
        (rows, length), (*stack, _, heads, _, features) = places.shape, source.shape
        places = tf.gather(places, targets) if is_in_place else places
        shape, row_size = [*stack, rows, heads, length, features], heads * length * features
        index = _vectors(source.shape, tf.maximum(places, 0)[:, None])
        new = tf.gather(tf.reshape(source, [-1, features]), index)
        if is_in_place:
            index = tf.reshape(tf.range(math.prod(stack))[:, None] * rows + targets, [-1])
            old, new = (tf.reshape(x, [-1, row_size]) for x in (inputs["cache"][name], new))
            new = tf.raw_ops.InplaceUpdate(x=old, i=index, v=new)
        elif "cache" in inputs:
            new = tf.where(places[:, :1, None, None] >= 0, tf.reshape(new, shape), inputs["cache"][name])
        cache[name] = tf.reshape(new, shape)
    return [cache, inputs["source"]]


def _vectors(shape: tf.TensorShape, tokens: tf.Tensor) -> tf.Tensor:
    """Where the vectors of `tokens` [a, 1, b] lie in a flattened buffer or stack, as [layers, a, heads, b]."""
    *stack, rows, heads, length, _ = shape
    layers = tf.range(math.prod(stack))[:, None, None, None]
    return ((layers * rows + tokens // length) * heads + tf.range(heads)[:, None]) * length + tokens % length


class _Write(Operation):
    """Puts tokens into a buffer, and gives all that its layer has there. In a loop the buffer is a stack."""

    def __init__(self, buffer: str, new: mtf.Tensor, positions: mtf.Tensor, length: mtf.Dimension) -> None:
        batch, heads, _, features = new.shape.dims
        super().__init__([new, positions], [([batch, heads, length, features], new.dtype)])
        self._buffer = buffer

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self)
        with run.in_order():
            new, positions = (value_of(lowering, x) for x in self.inputs)
            written = run.buffers[self._buffer] = _written(
                run.buffers[self._buffer], new, positions, run.layer
            )
            run.previous = [written if run.layer is None else row(written, run.layer)]
        lowering.set_tensor_lowering(self.outputs[0], Slice(run.previous[0]))


class _Recall(Operation):
    def __init__(self, buffer: str, dims: Sequence[mtf.Dimension], mesh: mtf.Mesh) -> None:
        super().__init__([], [(dims, tf.float32)], mesh)
        self._buffer = buffer

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self)
        state = run.buffers[self._buffer]
        lowering.set_tensor_lowering(
            self.outputs[0], Slice(state if run.layer is None else row(state, run.layer))
        )


class _Remember(Operation):
    def __init__(self, buffer: str, state: mtf.Tensor, result: mtf.Tensor) -> None:
        super().__init__([state, result], [spec_of(result)])
        self._buffer = buffer

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self)
        state, result = (value_of(lowering, x) for x in self.inputs)
        if run.layer is not None:
            stack, index = run.buffers[self._buffer], run.layer[None]
            # Stages go back to the earlier stack, so there it must stay as it is.
            if current_mode() is JitMode.KERNELS and run.device.layout.parts("layers") == 1:
                with tf.control_dependencies([tf.identity(result)]):
                    state = tf.raw_ops.InplaceUpdate(x=stack, i=index, v=state[None])
            else:
                state = tf.tensor_scatter_nd_update(stack, index[None], state[None])
        run.buffers[self._buffer] = state
        lowering.set_tensor_lowering(self.outputs[0], Slice(result))


def _written(buffer: tf.Tensor, new: tf.Tensor, positions: tf.Tensor, layer: tf.Tensor | None) -> tf.Tensor:
    *_, batch, heads, length, features = buffer.shape
    positions = positions if layer is None else positions + layer * (batch * heads * length)
    firsts = np.arange(batch * heads, dtype=np.int32).reshape(batch, heads, 1) * length
    index = tf.reshape(tf.reshape(positions, [batch, 1, -1]) + firsts, [-1])
    flat, new = tf.reshape(buffer, [-1, features]), tf.reshape(new, [-1, features])
    # A CPU's scatter would copy the whole cache, which nothing else reads.
    if current_mode() is JitMode.KERNELS:
        flat = tf.raw_ops.InplaceUpdate(x=flat, i=index, v=new)
    elif current_gpu():
        flat = scatter_unique(flat, index, new, add=False)
    else:
        flat = tf.tensor_scatter_nd_update(flat, index[:, None], new)
    return tf.reshape(flat, buffer.shape)
