"""Functions that programs share, traced once for each shape. Only the latest are kept, however many models come."""

import gc
import sys
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpt_mesh.mesh.shim import drop_compiled_kernels, drop_eager_kernels, tf

MOST_TRACES = 320  # A model that trains and samples has about 70.

_traces: dict[Hashable, Callable[..., Any]] = {}
_forgotten = 0  # Traces whose kernels TensorFlow still holds.


def shared(function: Callable[..., Any], jit_compile: bool = False) -> Callable[..., Any]:
    """Like `tf.function`, which would keep the graph of each shape for ever."""

    def call(*args: Any, **kwargs: Any) -> Any:
        global _forgotten
        # TensorFlow still tells apart the calls that this key does not.
        tensors = filter(tf.is_tensor, tf.nest.flatten((args, kwargs)))
        key = function, jit_compile, tuple((str(x.shape), x.dtype) for x in tensors)
        traced = _traces.pop(key, None) or tf.function(function, jit_compile=jit_compile, autograph=False)
        _traces[key] = traced
        for old in list(_traces)[:-MOST_TRACES]:
            _traces.pop(old, None)
            _forgotten += 1
        return traced(*args, **kwargs)

    return call


def release_kernels() -> None:
    """Frees the CPU's kernels once many traces are forgotten. Those that are still needed load again from disk."""
    global _forgotten
    if _forgotten >= MOST_TRACES // 4 and _is_alone():
        _forgotten = 0
        gc.collect()  # Graphs are cycles.
        drop_eager_kernels()
        drop_compiled_kernels(device.name for device in tf.config.list_logical_devices("CPU"))


def _is_alone() -> bool:
    """Whether no other thread could be running a kernel: each is a pool's worker that waits for work."""
    pool = sys.modules[ThreadPoolExecutor.__module__].__file__
    return all(
        thread == threading.get_ident()
        or (frame.f_code.co_filename, frame.f_code.co_name) == (pool, "_worker")
        for thread, frame in sys._current_frames().items()
    )
