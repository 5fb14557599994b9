"""Importing TensorFlow: quietly, and with the settings that it reads only once."""

import contextlib
import ctypes
import faulthandler
import functools
import gc
import os
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from gpt_mesh.host import compile_cache, environment

# TensorFlow imports these if it finds them, for parts of it that we never use. They cost seconds and 250 MB.
_UNUSED = ("keras.src.optimizers", "jax", "pandas", "scipy", "h5py")
_owns_process = False


def own_process() -> None:
    """Promises that nobody else's code uses TensorFlow in this process."""
    global _owns_process
    _owns_process = True


def owns_process() -> bool:
    return _owns_process


def run_ops_in_turn() -> None:
    """Runs one op at a time, which is faster where each op has all cores. Call it before TensorFlow starts."""
    if _owns_process and os.environ.get("TF_NUM_INTRAOP_THREADS") != "1":
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", "1")


@functools.cache
def cpu_flags() -> frozenset[str]:
    """The instruction sets that Linux lists for this CPU; empty on other systems."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith(("flags", "Features")):
                return frozenset(line.partition(":")[2].split())
    return frozenset()


def has_native_bfloat16() -> bool:
    return has_amx() or _onednn_has("avx512_bf16")


def has_amx() -> bool:
    """Whether bfloat16 matmuls run on Intel's matrix units, which favour other shapes than vector units do."""
    return _onednn_has("amx_bf16")


def _onednn_has(flag: str) -> bool:
    return flag in cpu_flags() and os.environ.get("TF_ENABLE_ONEDNN_OPTS") != "0"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def last_level_cache() -> int:
    """The bytes of the largest cache that a core has, as Linux lists it; 0 on other systems."""
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return max((int(size.read_text().strip().removesuffix("K")) << 10 for size in sizes), default=0)


def host_memory() -> int:
    """Bytes of memory, or the container's limit if that is less."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=sys.maxsize)


def ops_side_by_side() -> int:
    """How many ops must run at once to keep all cores busy."""
    return cores() if os.environ.get("TF_NUM_INTRAOP_THREADS") == "1" else 1


def finished(result: Any) -> Future:
    """A future that has its result already."""
    future: Future = Future()
    future.set_result(result)
    return future


@contextlib.contextmanager
def muted_stderr() -> Iterator[None]:
    """Holds back what native code writes to stderr, and shows it only if the block fails."""
    if os.environ.get("TF_CPP_MIN_LOG_LEVEL") in ("0", "1"):
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as held:
        original = os.dup(2)
        os.dup2(held.fileno(), 2)
        reports_crashes = not faulthandler.is_enabled()  # A crash in the block must still reach stderr.
        if reports_crashes:
            faulthandler.enable(original)
        try:
            yield
        except BaseException:
            held.seek(0)
            os.write(original, held.read())
            raise
        finally:
            if reports_crashes:
                faulthandler.disable()
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)


def mute_cpp_stdout() -> None:
    """Marks C++'s `std::cout` as broken, after which it writes nothing. Python's output goes on."""
    if sys.platform == "linux":
        library = ctypes.CDLL("libstdc++.so.6")
        state = ctypes.byref(ctypes.c_char.in_dll(library, "_ZSt4cout"), ctypes.sizeof(ctypes.c_void_p))
        library["_ZNSt9basic_iosIcSt11char_traitsIcEE5clearESt12_Ios_Iostate"](state, 1)  # basic_ios::clear


@contextlib.contextmanager
def paused_collector() -> Iterator[None]:
    """Pauses garbage collection, which would keep visiting the millions of objects that importing and tracing make."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Makes the import of TensorFlow, or of a library on top of it, as light as this process allows."""
    hidden: dict[str, Any] = {name: None for name in _UNUSED if _owns_process and name not in sys.modules}
    sys.modules.update(hidden)
    try:
        with paused_collector():
            yield
            if _owns_process:
                gc.freeze()
    finally:
        for name in hidden:
            del sys.modules[name]


@functools.cache
def tensorflow() -> Any:
    """The `tensorflow` module. The first call takes seconds, so make it as late as possible."""
    environment.prepare()
    compile_cache.enable(cpu_flags())
    with muted_stderr(), importing():
        import tensorflow as tf
    if os.environ["TF_CPP_MIN_LOG_LEVEL"] == "3":
        tf.get_logger().setLevel("ERROR")
    return tf
