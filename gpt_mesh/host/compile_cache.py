"""Keeping XLA's compiled programs on disk, so that a restarted run need not compile them again."""

import contextlib
import functools
import hashlib
import importlib.metadata
import os
import platform
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path

from gpt_mesh.host import accelerators, environment

FLAG = "--tf_xla_persistent_cache_directory"
MOST_BYTES = 2 << 30
_PJRT = "pjrt-1"  # With the version of its files.
_cpu_flags: list[str] = []


def cache_root() -> str:
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("GPT_MESH_CACHE") or os.path.join(home, "gpt-mesh")


def programs_folder() -> Path:
    return Path(cache_root(), "xla").absolute()


def enable(cpu_flags: Iterable[str]) -> None:
    """Turns on TensorFlow's cache, before its import. A doubtful folder is not used, since a failed write is fatal."""
    _cpu_flags[:] = sorted(cpu_flags)
    if FLAG in os.environ.get("TF_XLA_FLAGS", ""):
        return
    # One folder for each kind of machine: they may share a home folder, and TensorFlow's key is the HLO alone.
    machine = platform.machine(), _cpu_flags
    compiler = environment.tensorflow_builds(), os.environ.get("XLA_FLAGS")
    folder = programs_folder() / hashlib.sha256(repr((machine, compiler)).encode()).hexdigest()[:16]
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        _prune(folder.parent)
        if (
            os.access(folder, os.W_OK)
            and shutil.disk_usage(folder).free > MOST_BYTES
            and "'" not in str(folder)
        ):
            environment.add_flags("TF_XLA_FLAGS", f"{FLAG}='{folder}'")


class CachedProgram:
    """A program that PJRT has compiled. Its file is the SHA-256 of the program, and then the program."""

    def __init__(self, *key: object) -> None:
        name = hashlib.sha256(repr((key, _compilers())).encode()).hexdigest()[:32]
        self._path = programs_folder() / _PJRT / f"{name}.pb"

    def read(self) -> bytes | None:
        with contextlib.suppress(OSError):
            content = b"" if _is_off() else self._path.read_bytes()
            if hashlib.sha256(content[32:]).digest() == content[:32]:
                return content[32:]
        return None

    def write(self, serialize: Callable[[], bytes]) -> None:
        if _is_off():
            return
        with contextlib.suppress(OSError):  # Without a cache the next start is slower, and no less right.
            self._path.parent.mkdir(parents=True, exist_ok=True)
            program = serialize()
            self._path.write_bytes(hashlib.sha256(program).digest() + program)


def tuning_flags() -> dict[str, str]:
    """Has XLA keep the kernels that it found fastest, so that another program with the same matmul gets the same."""
    folder = programs_folder() / f"tuning-{hashlib.sha256(_compilers().encode()).hexdigest()[:16]}"
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    is_usable = os.access(folder, os.W_OK) and not _is_off()
    return {"xla_gpu_per_fusion_autotune_cache_dir": str(folder)} if is_usable else {}


def _is_off() -> bool:
    return f"{FLAG}=" in os.environ.get("TF_XLA_FLAGS", "").split()


@functools.cache
def _compilers() -> str:
    """All that a program's code depends on, beside itself and its devices."""
    found = ((one.name or "", one.version) for one in importlib.metadata.distributions())
    packages = sorted(one for one in found if one[0].startswith(("jax", "nvidia", "libtpu")))
    flags = [os.environ.get(name) for name in ("XLA_FLAGS", "LIBTPU_INIT_ARGS")]
    return repr((packages, accelerators.driver_version(), flags, platform.machine(), _cpu_flags))


def _prune(root: Path) -> None:
    """Keeps the most recently used programs, and none that a power cut left empty."""
    entries = sorted(
        ((path.stat(), path) for path in root.glob("*/*.pb")), key=lambda entry: -entry[0].st_atime
    )
    total = 0
    for status, path in entries:
        total += status.st_size
        if total > MOST_BYTES or not status.st_size:
            path.unlink(missing_ok=True)
