"""Evaluating and sampling at intervals."""

from typing import Any

from gpt_mesh.evaluation.request import Request
from gpt_mesh.hook import Hook, Observer
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.session import Session


class Periodic(Observer):
    """Acts every so many steps and at the last one; never if the interval is 0."""

    def __init__(self, session: Session, every: int, last_step: int) -> None:
        self.session, self.every, self.last_step = session, every, last_step

    def after_step(self, metrics: dict[str, Any]) -> None:
        if self.every and (metrics["step"] % self.every == 0 or metrics["step"] == self.last_step):
            self.act(metrics)

    def act(self, metrics: dict[str, Any]) -> None:
        raise NotImplementedError


class Evaluate(Periodic):
    def __init__(self, session: Session, every: int, last_step: int) -> None:
        """A run that starts from a trained model is evaluated here too, before its first step."""
        super().__init__(session, every, last_step)
        if every and session.config.run.init_from and not session.step:
            session.progress.eval_loss_before = loss = self._result()["loss"]
            session.say(f"step 0/{last_step} | eval_loss {loss:.4f}")

    def after_step(self, metrics: dict[str, Any]) -> None:
        if metrics["step"] == 1 and self.session.progress.eval_loss_before is not None:
            metrics["eval_loss_before"] = self.session.progress.eval_loss_before
        super().after_step(metrics)

    def act(self, metrics: dict[str, Any]) -> None:
        result = self._result()
        metrics["eval_loss"] = self.session.progress.eval_loss = result["loss"]
        metrics |= {f"eval_loss/{name}": loss for name, loss in (result.get("sources") or {}).items()}

    def _result(self) -> dict[str, Any]:
        config = self.session.config
        return self.session.evaluate(Request.of(config, "loss", None, steps=config.run.eval_steps))


class Benchmarks(Periodic):
    def act(self, metrics: dict[str, Any]) -> None:
        for task in self.session.config.run.benchmarks:
            result = self.session.evaluate(Request.of(self.session.config, task, None))
            for key in "accuracy", "accuracy_norm", "loss":
                if key in result:
                    metrics[f"eval_{task}_{key}"] = result[key]


def evaluations(session: Session, every: int, last_step: int) -> list[Hook]:
    run, inputs = session.config.run, session.inputs
    # Tasks that were asked for are never left out: with no interval they run at the last step.
    benchmarks = Benchmarks(session, every or last_step, last_step)
    if run.eval_steps and inputs.has_data and inputs.corpus.has_held_out:
        return [Evaluate(session, every, last_step), benchmarks]
    if run.eval_steps and run.steps_per_eval and not run.benchmarks:
        session.say(
            "There is no held-out data, so steps_per_eval has nothing to evaluate. Set eval_datasets."
        )
    return [benchmarks]


class Sample(Periodic):
    def act(self, metrics: dict[str, Any]) -> None:
        if metrics["step"] != self.last_step:  # The finished model is the caller's to sample.
            self.session.say(f"Sample at step {metrics['step']}:\n{sample_text(self.session)}")


def sample_text(session: Session) -> str:
    return session.sample([""], SamplingOptions(temperature=0.8))[0]["text"]
