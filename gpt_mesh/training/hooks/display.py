"""What a run shows on stderr: a bar on a terminal, plain lines in a log."""

import sys
import time
from typing import Any

from tqdm import tqdm

from gpt_mesh.console import note
from gpt_mesh.training.hooks.observer import Observer

_SECONDS_PER_LINE = 5


class Display(Observer):
    def __init__(self, step: int, last_step: int) -> None:
        self._first, self._last_step = step + 1, last_step
        self._bar = None
        if sys.stderr.isatty():
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(
                total=last_step, initial=step, bar_format=layout, dynamic_ncols=True, leave=False
            )
        self._shown_at = self._started = time.monotonic()
        self._recent: list[dict[str, Any]] = []

    def after_step(self, metrics: dict[str, Any]) -> None:
        step, now = metrics["step"], time.monotonic()
        self._recent.append(metrics)
        scores = {
            key: x
            for key, x in metrics.items()
            if key.startswith("eval_") and key != "eval_loss_before" and isinstance(x, int | float)
        }
        is_milestone = step in (self._first, self._last_step) or scores
        if step == self._first:
            self._started = now  # The first step includes compiling.
        if not is_milestone and now - self._shown_at < (_SECONDS_PER_LINE if self._bar is None else 0.25):
            return
        line = self._line(metrics, now)
        self._recent, self._shown_at = [], now
        if self._bar is not None:
            self._bar.n = step
            self._bar.set_description_str(line)
        if self._bar is None or is_milestone:
            note(line + "".join(f" | {key} {value:.4f}" for key, value in scores.items()))

    def end(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _line(self, metrics: dict[str, Any], now: float) -> str:
        step, count = metrics["step"], len(self._recent)
        speed = count / sum(1 / recent["tokens_per_second"] for recent in self._recent)
        wait = sum(recent["data_wait_seconds"] for recent in self._recent) / count
        left = (
            (now - self._started) / (step - self._first) * (self._last_step - step)
            if step > self._first
            else None
        )
        shown = "".join(
            f"{key} {metrics[key]:.3f} | " for key in ("reward", "reward_accuracy") if key in metrics
        )
        return (
            f"step {step}/{self._last_step} | loss {metrics['loss']:.4f} | norm {metrics['grad_norm']:.2f} | "
            f"{shown}lr {metrics['lr']:.1e} | {speed:,.0f} tok/s | data {wait * 1e3:.1f} ms | "
            f"{'?' if left is None else tqdm.format_interval(left)} left"
        )
