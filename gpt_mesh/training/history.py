"""What a resumed run needs from its log of metrics, at a cost that does not grow with the log."""

import json
from collections.abc import Iterator
from typing import Any

from gpt_mesh import files
from gpt_mesh.checkpoint.source import Progress

_BLOCK_BYTES = 1 << 16
_SAMPLED_BYTES, _SAMPLES = 1 << 20, 256


def drop_after(path: str, step: int) -> None:
    """Cuts the log after its last whole line of a step up to `step`."""
    size = end = files.size(path)
    for line in _backwards(path, size):
        if (metrics := _parsed(line)) and metrics["step"] <= step:
            break
        end -= len(line)
    if end < size:
        files.truncate(path, end)


def outline(path: str, progress: Progress) -> list[dict[str, Any]]:
    """Metrics for a plot: all of a short log; of a long one, evenly spaced stretches and the recorded evaluations."""
    size = files.size(path) if files.exists(path) else 0
    found: dict[int, dict[str, Any]] = {}
    if size > _SAMPLED_BYTES:
        # With log_grads a line is long, and a stretch must still hold a whole one.
        length = min(size, max(_SAMPLED_BYTES // _SAMPLES, 3 * len(next(_backwards(path, size)))))
        count = min(_SAMPLES, size // length + 1)
        spans = [((size - length) * index // (count - 1), length) for index in range(count)]
    else:
        spans = [(0, size)] if size else []
    for start, length in spans:
        lines = files.read_at(path, start, length).splitlines(keepends=True)[bool(start) :]
        found |= {metrics["step"]: metrics for metrics in map(_parsed, lines) if metrics}
    for step, loss in progress.evaluations:
        found.setdefault(step, {"step": step})["eval_loss"] = loss
    return [found[step] for step in sorted(found) if 0 <= step <= progress.step]


def _backwards(path: str, size: int) -> Iterator[bytes]:
    """The lines, last first."""
    rest, end = b"", size
    while end:
        start = max(0, end - max(_BLOCK_BYTES, len(rest)))
        rest, *lines = (files.read_at(path, start, end - start) + rest).splitlines(keepends=True)
        yield from reversed(lines)
        end = start
    if rest:
        yield rest


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        metrics = json.loads(line)
        return metrics if line.endswith(b"\n") and type(metrics["step"]) is int else None
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
