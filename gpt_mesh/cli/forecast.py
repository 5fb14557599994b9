"""The part of `gpt-mesh plan` that is about the whole run: its size, time and cost."""

from typing import Any

from gpt_mesh.checking import timing
from gpt_mesh.console import note
from gpt_mesh.data import Corpus
from gpt_mesh.errors import InputError, RunError
from gpt_mesh.inputs import Inputs
from gpt_mesh.planning import forecast
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import Plan
from gpt_mesh.training.hooks import utilization
from gpt_mesh.training.workload import workload_of


def size_fields(plan: Plan, corpus: Corpus | None) -> dict[str, Any]:
    config = plan.config
    sequences = config.run.train_steps * config.batch_size
    return {
        "steps": config.run.train_steps,
        "tokens": sequences * config.model.n_ctx,
        "epochs": sequences / corpus.sequences_per_epoch if corpus else None,
        "flops": float(sequences * config.model.n_ctx * utilization.flops_per_token(config.model)),
    }


def time_fields(
    plan: Plan, inputs: Inputs, corpus: Corpus | None, machine: Machine | None, started: float
) -> dict[str, Any]:
    """Measured on `machine` if there is one, and else estimated."""
    if not plan.fits:
        note("The run does not fit, so it is not timed.")
        return dict.fromkeys(["timing", "seconds_per_step", "utilization", "hours", "seconds_by_part"])
    config, work, measured = plan.config, workload_of(plan, corpus), None
    if machine and work.steps:
        note("Timing a few steps on made-up data. --no-measure skips this.")
        try:
            measured = timing.measure(machine, plan, work, inputs if corpus else None, started)
        except (InputError, RunError) as error:
            note(f"The time is only estimated, since the measurement failed: {error}")
    if config.run.benchmarks:
        note("The time leaves out eval_tasks.")
    timings = measured or forecast.estimated(plan)
    parts = forecast.seconds_by_part(work, timings)
    peak = utilization.peak_of(plan) or (None if measured else plan.hardware.flops * plan.hardware.count)
    flops = config.batch_size * config.model.n_ctx * utilization.flops_per_token(config.model)
    return {
        "timing": "measured" if measured else "estimated",
        "seconds_per_step": timings.step,
        "utilization": peak and flops / timings.step / peak,
        "hours": sum(parts.values()) / 3600,
        "seconds_by_part": parts,
    }
