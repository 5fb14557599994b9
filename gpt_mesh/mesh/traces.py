"""Functions that programs share, traced once for each shape. Only the latest are kept, however many models come."""

import gc
from collections.abc import Callable, Hashable
from typing import Any

from gpt_mesh.mesh.shim import drop_compiled_kernels, drop_eager_kernels, is_only_busy_thread, tf

MOST_TRACES = 320  # A model that trains and samples has about 70.

_traces: dict[Hashable, Callable[..., Any]] = {}
_forgotten = 0  # Traces whose kernels TensorFlow still holds.


def shared(function: Callable[..., Any], jit_compile: bool = False) -> Callable[..., Any]:
    """Like `tf.function`, which would keep the graph of each shape for ever."""

    def call(*args: Any, **kwargs: Any) -> Any:
        global _forgotten
        # TensorFlow still tells apart the calls that this key does not.
        key = function, jit_compile, tuple(map(_trace_type, tf.nest.flatten((args, kwargs))))
        traced = _traces.pop(key, None) or tf.function(function, jit_compile=jit_compile, autograph=False)
        _traces[key] = traced
        for old in list(_traces)[:-MOST_TRACES]:
            _traces.pop(old, None)
            _forgotten += 1
        return traced(*args, **kwargs)

    return call


def _trace_type(x: Any) -> Hashable:
    if tf.is_tensor(x):
        return str(x.shape), x.dtype
    return x if isinstance(x, Hashable) else None


def release_kernels() -> None:
    """Frees the CPU's kernels once many traces are forgotten. Those that are still needed load again from disk."""
    global _forgotten
    if _forgotten >= MOST_TRACES // 4 and is_only_busy_thread():
        _forgotten = 0
        gc.collect()  # Graphs are cycles.
        drop_eager_kernels()
        drop_compiled_kernels(device.name for device in tf.config.list_logical_devices("CPU"))
