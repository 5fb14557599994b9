"""Element-wise and row-wise functions as single kernels, each with a kernel for its gradient.

Inputs broadcast by dimension name, and arithmetic is float32 whatever their type. A gradient
recomputes the function from its inputs, which costs less than storing what lies between.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import current_gpu, fused, lightly_fused
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.gpu_kernels import apart_from
from gpt_mesh.ops.operation import Cost, Operation, spec_of
from gpt_mesh.ops.rename import Rename


@dataclass(frozen=True)
class Formula:
    function: Callable[..., tf.Tensor]
    arguments: tuple["int | Formula", ...]  # A number stands for that input of the kernel.
    constants: tuple[tuple[str, Any], ...]
    affine: bool  # Its gradient does not depend on its floating-point arguments.

    def __call__(self, inputs: Sequence[tf.Tensor], **extra: Any) -> tf.Tensor:
        arguments = [inputs[item] if isinstance(item, int) else item(inputs) for item in self.arguments]
        return self.function(*arguments, **dict(self.constants), **extra)

    @property
    def is_light(self) -> bool:
        inner = (x.is_light for x in self.arguments if isinstance(x, Formula))
        return self.function in (tf.add, tf.identity) and all(inner)

    def shifted(self, by: int) -> "Formula":
        return replace(
            self, arguments=tuple(x + by if isinstance(x, int) else x.shifted(by) for x in self.arguments)
        )


@dataclass(frozen=True)
class _Signature:
    """All that a kernel's code depends on, so that layers share one trace and one compilation."""

    formula: Formula
    orders: tuple[tuple[int | None, ...], ...]  # For each input, its position of each output dimension.
    dtype: tf.DType
    row_size: int | None


def kernel(
    function: Callable[..., tf.Tensor],
    *inputs: mtf.Tensor,
    dims: Sequence[mtf.Dimension] | None = None,
    dtype: tf.DType | None = None,
    affine: bool = False,
    inline: bool = False,
    row_wise: bool = False,
    **constants: Any,
) -> mtf.Tensor:
    """`function(*inputs, **constants)`, with the first input's dimensions and type unless they are given.

    An `inline` result is computed inside the kernels that use it, and never stored for them.
    A `row_wise` function also gets `mean`, which averages the last dimension even where it is split.
    """
    leaves: list[mtf.Tensor] = []
    arguments: list[int | Formula] = []
    for x in inputs:
        if isinstance(x.operation, _Kernel) and x.operation.inline:
            inner = x.operation.signature.formula
            arguments.append(inner.shifted(len(leaves)))
            leaves += x.operation.inputs
            affine = affine and inner.affine
        else:
            arguments.append(len(leaves))
            leaves.append(x)
    formula = Formula(function, tuple(arguments), tuple(constants.items()), affine)
    dims = list(dims or inputs[0].shape.dims)
    orders = tuple(
        tuple(x.shape.dims.index(dim) if dim in x.shape.dims else None for dim in dims) for x in leaves
    )
    signature = _Signature(formula, orders, dtype or inputs[0].dtype, dims[-1].size if row_wise else None)
    return _Kernel(signature, leaves, dims, inline).outputs[0]


def recomputed(x: mtf.Tensor) -> mtf.Tensor:
    """`x`, or the same computed again for the backward pass.

    That saves memory under `selective_recompute`. In a GPU's loop it also saves time: two copies, through a stack.
    """
    op = x.operation
    is_wanted = isinstance(op, Operation) and (
        x.mesh.options.selective_recompute or (current_gpu() and op.in_loop)
    )
    return op.again or x if is_wanted else x


