"""What a run's folder says of it: its settings and its metrics. A run that is going on or was killed reads too."""

import array
import codecs
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from gpt_mesh import files
from gpt_mesh.config.reading import read_json_object
from gpt_mesh.console import note
from gpt_mesh.errors import InputError, unreadable
from gpt_mesh.training.hooks import metrics_log

_RECORD, _RECORD_VERSION = "run.json", 1
_LINE_BYTES = 1 << 24


class _Line(msgspec.Struct):
    step: int
    loss: float | None  # The log has null for what is not finite.
    eval_loss: float | None = None
    tokens_per_second: float | None = None


@dataclass(frozen=True)
class RunLog:
    """Each array has an entry for each step, in order. What is missing or not finite is NaN."""

    settings: dict[str, Any] | None
    steps: np.ndarray
    losses: np.ndarray
    eval_losses: np.ndarray
    speeds: np.ndarray

    @classmethod
    def read(cls, folder: str) -> "RunLog":
        record, log = (files.join(folder, name) for name in (_RECORD, metrics_log.NAME))
        if not files.exists(record) and not files.exists(log):
            problem = (
                f"has no {_RECORD} and no {metrics_log.NAME}" if files.is_dir(folder) else "is no folder"
            )
            raise InputError(f"{folder}: {problem}. Give the model_path of a run.")
        settings, values = _settings(record), array.array("d")
        for line in _lines(log) if files.exists(log) else ():
            values.extend(math.nan if x is None else x for x in msgspec.structs.astuple(line))
        if settings is None and not values:
            raise InputError(f"{folder}: has neither settings nor steps that can be read. Leave it out.")
        rows = np.frombuffer(values).reshape(-1, 4)[::-1]
        rows[np.isinf(rows)] = math.nan
        # A resumed run takes its unsaved steps again. The later lines count, as far as they have come.
        steps, latest = np.unique(rows[:, 0], return_index=True)
        return cls(settings, *rows[latest[steps <= rows[:1, 0]]].T)


def _settings(path: str) -> dict[str, Any] | None:
    try:
        record = read_json_object(path)
        if record.get("version") != _RECORD_VERSION or not isinstance(record.get("config"), dict):
            raise InputError(f"{path}: is damaged, or from a later release.")
    except InputError as error:
        note(f"{error} This run's settings are left out.")
        return None
    return record["config"]


def _lines(path: str) -> Iterator[_Line]:
    files.refuse_special(path)
    decoder, damaged, first = msgspec.json.Decoder(_Line, strict=False), 0, 0
    try:
        with files.open_file(path) as file:
            for number, text in enumerate(iter(lambda: file.readline(_LINE_BYTES), b""), 1):
                try:
                    line = decoder.decode(text.removeprefix(codecs.BOM_UTF8))
                    if not 0 <= line.step < 1 << 53:
                        raise ValueError
                except (ValueError, msgspec.DecodeError, RecursionError):
                    if text.strip():
                        damaged, first = damaged + 1, first or number
                else:
                    yield line
    except OSError as error:
        raise unreadable(path, error) from None
    if damaged:
        others = f", and so are {damaged - 1:,} more" if damaged > 1 else ""
        note(
            f"{path}: line {first:,} is left out{others}: it is cut short, or is not a step's JSON in UTF-8."
        )
