"""Files by path or URL. Plain paths need no TensorFlow; `gs://` and its kind go through `tf.io.gfile`."""

import contextlib
import glob as local_glob
import io
import os
import re
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

from gpt_mesh.errors import InputError, unreadable
from gpt_mesh.host import runtime

_MOST_OPEN = 64
_open_files: dict[str, tuple["_RemoteFile", threading.Lock]] = {}  # Least recently used first.
_open_files_lock = threading.Lock()


def is_url(path: str) -> bool:
    return re.match(r"[a-z][a-z0-9+]+://", path) is not None


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *names]) if is_url(folder) else os.path.join(folder, *names)


def exists(path: str) -> bool:
    return _gfile("exists", path) if is_url(path) else os.path.exists(path)


def is_dir(path: str) -> bool:
    return _gfile("isdir", path) if is_url(path) else os.path.isdir(path)


def is_special(path: str) -> bool:
    """Whether this is a pipe or a device, which may never end, or never begin."""
    return not is_url(path) and os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))


def is_file(path: str) -> bool:
    return exists(path) and not is_dir(path) and not is_special(path)


def refuse_special(path: str) -> None:
    if is_special(path):
        raise InputError(f"{path}: is a pipe or a device, or a link to one. Put a plain file there.")


def refuse_link(path: str) -> None:
    """Raises for a link. In a folder from a stranger, it could lead a write anywhere."""
    if os.path.islink(path):
        raise InputError(
            f"{path}: is a link, and nothing is written through one. Remove it, or make it a copy."
        )


def size(path: str) -> int:
    refuse_special(path)
    return _gfile("stat", path).length if is_url(path) else os.path.getsize(path)


def modified_ns(path: str) -> int:
    return _gfile("stat", path).mtime_nsec if is_url(path) else os.stat(path).st_mtime_ns


def list_dir(path: str) -> list[str]:
    """The sorted names in a folder; none if it does not exist."""
    names: list[str] = []
    if is_dir(path):
        with contextlib.suppress(FileNotFoundError):  # It has just been removed.
            names = _gfile("listdir", path) if is_url(path) else os.listdir(path)
    return sorted(name.rstrip("/") for name in names)


def glob(pattern: str) -> list[str]:
    return sorted(_gfile("glob", pattern) if is_url(pattern) else local_glob.glob(pattern, recursive=True))


def make_dirs(path: str) -> None:
    if is_url(path):
        _gfile("makedirs", path)
    else:
        os.makedirs(path, exist_ok=True)


def remove(path: str) -> None:
    """Removes a file, or a folder with all that is in it. What a link leads to stays."""
    if is_url(path):
        _forget(path)
        _gfile("rmtree" if is_dir(path) else "remove", path)
    elif os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        os.remove(path)


def rename(source: str, target: str) -> None:
    if is_url(source):
        _forget(source, target)
        _gfile("rename", source, target, overwrite=True)
    else:
        os.replace(source, target)


def link(source: str, target: str) -> bool:
    """Tries to make a hard link, which takes no room. Buckets and some file systems have none."""
    if not (is_url(source) or is_url(target)):
        with contextlib.suppress(OSError):
            os.link(source, target)
            return True
    return False


def copy(source: str, target: str) -> None:
    if is_url(source) or is_url(target):
        _gfile("copy", source, target)
    else:
        shutil.copyfile(source, target)


@contextlib.contextmanager
def held(folder: str, names: Iterable[str]) -> Iterator[str]:
    """Yields a folder in which these files stay readable even if they are removed. Failing that, `folder` itself."""
    with contextlib.ExitStack() as stack:
        links = folder
        if not is_url(folder) and os.path.isdir("/dev/fd"):
            try:
                links = stack.enter_context(tempfile.TemporaryDirectory())
                for name in names:
                    file = stack.enter_context(open(os.path.join(folder, name), "rb"))
                    os.symlink(f"/dev/fd/{file.fileno()}", link := os.path.join(links, name))
                    os.stat(link)
            except OSError:  # Such as too many open files.
                stack.close()
                links = folder
        yield links


