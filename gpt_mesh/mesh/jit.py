"""The devices that a program is built for, and how much of it XLA compiles there."""

import contextlib
import contextvars
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpt_mesh.mesh import traces
from gpt_mesh.mesh.shim import is_compiling, tf, xla_ops


class JitMode(enum.Enum):
    """How much of a program XLA compiles."""

    KERNELS = "cpu"  # Only `fused` functions: XLA's CPU matmuls are several times slower than oneDNN's.
    WHOLE = "xla"  # All, with XLA's own collectives: whatever PJRT launches.
    OFF = "pluggable"  # Nothing, since a pluggable device need not have XLA.


@dataclass(frozen=True)
class Gpu:
    """The GPUs that a program is for."""

    generations: frozenset[int]  # Their major compute capabilities.
    deterministic: bool = True  # Whether only kernels whose bits repeat may be used.
    device: Any = None  # One of PJRT's in this process; None if the program is only planned or compiled.


# Up to this many elements, a few plain ops are quicker than starting one compiled kernel.
PLAIN_ELEMENTS = 1 << 14
_LIGHT = 4  # Times as many, where there are only two or three ops.

_target: contextvars.ContextVar[tuple[JitMode, Gpu | None]] = contextvars.ContextVar(
    "target", default=(JitMode.KERNELS, None)
)


def current_mode() -> JitMode:
    return _target.get()[0]


def current_gpu() -> Gpu | None:
    return _target.get()[1]


@contextlib.contextmanager
def targeting(jit_mode: JitMode, gpu: Gpu | None = None) -> Iterator[None]:
    """Graphs that are built or costed inside choose their operations for these devices."""
    token = _target.set((jit_mode, gpu))
    try:
        yield
    finally:
        _target.reset(token)


def makes_kernels() -> bool:
    """Whether what is traced now runs as plain ops, among which a `fused` function is a kernel of its own."""
    return current_mode() is JitMode.KERNELS and not is_compiling()


def is_worth_compiling(elements: int) -> bool:
    """Whether even the lightest work on a tensor of this size gains from a kernel."""
    return elements > _LIGHT * PLAIN_ELEMENTS


def fused(function: Callable[..., Any], threshold: int = 1) -> Callable[..., Any]:
    """Makes a function without matmuls or collectives one kernel, traced and compiled once per shape.

    On tensors of up to `threshold` times `PLAIN_ELEMENTS` it stays plain ops.
    """
    kernel, plain = (traces.shared(function, jit) for jit in (True, False))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not makes_kernels():
            return function(*args, **kwargs)
        tensors = filter(tf.is_tensor, tf.nest.flatten((args, kwargs)))
        return (plain if all(_is_small(x, threshold) for x in tensors) else kernel)(*args, **kwargs)

    return call


def always_fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """`fused` at any size: for a function that loops, or whose last bits must not depend on the size of a slice."""
    return fused(function, threshold=0)


def lightly_fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """`fused` only on larger tensors, since a function of two or three ops gains less from it."""
    return fused(function, threshold=_LIGHT)


def _is_small(x: tf.Tensor, threshold: int) -> bool:
    # In 16 bits, plain ops would need casts too.
    threshold = min(threshold, 1) if x.dtype.size == 2 else threshold
    return x.shape.is_fully_defined() and x.shape.num_elements() <= threshold * PLAIN_ELEMENTS


def loop(condition: Callable[..., Any], body: Callable[..., Any], state: Any) -> Any:
    """A while loop, one pass at a time so that collectives meet in order and memory does not pile up."""
    return tf.while_loop(condition, body, state, parallel_iterations=1)


def when(condition: tf.Tensor, body: Callable[[Any], Any], state: Any) -> Any:
    """`body(state)` or `state`. It is a loop of at most one pass, since XLA updates a loop's state in place."""
    return loop(lambda is_due, _: is_due, lambda _, state: (False, body(state)), (condition, state))[1]


def after(tensors: Sequence[tf.Tensor]) -> tf.Operation:
    """A point in the program at which `tensors` are ready."""
    with tf.control_dependencies(tensors):
        return tf.no_op()


def barrier(tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """The same values, stored. XLA can neither move nor merge computations across this point."""
    if current_mode() is JitMode.WHOLE or (current_mode() is JitMode.KERNELS and is_compiling()):
        return xla_ops.xla_optimization_barrier(list(tensors))
    return list(tensors)
