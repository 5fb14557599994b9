"""How much of a program XLA compiles. Apart from their collectives, this is all that back ends differ in."""

import contextlib
import contextvars
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

from gpt_mesh.mesh.shim import tf, xla_ops


class Form(enum.Enum):
    KERNELS = "cpu"  # Only `fused` functions: XLA's CPU matmuls are several times slower than oneDNN's.
    STRETCHES = "gpu"  # All between collectives, which XLA would lower to the wrong groups.
    WHOLE = "xla"  # All, with XLA's own collectives: a TPU, or a single GPU.
    NOTHING = "plug-in"  # A plug-in device need not have XLA.


# Up to this many elements, a few plain ops are quicker than starting one compiled kernel.
PLAIN_ELEMENTS = 1 << 14

_form = contextvars.ContextVar("form", default=Form.KERNELS)


def current_form() -> Form:
    return _form.get()


@contextlib.contextmanager
def tracing(form: Form) -> Iterator[None]:
    token = _form.set(form)
    try:
        with compiled(True):
            yield
    finally:
        _form.reset(token)


def compiled(enabled: bool) -> contextlib.AbstractContextManager:
    """Marks the ops made inside for XLA, or keeps them from it, where that is decided op by op."""
    if current_form() is Form.STRETCHES:
        return tf.xla.experimental.jit_scope(compile_ops=enabled)
    return contextlib.nullcontext()


def fused(function: Callable[..., Any], always: bool = False) -> Callable[..., Any]:
    """Makes a function without matmuls or collectives one kernel, traced and compiled once per shape."""
    kernel, plain = (tf.function(function, jit_compile=jit, autograph=False) for jit in (True, False))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if current_form() is not Form.KERNELS:
            return function(*args, **kwargs)
        sizes = [x.shape.num_elements() for x in tf.nest.flatten((args, kwargs)) if tf.is_tensor(x)]
        is_small = all(size is not None and size <= PLAIN_ELEMENTS for size in sizes)
        return (plain if is_small and not always else kernel)(*args, **kwargs)

    return call


def always_fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that loops, or whose last bits must not depend on the size of a slice."""
    return fused(function, always=True)


def loop(condition: Callable[..., Any], body: Callable[..., Any], state: Any) -> Any:
    """A while loop, one pass at a time so that collectives meet in order and memory does not pile up."""

    def step(*values: Any) -> Any:
        with compiled(True):
            return body(*values)

    with compiled(False):
        return tf.while_loop(condition, step, state, parallel_iterations=1)


def opaque(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """The same values, hidden from XLA, which would otherwise merge a recomputation with the original."""
    if current_form() in (Form.WHOLE, Form.STRETCHES):
        return xla_ops.xla_optimization_barrier(tensors)
    return tensors
