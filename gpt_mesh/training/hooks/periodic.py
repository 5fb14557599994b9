"""Evaluating and sampling at intervals."""

from typing import Any

from gpt_mesh.evaluating import evaluation_of
from gpt_mesh.evaluation.request import Request
from gpt_mesh.loaded import Model
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.training.hooks.observer import Observer


class Evaluate(Observer):
    """Runs a task every so many steps and at the last one. `results` is given its latest."""

    def __init__(self, model: Model, task: str, every: int, last_step: int, results: dict[str, Any]) -> None:
        steps = model.config.run.eval_steps if task == "loss" else None
        self._evaluation = evaluation_of(model.inputs, Request.of(model.config, task, None, steps=steps))
        self._model, self._task, self._every, self._last_step, self._results = (
            model,
            task,
            every,
            last_step,
            results,
        )

    def run(self) -> dict[str, Any]:
        self._results[self._task] = self._evaluation(self._model)
        return self._results[self._task]

    def measure(self, metrics: dict[str, Any]) -> dict[str, Any]:
        if metrics["step"] % self._every and metrics["step"] != self._last_step:
            return {}
        result = self.run()
        if self._task != "loss":
            keys = [key for key in ("accuracy", "accuracy_norm", "loss") if key in result]
            return {f"eval_{self._task}_{key}": result[key] for key in keys}
        own = {f"eval_{key}": result[key] for key in ("loss", *self._model.scorer.objective.declared.metrics)}
        return own | {f"eval_loss/{name}": loss for name, loss in result.get("sources", {}).items()}


class PrintSample(Observer):
    def __init__(self, model: Model, every: int, last_step: int) -> None:
        self._model, self._every, self._last_step = model, every, last_step

    def after_step(self, metrics: dict[str, Any]) -> None:
        step = metrics["step"]
        # The finished model is the caller's to sample.
        if step % self._every == 0 and step != self._last_step:
            self._model.placed.mesh.devices.note(f"Sample at step {step}:\n{sample_text(self._model)}")


def sample_text(model: Model) -> str:
    return model.sample([""], SamplingOptions(temperature=0.8))[0]["text"]
