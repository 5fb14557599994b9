"""All that training changes: the weights, the optimizer's state and the progress. Only this file writes them."""

import dataclasses
import math
from typing import Any

from gpt_mesh import loaded
from gpt_mesh.checkpoint import adapters, settings, upgrade
from gpt_mesh.checkpoint.source import Progress, Source
from gpt_mesh.config import Config
from gpt_mesh.config.objective import idle_note
from gpt_mesh.data import Corpus
from gpt_mesh.inputs import Inputs
from gpt_mesh.mesh.variables import stored_shapes
from gpt_mesh.model.tuning import tuning_of
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import Plan
from gpt_mesh.training.health import Health
from gpt_mesh.training.loss_scale import LossScale
from gpt_mesh.training.trainer import Result, Trainer

_MOST_EVALUATIONS = 200


class TrainState:
    def __init__(self, inputs: Inputs, machine: Machine, plan: Plan, boundaries: Boundaries) -> None:
        """Places the model as planned, and restores or initializes it."""
        config, source = inputs.config, inputs.source if inputs.resumes else None
        self.config, self.note, self.health = config, machine.devices.note, Health()
        if message := idle_note(config.given):
            self.note(message)
        placed = loaded.place(config, machine, plan.graph.storage, plan.graph.parameters)
        slots = {name: placed.mesh.variable(sharding) for name, sharding in plan.graph.slots.items()}
        if source and adapters.stored_tuning(source) != tuning_of(config.model, config.tuning):
            raise settings.another_run(config, "holds a run with other LoRA keys or another freeze")
        if source and not all(map(source.has, stored_shapes(slots))):
            problem = f"holds the state of another optimizer than this opt_name, {config.optimizer.opt_name}"
            raise settings.another_run(config, problem)
        restored = loaded.fill(placed, slots if source else {}, inputs)
        self.resumed = restored if source else None  # The checkpoint that training goes on from.
        if self.resumed and (changes := settings.changed_settings(config, self.resumed)):
            self.note(f"Changed since the checkpoint: {', '.join(changes)}")
        self.model, self.mesh = loaded.Model(inputs, placed, trains=True), placed.mesh
        self.variables = {**placed.weights, **slots}  # All that a checkpoint stores.
        _, beside = self.model.companion or (None, {})
        self.trainer = Trainer(plan.graph, self.mesh, {**self.variables, **beside}, boundaries)
        self._go_to(upgrade.with_best(self.resumed) if self.resumed else Progress())

    @property
    def is_over(self) -> bool:
        """Whether more steps would be of no use. It is the same in all processes."""
        return self.health.has_diverged() or stops_early(self.config, self.progress)

    def rewind(self, source: Source) -> None:
        self._go_to(loaded.restore(self.model.placed, self.variables, source, None).progress)

    def adopt_data(self, corpus: Corpus) -> None:
        if self.progress.data_fingerprint not in (None, corpus.fingerprint):
            self.note(
                f"The training data is not what {self.config.model_path} was trained on. It is read from its start."
            )
            self._update(position=0, first_loss=None)
        self._update(data_fingerprint=corpus.fingerprint, held_out_fingerprint=corpus.held_out_fingerprint)
        self._update(data_tokens=int(corpus.train_tokens))

    def forget_best(self) -> None:
        if (step := self.progress.best_step) is not None:
            self.note(f"The held-out data is new, so step {step} is no longer kept as the best.")
        self._update(best_step=None, best_loss=None, evals_since_best=0, eval_loss_before=None)

    def begin_at(self, eval_loss: float) -> None:
        self._update(eval_loss_before=eval_loss)

    def count(self, result: Result) -> dict[str, Any]:
        """Counts a step, and returns its metrics."""
        config, before, scale = self.config, self.progress, self.trainer.loss_scale
        tokens = config.batch_size * config.model.n_ctx
        position = before.position + (0 if config.data.overfit_batch else config.batch_size)
        self._update(step=before.step + 1, position=position, tokens=before.tokens + tokens, eval_loss=None)
        self._update(loss_scale=scale.value, steps_at_scale=scale.steps)
        if before.first_loss is None and result.metrics.is_finite:
            self._update(first_loss=result.metrics.loss)
        metrics = {
            "step": before.step + 1,
            "loss": result.metrics.loss,
            "grad_norm": result.metrics.grad_norm,
            "lr": result.lr,
            "tokens": before.tokens + tokens,
            "tokens_per_second": tokens / result.seconds,
            "data_wait_seconds": result.data_wait_seconds,
            **result.metrics.more,
        }
        if not before.step and before.eval_loss_before is not None:
            metrics["eval_loss_before"] = before.eval_loss_before
        return metrics

    def judge(self, metrics: dict[str, Any]) -> None:
        """Takes in the latest step's metrics, once its evaluation is among them."""
        if "eval_loss" in metrics:
            self._rank(metrics["eval_loss"])
        if self.health.has_diverged():  # This step was queued already.
            return
        self.health = Health.of(self.progress, metrics, self.config.model)
        self._update(bad_steps=self.health.bad_steps)
        if not math.isfinite(metrics["loss"] + metrics["grad_norm"]) and not self.health.has_diverged():
            self.note(f"Step {self.progress.step} changed nothing: {self.health.symptom}.")

    def abandon_queue(self) -> None:
        """After an error. The variables may include the queued steps, so these count."""
        self._update(step=self.progress.step + self.trainer.abandon())

    def _rank(self, loss: float) -> None:
        progress = self.progress
        self._update(eval_loss=loss, evals_since_best=progress.evals_since_best + 1)
        is_best = loss < (math.inf if progress.best_loss is None else progress.best_loss)
        # All processes must save and stop together, so the first one decides.
        if self.mesh.sum_over_processes(is_best and self.mesh.devices.is_chief)[0]:
            self._update(best_step=progress.step, best_loss=loss, evals_since_best=0)
        if math.isfinite(loss):
            self._update(evaluations=_thinned((*progress.evaluations, (progress.step, loss))))

    def _go_to(self, progress: Progress) -> None:
        self.progress, self.trainer.loss_scale = (
            progress,
            LossScale(progress.loss_scale, progress.steps_at_scale),
        )

    def _update(self, **changes: Any) -> None:
        self.progress = dataclasses.replace(self.progress, **changes)


def stops_early(config: Config, progress: Progress) -> bool:
    return progress.evals_since_best >= (config.run.early_stopping or math.inf)


def _thinned(points: tuple[tuple[int, float], ...]) -> tuple[tuple[int, float], ...]:
    """If there are too many, leaves out the one whose neighbours are closest."""
    if len(points) <= _MOST_EVALUATIONS:
        return points
    index = min(range(1, len(points) - 1), key=lambda i: points[i + 1][0] - points[i - 1][0])
    return points[:index] + points[index + 1 :]
