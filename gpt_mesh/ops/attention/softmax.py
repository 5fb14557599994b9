"""Softmax attention as an operation on a mesh.

Devices that hold different keys of the same queries combine their results through each query's log-sum-exp.
"""

from collections.abc import Hashable, Mapping
from typing import Any

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import JitMode, current_mode
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.attention import blockwise, cudnn
from gpt_mesh.ops.attention.blockwise import CPU_BLOCK, NEVER, AttentionOptions, Blocks
from gpt_mesh.ops.operation import Cost, Operation, slice_bytes, slice_size, spec_of, sum_traffic
from gpt_mesh.ops.rename import rename


def softmax_attention(
    q: mtf.Tensor,
    k: mtf.Tensor,
    v: mtf.Tensor,
    positions: mtf.Tensor,
    *,
    scale: float,
    in_order: bool,
    causal: bool = True,
    softcap: float | None = None,
    window: int | None = None,
    bounds: Mapping[str, mtf.Tensor] | None = None,
    learned: tuple[mtf.Tensor, mtf.Tensor] | None = None,
    dropout: tuple[float, mtf.Tensor, mtf.Tensor] | None = None,
) -> mtf.Tensor:
    """q is [batch, heads, group, sequence, features]; k and v are [batch, heads, memory_length, features].

    A query sees the keys up to its position that `bounds` allow, as in `Tokens`, at most `window` of
    them, and all `learned` ones [heads, slots, features]. `in_order` promises that query i is at
    position i, which lets masked blocks be skipped. `dropout` is the rate, the key and the global rows.

    Unless it is `causal`, it also sees the later keys that have the same start, at most `window` of them.
    """
    tensors = {"q": q, "k": k, "v": v, "positions": positions, **(bounds or {})}
    if "starts" in tensors and not causal:
        tensors["key_starts"] = rename(tensors["starts"], "sequence", "memory_length")
    if learned:
        tensors["learned_k"], tensors["learned_v"] = learned
    if dropout:
        _, tensors["key"], tensors["sequence_ids"] = dropout
    return _Attention(
        tensors, AttentionOptions(scale, window, dropout[0] if dropout else 0.0, in_order, softcap, causal)
    ).outputs[0]


