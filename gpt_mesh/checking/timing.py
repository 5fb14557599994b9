"""A short measurement of each thing that a run does, on made-up data. It writes no file of the run."""

import dataclasses
import time
from collections.abc import Callable

import numpy as np

from gpt_mesh.checking.trial import Trial
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.planning.forecast import Timings, Workload, estimated
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import Plan
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.prompts import Prompts
from gpt_mesh.sampling.sampler import Sampler
from gpt_mesh.tokenizer import Tokenizer
from gpt_mesh.training.workload import eval_batch_size

_LONGEST_STEP = 5.0  # Seconds by the cost model. Of a longer step, only a part is timed.
_TIMED_SECONDS = 4.0
_LEAST_STEPS = 2
_LONGEST_SAMPLE = 1.0
_LEAST_SAMPLED_TOKENS = 16


def measure(
    machine: Machine, plan: Plan, work: Workload, tokenizer: Tokenizer | None, started: float
) -> Timings:
    """`started` is the `perf_counter` from which this process has done what a starting run does."""
    short, assumed = shortened(plan), estimated(plan)
    with plain_errors():
        trial = _TimedTrial(machine, short)
        trial.train(1)
        start, step = time.perf_counter() - started, trial.seconds_per_step(work.steps)
        start -= step
        row = token = 0.0
        if work.evaluated_rows:
            rows = min(eval_batch_size(plan.config), work.evaluated_rows)
            setup, row = trial.time_scoring(rows if short is plan else min(rows, short.config.batch_size))
            start += setup
        if work.sampled_tokens and tokenizer:
            affordable = max(_LEAST_SAMPLED_TOKENS, int(_LONGEST_SAMPLE / assumed.sampled_token))
            setup, token = trial.time_sampling(tokenizer, min(affordable, SamplingOptions.max_new_tokens))
            start += setup
    # The cost model knows which part of a step grows with the batch, and which does not, such as the update.
    return Timings(
        start, step * plan.estimate.seconds / short.estimate.seconds, row, token, assumed.saved_byte
    )


def shortened(plan: Plan) -> Plan:
    """The plan itself if its step is short; else one with fewer micro-batches, and failing that, a smaller one."""
    batching = plan.batching
    rows = max(1, int(batching.size * _LONGEST_STEP / plan.estimate.seconds))
    if rows >= batching.size:
        return plan
    micro_batch = min(rows, batching.micro_batch)
    batching = dataclasses.replace(batching, micro_batch=micro_batch, count=rows // micro_batch)
    config = plan.config.replace(train_batch_size=batching.size * plan.layout.parts("batch"))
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

    def time_scoring(self, rows: int) -> tuple[float, float]:
        model = self.config.model
        ids = np.random.default_rng(0).integers(model.vocab_size, size=(rows, model.n_ctx + 1))
        eos_id = 0 if self.config.data.mask_documents else None
        return _setup_and_unit(lambda: len(self._session.scorer.score(ids, eos_id)[0]))

    def time_sampling(self, tokenizer: Tokenizer, tokens: int) -> tuple[float, float]:
        sampler = Sampler(self._session.model, Prompts(tokenizer, self.config.model.vocab_size), 1)
        options = SamplingOptions(max_new_tokens=tokens, seed=0)
        return _setup_and_unit(lambda: len(sampler.generate([""], options)[0]["ids"]))


def _setup_and_unit(action: Callable[[], int]) -> tuple[float, float]:
    """The seconds that only a first call takes, and those for each of the units that `action` counts."""
    seconds = []
    for _ in range(2):
        started, units = time.perf_counter(), action()
        seconds.append(time.perf_counter() - started)
    return max(0.0, seconds[0] - seconds[1]), seconds[1] / max(1, units)
