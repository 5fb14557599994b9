"""A few steps of the real training loop, on made-up data."""

import itertools
from typing import Any

import numpy as np

from gpt_mesh.checkpoint.native.writing import Saver
from gpt_mesh.data.batches import Batch
from gpt_mesh.inputs import Inputs
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import Plan
from gpt_mesh.run_data import RunData
from gpt_mesh.training.hooks.observer import Observer
from gpt_mesh.training.loop import Loop
from gpt_mesh.training.state import TrainState


class Trial(Observer):
    def __init__(self, machine: Machine, plan: Plan) -> None:
        self.config = config = plan.config
        boundaries = Boundaries(0 if config.data.mask_documents else None, config.data.restart_positions)
        self.state = TrainState(Inputs(config, RunData(config)), machine, plan, boundaries)
        self.mesh, self._declared = self.state.mesh, plan.graph.objective.declared

    def train(self, steps: int) -> list[dict[str, Any]]:
        """Returns each step's metrics."""
        self._lines: list[dict[str, Any]] = []
        done = self.state.progress.step
        Loop(self.state, map(self._batch, itertools.count(done)), done + steps, [self]).take_steps()
        return self._lines

    def after_step(self, metrics: dict[str, Any]) -> None:
        self._lines.append(metrics)

    def save(self, folder: str) -> None:
        saver = Saver(self.mesh, self.state.variables, self.config.replace(model_path=folder), None)
        saver.save(self.state.progress)
        saver.wait()
        self.mesh.sum_over_processes(0)

    def _batch(self, step: int) -> Batch:
        """Some ids are far likelier than others, so that there is something to learn."""
        model, rows = self.config.model, self.state.trainer.local_rows
        ids = [
            np.random.default_rng([step, row]).zipf(1.2, model.n_ctx + 1) % model.vocab_size for row in rows
        ]
        ones = {
            name: np.ones((len(rows), *shape), np.float32)
            for name, shape in self._declared.shapes(model.n_ctx).items()
        }
        if self._declared.has_groups:
            ones |= {"firsts": ones["weights"] == 0, "shared": np.zeros(ones["weights"].shape, np.int32)}
        return ones | {"ids": np.array(ids, np.int32)}