class _Attention(Operation):
    saved: cudnn.Residuals  # By the latest lowering, for its gradient.

    def __init__(self, tensors: dict[str, mtf.Tensor], options: AttentionOptions) -> None:
        q = tensors["q"]
        super().__init__(list(tensors.values()), [spec_of(q), (q.shape.dims[:-1], tf.float32)])
        self.tensors, self.options = tensors, options
        self._sequence, self._memory = q.shape[3], tensors["k"].shape[2]
        self.slots = tensors["learned_k"].shape[1].size if "learned_k" in tensors else 0

    @property
    def fusion_key(self) -> Hashable:
        return self.options, tuple(self.tensors)

    def summed_over(self, layout: Layout, output: mtf.Tensor) -> Axes:
        return ()

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        if self.uses_cudnn(device.layout):
            given = dict(zip(self.tensors, slices, strict=True))
            results, self.saved = cudnn.forward(self.options, slices[0], slices[1], slices[2], given)
            return results
        out, log_sum = blockwise.forward(
            self.options, self.blocks(device.layout), *self.operands(device, slices)
        )
        if axes := device.layout.axes_of(self._memory.name):
            top = device.max(log_sum, axes)
            share = tf.exp(log_sum - top)[..., None]
            both = device.sum(tf.concat([tf.cast(out, tf.float32) * share, share], -1), axes)
            out, log_sum = (
                tf.cast(both[..., :-1] / both[..., -1:], out.dtype),
                top + tf.math.log(both[..., -1]),
            )
        return [out, log_sum]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        gradients = iter(_AttentionGradient(self, grad_ys[0]).outputs)
        return [next(gradients) if x.dtype.is_floating else None for x in self.inputs]

    def is_aligned(self, layout: Layout) -> bool:
        """Whether each device's query i and key i are at position i."""
        return self.options.in_order and not layout.axes_of(self._sequence.name, self._memory.name)

    def uses_cudnn(self, layout: Layout) -> bool:
        q = self.tensors["q"]
        shape = tuple(slice_size(layout, [dim]) for dim in q.shape.dims)
        return (
            not (self.slots or self.options.rate)
            and self.is_aligned(layout)
            and self._sequence.size == self._memory.size
            and cudnn.usable(self.options, shape, q.dtype, "starts" in self.tensors)
        )

    def operands(
        self, device: Device, slices: Any
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, dict[str, tf.Tensor]]:
        """q, k and v, the learned keys first, and the coordinates that masks and dropout depend on."""
        given = dict(zip(self.tensors, slices, strict=True))
        q, k, v = given["q"], given["k"], given["v"]
        where = {name: x for name, x in given.items() if not x.dtype.is_floating}
        where["keys"] = device.coordinates(self._memory)
        if self.options.rate:
            where["heads"] = device.coordinates(self.tensors["q"].shape[1])
        if self.slots:
            k, v = (
                tf.concat([tf.broadcast_to(given[name], [x.shape[0], *given[name].shape]), x], 2)
                for name, x in (("learned_k", k), ("learned_v", v))
            )
            # Among devices that split the keys, only the first counts the learned ones.
            is_first = tf.equal(device.index(device.layout.axes_of(self._memory.name)), 0)
            where["keys"] = tf.concat([tf.where(is_first, tf.range(-self.slots, 0), NEVER), where["keys"]], 0)
            if "key_starts" in where:
                where["key_starts"] = tf.pad(where["key_starts"], [(0, 0), (self.slots, 0)])
        return q, k, v, where

    def blocks(self, layout: Layout, size: int | None = None) -> Blocks:
        queries, keys = slice_size(layout, [self._sequence]), slice_size(layout, [self._memory])
        return blockwise.blocks_of(self.options, queries, keys, self.slots, self.is_aligned(layout), size)

    def cost(self, layout: Layout, matmuls: int = 2) -> Cost:
        q = self.tensors["q"]
        fused = self.uses_cudnn(layout)  # Its tiles are about as small as a CPU's blocks.
        blocks = self.blocks(layout, CPU_BLOCK if fused else None)
        areas = [(stop - start) * (last - first) for start, stop, first, last in blocks]
        rows, parts = slice_size(layout, q.shape.dims[:3]), layout.parts(self._memory.name)
        if fused:  # It stores no scores, but sums the queries' gradient in float32.
            mask = ("starts" in self.tensors) * slice_size(layout, [q.shape[0], self._sequence, self._memory])
            workspace = q.dtype.size * mask + 4 * slice_size(layout, q.shape.dims) * (matmuls > 2)
            return Cost(flops=2 * matmuls * rows * sum(areas) * q.shape[-1].size, workspace=workspace)
        # For each score. A CPU's kernels also store a float32 temporary.
        held = (
            matmuls * q.dtype.size + 4
            if current_mode() is JitMode.KERNELS
            else min(matmuls, 4) * q.dtype.size
        )
        combines = matmuls == 2 and parts > 1
        return Cost(
            flops=2 * matmuls * rows * sum(areas) * q.shape[-1].size,
            workspace=rows * max(areas) * held,
            touched=rows * sum(areas) * 2 * (matmuls * q.dtype.size + 4),
            traffic=sum_traffic(slice_bytes(layout, q), parts) * combines,
            collectives=2 * combines,
        )


class _AttentionGradient(Operation):
    def __init__(self, forward: _Attention, dy: mtf.Tensor) -> None:
        specs = [spec_of(x) for x in forward.inputs if x.dtype.is_floating]
        super().__init__([dy, *forward.outputs, *forward.inputs], specs)
        self._forward = forward

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        forward, slots = self._forward, self._forward.slots
        if forward.uses_cudnn(device.layout):
            saved = forward.saved
            if saved.out.graph is not slices[0].graph:  # The forward pass was another loop.
                given = dict(zip(forward.tensors, slices[3:], strict=True))
                saved = cudnn.Residuals.of(
                    forward.options, given["q"], given["k"], given["v"], given, *slices[1:3]
                )
            return cudnn.backward(forward.options, saved, slices[0])
        dq, dk, dv = blockwise.backward(
            forward.options, forward.blocks(device.layout), *forward.operands(device, slices[3:]), *slices[:3]
        )
        if not slots:
            return [dq, dk, dv]
        return [
            dq,
            dk[:, :, slots:],
            dv[:, :, slots:],
            *(tf.reduce_sum(x[:, :, :slots], 0) for x in (dk, dv)),
        ]

    def cost(self, layout: Layout) -> Cost:
        return self._forward.cost(layout, matmuls=5)
