"""How long a whole run takes: how often it does each thing, times what each takes."""

from dataclasses import dataclass

from gpt_mesh.planning.launch import hosts_of
from gpt_mesh.planning.plan import Plan

# The cost model runs at makers' peaks. This is the share of that speed which named hardware is assumed to reach.
EFFICIENCY = 0.7
_DISK_BYTES_PER_SECOND = 400e6  # Of each host, which writes its own part of a checkpoint.
_START_SECONDS = {"CPU": 20.0}
_START_ON_ACCELERATORS = 120.0


@dataclass(frozen=True)
class Workload:
    steps: int
    evaluated_rows: int  # Over all evaluations.
    sampled_tokens: int
    saved_bytes: int


@dataclass(frozen=True)
class Timings:
    """In seconds."""

    start: float  # All that happens once: imports, initializing, tracing and compiling.
    step: float
    evaluated_row: float
    sampled_token: float
    saved_byte: float


def estimated(plan: Plan, step: float | None = None) -> Timings:
    """`step` is the seconds of one, if they were measured."""
    cost, hardware = plan.estimate, plan.hardware
    step = step or cost.seconds / EFFICIENCY
    return Timings(
        start=_START_SECONDS.get(hardware.kind, _START_ON_ACCELERATORS),
        step=step,
        evaluated_row=step / plan.config.batch_size / 3,  # The forward pass is a third of a step.
        sampled_token=cost.weights / hardware.bandwidth / EFFICIENCY,  # Each reads all weights.
        saved_byte=1 / (_DISK_BYTES_PER_SECOND * hosts_of(hardware)),
    )


def seconds_by_part(work: Workload, timings: Timings) -> dict[str, float]:
    return {
        "start": timings.start if work.steps else 0.0,
        "steps": work.steps * timings.step,
        "evaluations": work.evaluated_rows * timings.evaluated_row,
        "samples": work.sampled_tokens * timings.sampled_token,
        "checkpoints": work.saved_bytes * timings.saved_byte,
    }
