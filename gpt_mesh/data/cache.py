"""What is worked out once from a user's files, kept outside their folder, which may be read-only."""

import contextlib
import hashlib
import io
import os
import time
import zipfile
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from gpt_mesh import files
from gpt_mesh.documents.inputs import TFDS, Input
from gpt_mesh.documents.tfds import tfds_identity
from gpt_mesh.host.compile_cache import cache_root

# Part of every key. Raise it when what is cached changes its meaning.
_VERSION = 3
_CLOCK_TICK_NS = 20_000_000


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="surrogateescape")).hexdigest()[:32]


def identity(source: Input) -> str:
    """Changes when a source does, without reading it.

    A tool can put back a file's time of modification, but not the time at which its inode changed.
    """
    if source.path.startswith(TFDS):
        return source.identity + tfds_identity(source.path)
    if source.size is None or files.is_url(source.path):
        return source.identity
    changed = os.stat(source.path).st_ctime_ns
    if 0 <= time.time_ns() - changed < _CLOCK_TICK_NS:
        time.sleep(_CLOCK_TICK_NS / 1e9)  # Another write within this tick would get the same time.
    return f"{source.identity} {os.path.realpath(source.path)} {changed}"


def cache_path(kind: str, *key: object) -> str:
    return os.path.join(cache_root(), kind, digest(_VERSION, *key))


def cached(
    kind: str, sources: Iterable[Input], compute: Callable[[], Mapping[str, Any]], *key: object
) -> dict[str, np.ndarray]:
    """`compute()` as arrays. It runs again only when a source's identity is new."""
    path = cache_path(kind, *map(identity, sources), *key) + ".npz"
    with contextlib.suppress(OSError, ValueError, EOFError, zipfile.BadZipFile):
        return dict(np.load(io.BytesIO(files.read_bytes(path)), allow_pickle=False))
    arrays: dict[str, Any] = {name: np.asarray(value) for name, value in compute().items()}
    content = io.BytesIO()
    np.savez(content, **arrays)
    with contextlib.suppress(OSError):  # Without a cache the next start is slower, and no less right.
        files.make_dirs(os.path.dirname(path))
        files.write_bytes(path, content.getvalue())
    return arrays
