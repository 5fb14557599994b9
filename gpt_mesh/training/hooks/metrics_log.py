"""metrics.jsonl: one line for each step, each step once."""

import json
import os
from concurrent.futures import Future
from typing import Any

from gpt_mesh import files
from gpt_mesh.errors import RunError
from gpt_mesh.training import history
from gpt_mesh.training.hooks.writer import Writer

NAME = "metrics.jsonl"


def json_line(values: dict[str, Any]) -> str:
    """One line of JSON, with null for NaN and infinity, which JSON lacks."""
    return json.dumps(json.loads(json.dumps(values), parse_constant=lambda _: None))


class MetricsLog:
    def __init__(self, model_path: str, step: int) -> None:
        """Drops the lines past `step`. A run died before it saved those steps, so they are taken again."""
        self._path = files.join(model_path, NAME)
        self._waiting: list[bytes] = []
        self._writer = Writer(self._path, seconds=0)
        if files.exists(self._path):
            history.drop_after(self._path, step)

    def after_step(self, metrics: dict[str, Any]) -> None:
        self._waiting.append(json_line(metrics).encode() + b"\n")
        if self._writer.is_due:
            self.flush()

    def flush(self, sync: bool = False) -> Future:
        """Appends the waiting lines. A save uses `sync`, so that no checkpoint gets ahead of the log."""
        content, self._waiting = b"".join(self._waiting), []
        return self._writer.submit(lambda: self._append(content, sync))

    def _append(self, content: bytes, sync: bool) -> None:
        try:
            with files.open_file(self._path, "ab") as file:
                file.write(content)
                if sync and not files.is_url(self._path):
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise RunError(
                f"{self._path}: could not be written ({error.strerror or error}). Saved checkpoints are intact: "
                "free some space and run the same command again."
            ) from None
