"""A user's branch of the block. It is built from parts that act on each token alone, under every layout."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpt_mesh import ops, plugins
from gpt_mesh.config.declare import of_kind
from gpt_mesh.errors import InputError
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model.layers import no_norm
from gpt_mesh.model.scope import Scope
from gpt_mesh.model.variants import STD
from gpt_mesh.ops.kernel import kernel

_element_wise: set[Any] = set()  # The code of the functions that have passed the trial.


def registered_branch(scope: Scope, x: mtf.Tensor, name: str) -> mtf.Tensor:
    plugin = plugins.find("branches", name)
    with plugin.blamed():
        y = plugin.function(Layer(scope), x)
    if not isinstance(y, mtf.Tensor) or y.shape != x.shape:
        raise plugin.fault(
            'must return a tensor as wide as its input, such as layer.dense("out", x, "n_embd")'
        )
    return y


class Layer:
    """What a branch is given to build with. A `size` is a number, "n_embd" or "n_inner"."""

    def __init__(self, scope: Scope) -> None:
        self._scope, self._names = scope, set[str]()

    def dense(
        self, name: str, x: mtf.Tensor, size: int | str, *, std: float = STD, bias: bool = False
    ) -> mtf.Tensor:
        scope, outputs = self._scope.child(self._claimed(name)), self._dimension(size)
        if x.shape[-1].name == outputs.name:  # A matrix cannot have one dimension twice.
            x = ops.rename(x, outputs.name, "inputs")
        weight = scope.matrix("weight", [x.shape[-1]], [outputs], float(std))
        shift = scope.vector("bias", [outputs], 0.0) if bias else None
        return ops.project(no_norm(scope, x), [ops.Projection(weight, shift)])[0]

    def vector(self, name: str, size: int | str, start: float = 0.0) -> mtf.Tensor:
        return self._scope.vector(self._claimed(name), [self._dimension(size)], float(start))

    def apply(self, function: Callable[..., tf.Tensor], *tensors: mtf.Tensor) -> mtf.Tensor:
        """An element-wise TensorFlow function, in float32."""
        dims = max(tensors, key=lambda x: x.shape.ndims).shape.dims
        if any(x.shape[-1] != dims[-1] for x in tensors):
            raise InputError("apply: its tensors differ in size. Make all of them with the same `size`.")
        _check_element_wise(function, len(tensors))
        return kernel(function, *tensors, dims=dims, dtype=self._scope.dtype)

    def _claimed(self, name: str) -> str:
        if not (isinstance(name, str) and name.isidentifier()) or name in self._names:
            raise InputError(f"{name!r:.40} cannot name a parameter. Give each a word of its own.")
        self._names.add(name)
        return name

    def _dimension(self, size: int | str) -> mtf.Dimension:
        """The model's own two are split as the layout says, and any other is whole on each device."""
        own = {"n_embd": self._scope.dims.embd, "n_inner": self._scope.dims.intermediate}
        if size in own:
            return own[str(size)]
        if isinstance(size, str) or of_kind("size", size, int) < 1:
            raise InputError(f'size: must be "n_embd", "n_inner" or at least 1, not {size!r:.40}.')
        return mtf.Dimension("width", int(size))


def _check_element_wise(function: Callable[..., tf.Tensor], count: int) -> None:
    """A device holds only some elements, so any other function would give other numbers for each layout."""
    if (
        code := (getattr(function, "__code__", None), getattr(function, "__qualname__", function))
    ) in _element_wise:
        return
    inputs = np.random.default_rng(0).random((count, 3, 4, 5), np.float32)
    traced = tf.function(lambda *xs: function(*map(tf.convert_to_tensor, xs)), autograph=False)
    with tf.init_scope():
        whole, part = (np.asarray(traced(*xs)) for xs in (inputs, inputs[:, 1:, 1:, 1:]))
    if whole.shape != inputs.shape[1:] or not np.allclose(
        whole[1:, 1:, 1:], part, 1e-4, 1e-6, equal_nan=True
    ):
        raise InputError("apply: its function must treat each element alone, and draw nothing at random.")
    _element_wise.add(code)
