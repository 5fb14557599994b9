"""loss.svg: the run's training and held-out loss."""

import math
from typing import Any

from gpt_mesh import files
from gpt_mesh.training.chart import LEFT, MOST_POINTS, Chart, Point
from gpt_mesh.training.hooks.buffered import Buffered

NAME = "loss.svg"


class Curve:
    """Means over equal spans of steps. The spans double as a run grows, so drawing never gets slower."""

    def __init__(self) -> None:
        self._span = 1
        self._sums: dict[int, tuple[float, float, int]] = {}

    def add(self, step: int, value: Any) -> None:
        if isinstance(value, int | float) and math.isfinite(value):
            self._merge(step // self._span, step, value, 1)
        while len(self._sums) > MOST_POINTS:
            self._span, finer, self._sums = 2 * self._span, self._sums, {}
            for index, sums in finer.items():
                self._merge(index // 2, *sums)

    def points(self) -> list[Point]:
        return [(steps / count, values / count) for steps, values, count in self._sums.values()]

    def _merge(self, index: int, steps: float, values: float, count: int) -> None:
        before = self._sums.get(index, (0, 0, 0))
        self._sums[index] = before[0] + steps, before[1] + values, before[2] + count


class LossPlot(Buffered):
    def __init__(self, folder: str, steps_per_checkpoint: int) -> None:
        super().__init__(files.join(folder, NAME), steps_per_checkpoint)
        self._curves = {"loss": Curve(), "eval_loss": Curve()}

    def write(self, steps: list[tuple[float, dict[str, Any]]]) -> None:
        for _, metrics in steps:
            for key, curve in self._curves.items():
                curve.add(metrics["step"], metrics.get(key))
        if training := self._curves["loss"].points():
            files.write_bytes(self.path, _drawing(training, self._curves["eval_loss"].points()).encode())


def _drawing(training: list[Point], held_out: list[Point]) -> str:
    chart = Chart([*training, *held_out])
    curves = [("training", training, "#1f6fb2", LEFT), ("held-out", held_out, "#d1600a", LEFT + 170)]
    for name, points, colour, left in curves:
        if points:
            chart.curve(name, points, colour)
            chart.add(f'<text x="{left}" y="24" fill="{colour}">{name} loss {points[-1][1]:.4f}</text>')
    return chart.svg()
