"""The frozen bundle that a run's checkpoints share. It is passed on only while it is intact."""

import time
from typing import Any

from gpt_mesh import files
from gpt_mesh.checkpoint import native
from gpt_mesh.console import note
from gpt_mesh.errors import InputError

# Files that look unchanged are read again at most at this rate, which is about 1% of what they can be read at.
_LOCAL_BYTES_PER_SECOND, _BUCKET_BYTES_PER_SECOND = 10e6, 1e6


class SharedBundle:
    """The bundle as one complete checkpoint has it."""

    def __init__(self, checkpoint: native.Checkpoint, checked_at: float | None) -> None:
        """`checked_at` is when its data was last known to be right."""
        self._checkpoint, self._checked_at = checkpoint, checked_at
        self._names = checkpoint.files_of(native.FROZEN)
        self._stamps = None if checked_at is None else self._current_stamps()
        self._unlinked: list[str] = []

    @classmethod
    def of(cls, resumed: str) -> "SharedBundle | None":
        return cls(native.Checkpoint.open(resumed), None) if native.is_complete(resumed) else None

    @classmethod
    def after(cls, saved: native.Checkpoint, earlier: "SharedBundle | None") -> "SharedBundle":
        """That of a checkpoint which was just saved, with the bundle from `earlier` or else with a new one."""
        return cls(saved, earlier._checked_at if earlier else time.monotonic())

    @property
    def fields(self) -> dict[str, Any]:
        """What a marker says of the bundle. Its types stay, whatever the run's precision is now."""
        checkpoint = self._checkpoint
        return {native.FROZEN: checkpoint.frozen_types, native.DIGESTS: checkpoint.manifest[native.DIGESTS]}

    def link_into(self, folder: str) -> bool:
        """False if the bundle has gone or is damaged, and must be written anew. Otherwise `copy_into` must follow."""
        try:
            self._check()
        except (InputError, OSError):
            note(f"{self._checkpoint.path} has lost its frozen weights, so {folder} gets a new copy.")
            return False
        source = self._checkpoint.path
        self._unlinked = [
            x for x in self._names if not files.link(files.join(source, x), files.join(folder, x))
        ]
        return True

    def copy_into(self, folder: str) -> None:
        """Copies what could not be linked. This may take long."""
        for name in self._unlinked:
            files.copy(files.join(self._checkpoint.path, name), files.join(folder, name))

    def _check(self) -> None:
        checkpoint = self._checkpoint
        if not self._names:
            raise FileNotFoundError(checkpoint.path)
        for name in self._names:
            checkpoint.check_file(name)
        stamps = self._current_stamps()
        rate = _BUCKET_BYTES_PER_SECOND if files.is_url(checkpoint.path) else _LOCAL_BYTES_PER_SECOND
        size = sum(checkpoint.manifest["files"][name]["bytes"] for name in self._names)
        if (
            self._checked_at is None
            or stamps != self._stamps
            or time.monotonic() - self._checked_at > size / rate
        ):
            checkpoint.verify(checkpoint.manifest[native.FROZEN])
            self._checked_at = time.monotonic()

    def _current_stamps(self) -> list[int] | None:
        try:
            return [files.modified_ns(files.join(self._checkpoint.path, name)) for name in self._names]
        except FileNotFoundError:
            return None
