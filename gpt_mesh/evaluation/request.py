"""What an evaluation is asked to do, checked before any model is loaded."""

import os
from dataclasses import dataclass
from typing import Any

from gpt_mesh.config import Config
from gpt_mesh.config.declare import of_kind, one_of
from gpt_mesh.config.run import BENCHMARKS
from gpt_mesh.errors import InputError

TASKS = ("loss", "reward", *BENCHMARKS)


@dataclass(frozen=True)
class Request:
    task: str
    data: str | None
    steps: int | None
    limit: int | None
    stride: int | None

    @classmethod
    def of(cls, config: Config, task: Any, data: Any, has_input_fn: bool = False, **counts: Any) -> "Request":
        task = one_of("task", task, TASKS)
        data = None if data is None else os.path.expanduser(of_kind("data", data, str))
        given = {key: of_kind(key, value, int) for key, value in counts.items() if value is not None}
        for key, value in given.items():
            if value < 1:
                raise InputError(f"{key}: must be at least 1, not {value}.")
        if task != "loss":
            config.model.require_causal(f"task {task}", "Use the task loss.")
        if "stride" in given:
            config.model.require_causal("stride", "Remove it.")
        if given.get("stride", 0) > config.model.n_ctx:
            raise InputError(
                f"stride: {given['stride']} would skip tokens. Use at most n_ctx, {config.model.n_ctx}."
            )
        if has_input_fn and data is not None:
            raise InputError("input_fn and data both say what to evaluate on. Keep one.")
        for key in ["input_fn"] * has_input_fn + list(given):
            if config.model.declaration.has_groups and key in ("input_fn", "stride"):
                raise InputError(f"{key}: the objective {config.objective} reads records. Remove it.")
            if task != "loss" and key != "limit":
                raise InputError(f"{key}: applies to the task loss, not to {task}. Remove it.")
        if data is None:
            data = config.run.benchmarks.get(task)
        return cls(task, data, given.get("steps"), given.get("limit"), given.get("stride"))
