"""Several runs side by side: a row for each, and their curves in one picture."""

import dataclasses
import html
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpt_mesh.config.config import FIELDS
from gpt_mesh.training.chart import HEIGHT, LEFT, MOST_POINTS, Chart, Point
from gpt_mesh.training.run_log import RunLog

MARK = "<desc>gpt-mesh compare</desc>"
_COLOURS = ["#1f6fb2", "#d1600a", "#2a8f4a", "#c22f3e", "#7d55b0", "#8a5a3c", "#c9509f", "#555555"]
_LEGEND_ROW, _LEGEND_CHARACTERS = 18, 96
_LARGEST_DRAWN = 1e30


@dataclasses.dataclass(frozen=True)
class Summary:
    """All that is kept of a run, which is small however long the run is."""

    fields: dict[str, Any]
    settings: dict[str, Any] | None
    training: list[Point]
    held_out: list[Point]
    first_loss: float

    @classmethod
    def of(cls, name: str, log: RunLog) -> "Summary":
        steps, losses, held_out = log.steps, log.losses, log.eval_losses
        best = int(np.nanargmin(held_out)) if np.isfinite(held_out).any() else None
        speeds, finite = log.speeds[np.isfinite(log.speeds)], losses[np.isfinite(losses)]
        diverged = bool(len(steps) and np.isnan(losses[-1]))
        fields = {
            "run": name,
            "step": int(steps[-1]) if len(steps) else 0,
            "loss": float(losses[-1]) if len(steps) and not diverged else None,
            "best_eval_loss": None if best is None else float(held_out[best]),
            "best_step": None if best is None else int(steps[best]),
            "tokens_per_second": float(np.median(speeds)) if len(speeds) else None,
            "diverged": diverged,
        }
        first_loss = float(finite[0]) if len(finite) else 0.0
        return cls(fields, log.settings, _points(steps, losses), _points(steps, held_out), first_loss)


def rows_of(runs: Sequence[Summary]) -> list[dict[str, Any]]:
    """Each run's fields, with the settings in which any two runs differ."""
    known = [run.settings for run in runs if run.settings is not None]
    keys = dict.fromkeys(key for settings in known for key in settings if key != "model_path")
    differing = [key for key in keys if any(_value(one, key) != _value(known[0], key) for one in known)]
    return [
        run.fields | {"settings": {key: _value(run.settings, key) for key in differing if run.settings}}
        for run in runs
    ]


def drawing(runs: Sequence[Summary], labels: Sequence[str]) -> str:
    # A run that blew up would flatten all others, so the axis ends a little above where the runs began.
    ceiling = 1.25 * max(run.first_loss for run in runs) or _LARGEST_DRAWN
    points = [(step, min(loss, ceiling)) for run in runs for step, loss in (*run.training, *run.held_out)]
    chart = Chart(points or [(0, 0)])
    chart.add(f'<text x="{LEFT}" y="24">Loss: training is thin, held-out is thick</text>')
    for index, (run, label) in enumerate(zip(runs, labels, strict=True)):
        colour = _COLOURS[index] if index < len(_COLOURS) else f"hsl({index * 137 % 360},60%,40%)"
        chart.curve(f"training-{index}", run.training, colour, 'stroke-width="1" opacity="0.6"')
        chart.curve(f"held-out-{index}", run.held_out, colour, 'stroke-width="2.5"')
        text = html.escape("".join(filter(str.isprintable, label))[:_LEGEND_CHARACTERS])
        chart.add(f'<text x="{LEFT}" y="{HEIGHT + 10 + index * _LEGEND_ROW}" fill="{colour}">{text}</text>')
    chart.add(MARK)
    return chart.svg(HEIGHT + 6 + len(runs) * _LEGEND_ROW)


def _value(settings: dict[str, Any], key: str) -> Any:
    """A run from a release that lacked a key had its default."""
    if key in settings or key not in FIELDS:
        return settings.get(key)
    return json.loads(json.dumps(FIELDS[key].default, default=vars))


def _points(steps: np.ndarray, values: np.ndarray) -> list[Point]:
    """Means over equal spans of steps."""
    kept = np.isfinite(values)
    points = np.stack([steps[kept], values[kept].clip(-_LARGEST_DRAWN, _LARGEST_DRAWN)], 1)
    spans = np.array_split(points, min(len(points), MOST_POINTS)) if len(points) else []
    return [tuple(span.mean(0).tolist()) for span in spans]
