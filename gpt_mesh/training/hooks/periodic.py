"""Evaluating and sampling at intervals."""

from typing import Any

import msgspec

from gpt_mesh import files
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
        self._model, self._task, self._results = model, task, results
        self._every, self._last_step = every, last_step

    def run(self, step: int) -> dict[str, Any]:
        result = self._results[self._task] = self._evaluation(self._model)
        if "rollouts" in result and self._model.placed.mesh.devices.is_chief:
            files.make_dirs(folder := files.join(self._model.config.model_path, "rollouts"))
            content = msgspec.json.encode({"version": 1, "step": step, "rollouts": result["rollouts"]})
            files.write_bytes(files.join(folder, f"{step:08d}.json"), msgspec.json.format(content))
        return result

    def measure(self, metrics: dict[str, Any]) -> dict[str, Any]:
        if metrics["step"] % self._every and metrics["step"] != self._last_step:
            return {}
        result = self.run(metrics["step"])
        if self._task != "loss":
            keys = [key for key in ("accuracy", "accuracy_norm", "loss") if key in result]
            return {f"eval_{self._task}_{key}": result[key] for key in keys}
        names = ["loss", "reward", "reply_tokens", *self._model.scorer.objective.declared.metrics]
        own = {f"eval_{key}": result[key] for key in names if key in result}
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