def open_file(path: str, mode: str = "rb") -> BinaryIO:
    """A binary file: `rb` (seekable), `wb` or `ab`."""
    if not is_url(path):
        if mode != "rb":
            refuse_link(path)
        return open(path, mode)  # type: ignore[return-value]
    if mode == "rb":
        return io.BufferedReader(_RemoteFile(path, mode), 1 << 20)
    _forget(path)
    return io.BufferedWriter(_RemoteFile(path, mode), 1 << 20)


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


def read_at(path: str, offset: int, length: int) -> bytes:
    """Reads a range, which is short only at the file's end. A file in a bucket stays open for the next read."""
    if not is_url(path):
        with open_file(path) as local:
            local.seek(offset)
            return local.read(length)
    with _open_files_lock:
        _open_files[path] = file, lock = (
            _open_files.pop(path) if path in _open_files else (_RemoteFile(path, "rb"), threading.Lock())
        )
        if len(_open_files) > _MOST_OPEN:
            del _open_files[next(iter(_open_files))]
    with lock:
        file.seek(offset)
        return file.read(length) or b""


def read_limited(path: str, most: int, may_be_pipe: bool = False) -> bytes:
    """A user's file, whole. Only one that the user named may be a pipe, and not one found in a folder."""
    content = io.BytesIO()
    try:
        stated = 0 if may_be_pipe and is_special(path) else size(path)
        with open_file(path) as file:
            while max(stated, content.tell()) <= most:
                if not content.write(file.read(1 << 20)):
                    return content.getvalue()
    except OSError as error:
        raise unreadable(path, error) from None
    raise InputError(
        f"{path}: has over {most >> 20:,} MiB, the limit for a file of its kind. Check that it is the right file."
    )


def write_bytes(path: str, content: bytes) -> None:
    """Writes a file that appears whole or not at all."""
    partial = f"{path}.{uuid.uuid4().hex[:8]}.partial"
    try:
        with open_file(partial, "wb") as file:
            file.write(content)
        sync(partial)
        rename(partial, path)
    finally:
        if exists(partial):
            remove(partial)


def truncate(path: str, length: int) -> None:
    """Keeps a file's first bytes. An object in a bucket cannot be cut, so it is written anew."""
    if not is_url(path):
        refuse_link(path)
        os.truncate(path, length)
        return
    partial = f"{path}.partial"
    with open_file(path) as whole, open_file(partial, "wb") as kept:
        for start in range(0, length, 1 << 20):
            kept.write(whole.read(min(1 << 20, length - start)))
    rename(partial, path)


def sync(path: str) -> None:
    """Makes a closed file survive a power cut. A bucket has stored it already."""
    if not is_url(path):
        with open(path, "r+b") as file:
            os.fsync(file.fileno())


def _forget(*paths: str) -> None:
    """Drops the open files at or under paths that are about to change."""
    with _open_files_lock:
        for stale in [name for name in _open_files if name.startswith(paths)]:
            del _open_files[stale]


def _translated(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls into TensorFlow, raising the `OSError` that a local file would."""
    errors = runtime.tensorflow().errors
    try:
        return function(*args, **kwargs)
    except errors.NotFoundError as error:
        raise FileNotFoundError(error.message) from None
    except errors.OpError as error:
        raise OSError(error.message) from None


def _gfile(name: str, *args: Any, **kwargs: Any) -> Any:
    return _translated(getattr(runtime.tensorflow().io.gfile, name), *args, **kwargs)


class _RemoteFile(io.RawIOBase):
    """A `GFile` as a raw stream, which Python's buffers, decompressors and archives can wrap."""

    def __init__(self, path: str, mode: str) -> None:
        self._file = _gfile("GFile", path, mode)
        self._reading = mode == "rb"
        # GFile opens lazily; a missing file should fail here, and an empty one should exist.
        if self._reading:
            _translated(self._file.size)
        else:
            self.write(b"")

    def readable(self) -> bool:
        return self._reading

    def seekable(self) -> bool:
        return self._reading

    def writable(self) -> bool:
        return not self._reading

    def readinto(self, buffer: Any) -> int:
        content = _translated(self._file.read, len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def write(self, content: Any) -> int:
        _translated(self._file.write, bytes(content))
        return len(content)

    def seek(self, offset: int, whence: int = 0) -> int:
        _translated(self._file.seek, offset, whence)
        return self.tell()

    def tell(self) -> int:
        return _translated(self._file.tell)

    def close(self) -> None:
        if not self.closed:
            _translated(self._file.close)
        super().close()
