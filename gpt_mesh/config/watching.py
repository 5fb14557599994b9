"""The settings for watching a run."""

from dataclasses import dataclass
from typing import Any

from gpt_mesh.config.declare import list_of, setting, show
from gpt_mesh.errors import InputError


def _span(key: str, value: Any) -> tuple[int, int]:
    steps = list_of(int)(key, value)
    if len(steps) not in (1, 2) or not 1 <= steps[0] <= steps[-1]:
        raise InputError(
            f"{key}: must be a step, or a first and a last one such as [10,12], not {show(value)}."
        )
    return steps[0], steps[-1]


@dataclass(frozen=True)
class WatchSettings:
    wandb_project: str | None = setting(None, "Also log to this Weights & Biases project.")
    profile_steps: tuple[int, int] | None = setting(
        None, "A step, or `[first, last]`, to record with the profiler.", parse=_span
    )
    peak_tflops: float | None = setting(
        None, "One device's peak, for `mfu`; when absent, the maker's for a known GPU or TPU.", least=1e-6
    )
