"""Keeping a second run out of a busy folder."""

import contextlib
import errno
import os
import sys
from collections.abc import Iterator

from gpt_mesh import files
from gpt_mesh.errors import InputError


@contextlib.contextmanager
def locked(model_path: str) -> Iterator[None]:
    """Makes the folder and holds it. The system drops the lock when its process dies, however it dies."""
    try:
        files.make_dirs(model_path)
        has_locks = not files.is_url(model_path) and sys.platform != "win32"
        descriptor = os.open(os.path.join(model_path, ".lock"), os.O_CREAT | os.O_RDWR) if has_locks else None
    except OSError as error:
        raise InputError(
            f"model_path: cannot write to {model_path} ({error.strerror or error}). Choose another folder."
        ) from None
    try:
        if descriptor is not None:
            _lock(descriptor, model_path)
        yield
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _lock(descriptor: int, model_path: str) -> None:
    import fcntl

    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):  # Any other means a file system without locks.
            raise InputError(
                f"{model_path}: another run is training there now. Stop it, or set model_path to another folder."
            ) from None
