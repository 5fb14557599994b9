"""Which of a run's checkpoints stay. The folder is listed once, so a save costs the same however many there are."""

import contextlib
import itertools
import os
from collections import deque

from gpt_mesh import files
from gpt_mesh.checkpoint import native
from gpt_mesh.errors import InputError


class Retention:
    """Keeps the newest `keep` checkpoints, or all for 0, and the best. One saved only as the best does not count."""

    def __init__(self, model_path: str, keep: int, best_step: int | None = None) -> None:
        self._model_path, self._keep = model_path, keep
        self._counted = deque(native.checkpoint_steps(model_path))
        self._spare: list[int] = []  # These stay only while they are the best.
        if best_step is not None and best_step in self._counted:
            with contextlib.suppress(InputError):
                if native.Checkpoint.open(native.folder_of(model_path, best_step)).manifest.get("only_best"):
                    self._counted.remove(best_step)
                    self._spare.append(best_step)

    def add(self, step: int, only_best: bool) -> None:
        (self._spare if only_best else self._counted).append(step)

    def prune(self, best_step: int | None) -> None:
        """Removes nothing unless the newest checkpoint opens."""
        newest = max([*self._spare, self._counted[-1] if self._counted else 0])
        if _is_lost(native.folder_of(self._model_path, newest)):
            for steps in self._counted, self._spare:
                with contextlib.suppress(ValueError):
                    steps.remove(newest)
            return
        while self._keep and len(self._counted) > self._keep:
            self._spare.append(self._counted.popleft())
        for step in [step for step in self._spare if step not in (best_step, newest)]:
            self._spare.remove(step)
            _remove(native.folder_of(self._model_path, step))


def set_aside(folder: str, why: str) -> str:
    """Renames a file or folder so that no run uses or removes it. Returns the new path."""
    names = (f"{folder}.{why}{number or ''}" for number in itertools.count())
    files.rename(folder, path := next(name for name in names if not files.exists(name)))
    return path


def _is_lost(folder: str) -> bool:
    if not native.is_complete(folder):
        return not files.is_dir(folder) or native.has_lost_marker(folder)
    try:
        checkpoint = native.Checkpoint.open(folder)
        for name in checkpoint.files_of(native.FROZEN):
            checkpoint.check_file(name)
    except InputError:
        return True
    return False


def _remove(folder: str) -> None:
    # The marker goes first, so that no half of a checkpoint is ever seen. What a link leads to is not ours.
    if native.is_complete(folder) and not os.path.islink(folder):
        try:
            native.Checkpoint.open(folder)
        except InputError:
            return  # It may be a later release's, or worth repairing.
        files.remove(files.join(folder, native.MARKER))
    if files.exists(folder):
        files.remove(folder)
