"""Curves of loss against step, as SVG. Any browser or notebook shows it, and it needs no library."""

import math
from collections.abc import Sequence

WIDTH, HEIGHT = 720, 400
LEFT, _RIGHT, _TOP, _BOTTOM = 56, 692, 40, 352
MOST_POINTS = 600
_MOST_MARKED = 40

Point = tuple[float, float]


class Chart:
    """Axes that span `points`. What is drawn above them lies on their top."""

    def __init__(self, points: Sequence[Point]) -> None:
        steps, losses = zip(*points, strict=True)
        self._across = _ticks(min(steps), max(steps), least=1)
        self._up = _ticks(min(losses), max(losses), least=1e-3)
        self._parts: list[str] = []
        for loss in self._up:
            self.add(f'<path d="M{LEFT} {self._y(loss)}H{_RIGHT}" stroke="#ddd"/>')
            self.add(f'<text x="{LEFT - 8}" y="{self._y(loss)}" dy="4" text-anchor="end">{loss:g}</text>')
        for step in self._across:
            self.add(f'<text x="{self._x(step)}" y="{_BOTTOM + 18}" text-anchor="middle">{step:,.0f}</text>')
        self.add(f'<text x="{(LEFT + _RIGHT) // 2}" y="{_BOTTOM + 38}" text-anchor="middle">step</text>')

    def add(self, element: str) -> None:
        self._parts.append(element)

    def curve(
        self, name: str, points: Sequence[Point], colour: str, style: str = 'stroke-width="1.5"'
    ) -> None:
        places = [(self._x(step), self._y(loss)) for step, loss in points]
        line = " ".join(map(",".join, places))
        self.add(f'<polyline id="{name}" points="{line}" fill="none" stroke="{colour}" {style}/>')
        for x, y in places if len(places) <= _MOST_MARKED else ():
            self.add(f'<circle cx="{x}" cy="{y}" r="2.5" fill="{colour}"/>')

    def svg(self, height: int = HEIGHT) -> str:
        size = f'width="{WIDTH}" height="{height}"'
        opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {height}"'
        font, ground = ' font-family="sans-serif" font-size="13">', f'<rect {size} fill="white"/>'
        return "\n".join([opening + font, ground, *self._parts, "</svg>\n"])

    def _x(self, step: float) -> str:
        return f"{LEFT + (_RIGHT - LEFT) * _share(step, self._across):.1f}"

    def _y(self, loss: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * _share(loss, self._up):.1f}"


def _share(value: float, ticks: list[float]) -> float:
    return min(1.0, (value - ticks[0]) / (ticks[-1] - ticks[0]))


def _ticks(low: float, high: float, least: float) -> list[float]:
    """Two to about eight round numbers that span the range."""
    rough = max((high - low) / 7, least, abs(high) * 1e-6)
    power = 10 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]
