"""A short measurement of each thing that a run does. It writes no file of the run."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any

from gpt_mesh.checking.trial import Trial
from gpt_mesh.evaluating import evaluation_of
from gpt_mesh.evaluation.request import Request
from gpt_mesh.inputs import Inputs
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.planning.forecast import Timings, Workload, estimated
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import Plan
from gpt_mesh.sampling.options import SamplingOptions

_LONGEST_STEP = 5.0  # Seconds by the cost model. Of a longer step, only a part is timed.
_TIMED_SECONDS = 4.0
_LEAST_STEPS = 2
_LONGEST_SAMPLE = 1.0
_LEAST_SAMPLED_TOKENS = 16


def measure(machine: Machine, plan: Plan, work: Workload, inputs: Inputs | None, started: float) -> Timings:
    """`started` is the `perf_counter` from which this process has done what a starting run does.

    Without `inputs` whose data can be opened, evaluations and samples are not timed but derived from the step.
    """
    short = shortened(plan)
    with plain_errors():
        trial = _TimedTrial(machine, short)
        trial.train(1)
        start, step = time.perf_counter() - started, trial.seconds_per_step(work.steps)
    # The cost model knows which part of a step grows with the batch, and which does not, such as the update.
    whole_step = step * plan.estimate.seconds / short.estimate.seconds
    timings = dataclasses.replace(estimated(plan, whole_step), start=start - step)
    if inputs is None:
        return timings
    model = dataclasses.replace(trial.state.model, inputs=inputs)  # With the run's data and tokenizer.
    if work.evaluated_rows:
        rows = min(plan.config.run.eval_batch_size, inputs.data.corpus.held_out_sequences)
        rows = rows if short is plan else min(rows, short.config.batch_size)
        evaluate = evaluation_of(inputs, Request.of(plan.config, "loss", None, limit=rows))
        setup, seconds, _ = _twice(lambda: evaluate(model))
        timings = dataclasses.replace(timings, start=timings.start + setup, evaluated_row=seconds / rows)
    if work.sampled_tokens:
        affordable = max(_LEAST_SAMPLED_TOKENS, int(_LONGEST_SAMPLE / timings.sampled_token))
        options = SamplingOptions(max_new_tokens=min(affordable, SamplingOptions.max_new_tokens))
        setup, seconds, (sample,) = _twice(lambda: model.sample([""], options))
        token = seconds / max(1, len(sample["ids"]))
        timings = dataclasses.replace(timings, start=timings.start + setup, sampled_token=token)
    return timings


def shortened(plan: Plan) -> Plan:
    """The plan itself if its step is short; else one with fewer micro-batches, and failing that, a smaller one."""
    batching = plan.batching
    rows = max(1, int(batching.size * _LONGEST_STEP / plan.estimate.seconds))
    if rows >= batching.size:
        return plan
    micro_batch = min(rows, batching.micro_batch)
    batching = dataclasses.replace(batching, micro_batch=micro_batch, count=rows // micro_batch)
    replies = plan.config.model.declaration.replies
    config = plan.config.replace(
        train_batch_size=max(1, batching.size * plan.layout.parts("batch") // replies)
    )
    return Plan.of(config, plan.hardware, plan.layout, batching)


class _TimedTrial(Trial):
    def seconds_per_step(self, most_steps: int) -> float:
        """Over a few seconds, in ever longer spans, since a GPU queues the steps within one."""
        steps, seconds = 0, 0.0
        while steps < _LEAST_STEPS or (seconds < _TIMED_SECONDS and steps < most_steps):
            count = max(1, min(steps, int((_TIMED_SECONDS - seconds) * steps / seconds))) if steps else 1
            started = time.perf_counter()
            self.train(count)
            # All processes must take the same number of steps.
            (spent,) = self.mesh.sum_over_processes(time.perf_counter() - started)
            steps, seconds = steps + count, seconds + spent / self.mesh.devices.processes
        return seconds / steps


def _twice(action: Callable[[], Any]) -> tuple[float, float, Any]:
    """The seconds that only a first call takes, those that every call takes, and the result."""
    seconds = []
    for _ in range(2):
        started, result = time.perf_counter(), action()
        seconds.append(time.perf_counter() - started)
    return max(0.0, seconds[0] - seconds[1]), seconds[1], result