class _Kernel(Operation):
    def __init__(
        self, signature: _Signature, inputs: list[mtf.Tensor], dims: list[mtf.Dimension], inline: bool
    ) -> None:
        super().__init__(inputs, [(dims, signature.dtype)])
        self.signature, self.inline = signature, inline

    @functools.cached_property
    def again(self) -> mtf.Tensor:
        # A loop would keep a tensor once under each of its names.
        inputs = [x.operation.again if isinstance(x.operation, Rename) else x for x in self.inputs]
        return _Kernel(self.signature, inputs, self.outputs[0].shape.dims, inline=False).outputs[0]

    @property
    def fusion_key(self) -> Hashable:
        return self.signature

    def row_axes(self, layout: Layout) -> Axes:
        return layout.axes_of(self.outputs[0].shape[-1].name) if self.signature.row_size else ()

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        if axes := self.row_axes(device.layout):
            return [_forward(self.signature, _summing(device, axes), *slices)]
        return [_compiled(_forward, self.signature)(*slices)]

    def cost(self, layout: Layout) -> Cost:
        return Cost(collectives=2 * bool(self.row_axes(layout)))

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[mtf.Tensor | None]:
        dy = grad_ys[0]
        # A plain sum passes its gradient through, so the residual stream's is never copied.
        root = self.signature.formula
        passed = [i for i in root.arguments if isinstance(i, int) and root.function is tf.add]
        passed = [i for i in passed if spec_of(self.inputs[i]) == spec_of(dy)]
        wanted = [i for i, x in enumerate(self.inputs) if x.dtype.is_floating and i not in passed]
        gradients = dict(zip(wanted, _KernelGradient(self, dy, wanted).outputs, strict=True))
        return [dy if i in passed else gradients.get(i) for i in range(len(self.inputs))]


class _KernelGradient(Operation):
    def __init__(self, forward: _Kernel, dy: mtf.Tensor, wanted: list[int]) -> None:
        affine = forward.signature.formula.affine
        self._given = [i for i, x in enumerate(forward.inputs) if not (affine and x.dtype.is_floating)]
        super().__init__(
            [dy, *(forward.inputs[i] for i in self._given)], [spec_of(forward.inputs[i]) for i in wanted]
        )
        self._forward, self._wanted = forward, tuple(wanted)

    def compute(self, device: Device, *slices: tf.Tensor) -> list[tf.Tensor]:
        if current_gpu() and not self._forward.signature.formula.affine:
            slices = tuple(apart_from(self._forward, slices))
        dy, given = slices[0], dict(zip(self._given, slices[1:], strict=True))
        layout, signature = device.layout, self._forward.signature
        specs = tuple(
            (tuple(dim.size // layout.parts(dim.name) for dim in x.shape.dims), x.dtype)
            for x in self._forward.inputs
        )
        if axes := self._forward.row_axes(layout):
            return _backward((signature, specs, self._wanted), _summing(device, axes), dy, given)
        return _compiled(_backward, (signature, specs, self._wanted))(dy, given)

    def cost(self, layout: Layout) -> Cost:
        return Cost(collectives=4 * bool(self._forward.row_axes(layout)))


@functools.cache
def _compiled(direction: Callable[..., Any], description: Any) -> Callable[..., Any]:
    def run(*tensors: Any) -> Any:
        return direction(description, lambda x: x, *tensors)

    signature = description if direction is _forward else description[0]
    name = getattr(signature.formula.function, "__name__", "kernel")
    run.__name__ = name.strip("<>") + direction.__name__  # For profiles.
    return (lightly_fused if signature.formula.is_light else fused)(run)


def _forward(signature: _Signature, across: Callable, *slices: tf.Tensor) -> tf.Tensor:
    inputs = []
    for x, order in zip(slices, signature.orders, strict=True):
        shape = [1 if position is None else x.shape[position] for position in order]
        x = tf.cast(x, tf.float32) if x.dtype.is_floating else x
        permutation = [position for position in order if position is not None]
        x = x if permutation == sorted(permutation) else tf.transpose(x, permutation)
        inputs.append(x if x.shape == shape else tf.reshape(x, shape))

    def mean(x: tf.Tensor) -> tf.Tensor:
        return across(tf.reduce_sum(x, -1, keepdims=True)) / signature.row_size

    return tf.cast(
        signature.formula(inputs, **({"mean": mean} if signature.row_size else {})), signature.dtype
    )


def _backward(
    description: Any, across: Callable, dy: tf.Tensor, given: dict[int, tf.Tensor]
) -> list[tf.Tensor]:
    signature, specs, wanted = description
    # Each gets its own node, so that a tensor that is passed twice gets two gradients.
    slices = [tf.identity(given[i]) if i in given else tf.zeros(*spec) for i, spec in enumerate(specs)]
    y = _forward(signature, across, *slices)
    return tf.gradients(y, [slices[i] for i in wanted], dy, unconnected_gradients="zero")


def _summing(device: Device, axes: Axes) -> Callable[[tf.Tensor], tf.Tensor]:
    @tf.custom_gradient
    def across(x: tf.Tensor) -> Any:
        return device.sum(x, axes), lambda dy: device.sum(dy, axes)

    return across
