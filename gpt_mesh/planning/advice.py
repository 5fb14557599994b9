"""What to change when a run does not fit, or could be faster."""

import json
import math
from collections.abc import Iterable, Iterator
from typing import Any

from gpt_mesh.errors import InputError
from gpt_mesh.planning.hardware import GIB
from gpt_mesh.planning.plan import Plan, make_plan

_RANKS = (16, 8, 4)
_WORTHWHILE = 0.9  # Advice must cut a step's time to this share; the cost model cannot resolve smaller gains.


def remedy(plan: Plan) -> dict[str, Any] | None:
    """Overrides with which the run fits, those that keep its numbers first. None if nothing helps."""
    return _adapters(plan) or _first_fit(plan, _remedies(plan))


def _adapters(plan: Plan) -> dict[str, Any] | None:
    """For tuning that does not fit: the largest usual rank of LoRA that does, or else the most bits."""
    config = plan.config
    ranks = [rank for rank in _RANKS if rank < (config.tuning.lora_rank or math.inf)]
    if not config.run.init_from:
        return None
    rank = {} if config.tuning.lora_rank else {"lora_rank": _RANKS[1]}
    return (
        _first_fit(plan, _keeping_numbers(plan))
        or _first_fit(plan, ({"lora_rank": rank} for rank in ranks))
        or _first_fit(plan, (rank | {"frozen_bits": bits} for bits in (8, 4)))
    )


def _first_fit(plan: Plan, changes: Iterable[dict[str, Any]]) -> dict[str, Any] | None:
    """Makes one change after another, until the run fits."""
    overrides: dict[str, Any] = {}
    for change in changes:
        overrides |= change
        try:
            if make_plan(plan.config.replace(**overrides), plan.hardware).fits:
                return overrides
        except InputError:
            return None
    return None


def speedup(plan: Plan) -> tuple[dict[str, Any], float] | None:
    """Overrides that keep the numbers and put spare memory to use, and the share of a step's time that is left."""
    best: Plan = plan
    overrides: dict[str, Any] = {}
    for change in _relaxations(plan):
        tried = make_plan(plan.config.replace(**overrides | change), plan.hardware)
        if tried.fits and tried.estimate.seconds < _WORTHWHILE * best.estimate.seconds:
            best, overrides = tried, overrides | change
    return (overrides, best.estimate.seconds / plan.estimate.seconds) if overrides else None


def speedup_message(overrides: dict[str, Any], share: float) -> str:
    return (
        f"These devices have room to spare. By estimate, a step would take {1 - share:.0%} less time, with the "
        f"same numbers, with: {as_arguments(overrides)}"
    )


def misfit_message(plan: Plan) -> str:
    need, have = plan.estimate.memory / GIB, (plan.hardware.memory or 0) / GIB
    message = f"This run does not fit: each device needs about {need:.1f} GiB and has {have:.1f}. "
    if overrides := remedy(plan):
        message += f"It would fit with: {as_arguments(overrides)}"
    else:
        message += "No setting makes it fit; it needs more or larger devices, or a smaller model."
    return message + "\nTo try anyway, add check_memory=false."


def as_arguments(overrides: dict[str, Any]) -> str:
    return " ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in overrides.items()
    )


def _keeping_numbers(plan: Plan) -> Iterator[dict[str, Any]]:
    config, hardware, n_ctx = plan.config, plan.hardware, plan.config.model.n_ctx
    if plan.batching.micro_batch > 1:
        yield {"tokens_per_mb_per_replica": n_ctx}
    if not config.mesh.recompute_grad:
        yield {"recompute_grad": True}
    if hardware.count > 1:
        if config.mesh.shard_state != "all":
            yield {"shard_state": "all"}
        if (config.mesh.mesh_shape, config.mesh.layout) != ("auto", "auto"):
            yield {"mesh_shape": "auto", "layout": "auto"}


def _remedies(plan: Plan) -> Iterator[dict[str, Any]]:
    config, n_ctx = plan.config, plan.config.model.n_ctx
    yield from _keeping_numbers(plan)
    if plan.precision == "float32" != plan.hardware.precision:
        yield {"precision": "auto"}
    if config.run.init_from and not config.tuning.lora_rank:
        yield {"lora_rank": _RANKS[1]}
    if config.run.init_from and config.tuning.frozen_bits != 4:
        yield {"frozen_bits": 4}
    if config.optimizer.opt_name != "adafactor" or config.optimizer.beta1:
        yield {"opt_name": "adafactor", "beta1": 0}
    while n_ctx >= 256:
        n_ctx //= 2
        yield {"n_ctx": n_ctx, "tokens_per_mb_per_replica": n_ctx}


def _relaxations(plan: Plan) -> Iterator[dict[str, Any]]:
    """The settings that hold back a run on accelerators, each given back to the planner."""
    settings, hardware = plan.config.mesh, plan.hardware
    if hardware.kind == "CPU" or hardware.memory is None:
        return
    if settings.tokens_per_mb_per_replica and plan.batching.count > 1:
        yield {"tokens_per_mb_per_replica": None}
    if hardware.count > 1 and (settings.mesh_shape, settings.layout) != ("auto", "auto"):
        yield {"mesh_shape": "auto", "layout": "auto"}
    if hardware.count > 1 and settings.shard_state == "all":
        yield {"shard_state": "optimizer"}
    if settings.recompute_grad:
        yield {"recompute_grad": False}


def cost_of_determinism(plan: Plan) -> str | None:
    """On GPUs where it rules out cuDNN's attention."""
    if plan.hardware.kind != "GPU" or not plan.config.mesh.deterministic:
        return None
    free = Plan.of(
        plan.config.replace(deterministic=False), plan.hardware, plan.layout, plan.batching
    ).estimate
    if free.seconds >= plan.estimate.seconds:
        return None
    return (
        "cuDNN's attention cannot repeat its bits on this GPU, so ours is used. deterministic=false would take "
        f"about {1 - free.seconds / plan.estimate.seconds:.0%} less time."
    )
