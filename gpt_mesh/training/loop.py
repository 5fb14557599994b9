"""The training loop. All that is not a step is a hook."""

import itertools
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.config import Config
from gpt_mesh.console import note
from gpt_mesh.data import Batch
from gpt_mesh.hook import Hook
from gpt_mesh.training import signals
from gpt_mesh.training.intervals import Intervals
from gpt_mesh.training.trainer import Call, Result, Trainer


@dataclass
class Loop:
    trainer: Trainer
    config: Config
    progress: Progress
    batches: Iterator[Batch]
    last_step: int
    hooks: Sequence[Hook]
    is_over: Callable[[], bool] = lambda: False  # The same in all processes: more steps would be of no use.
    is_late: Callable[[], bool] = lambda: False  # In this process: time is running out.
    received: int | None = None  # The signal that stopped it.
    was_cut_short: bool = False  # By a signal or by the time, with steps left to take.

    def run(self) -> None:
        """Runs until `last_step`, the end of the data or a stop."""
        with signals.caught() as caught:
            try:
                was_asked = self.take_steps(lambda: bool(caught) or self.is_late())
            finally:
                self.progress.step += self.trainer.abandon()
            self.was_cut_short = was_asked and self.progress.step < self.last_step and not self.is_over()
            if was_asked and self.trainer.mesh.sum_over_processes(bool(caught))[0]:
                self.received = caught[0] if caught else signal.SIGTERM
            for hook in self.hooks:
                hook.end()

    def take_steps(self, asks_to_stop: Callable[[], bool] = lambda: False) -> bool:
        """Returns whether it was asked to stop, here or in another process."""
        trainer, progress, intervals = self.trainer, self.progress, Intervals.of(self.config)
        # All processes must queue alike, though their hooks may differ.
        (always_waits,) = trainer.mesh.sum_over_processes(any(hook.needs_weights for hook in self.hooks))
        was_asked = is_stopping = False
        while trainer.queued_steps or (progress.step < self.last_step and not is_stopping):
            if not trainer.queued_steps:
                self._queue(intervals, asks_to_stop())
                continue
            ends = progress.step + trainer.queued_steps
            waits = always_waits or is_stopping or ends >= self.last_step or intervals.pauses_at(ends)
            if not waits and trainer.can_run_ahead(progress):
                self._queue(intervals, asks_to_stop())
            for result in trainer.finish(progress):
                metrics = self._advance(result)
                for hook in self.hooks:
                    hook.after_step(metrics)
            # Several processes must stop at the same step, so they hear of a request through a later one.
            was_asked |= result.metrics.stop or (trainer.mesh.devices.processes == 1 and asks_to_stop())
            is_stopping |= was_asked or self.is_over()
        return was_asked

    def _queue(self, intervals: Intervals, stop: bool) -> None:
        done, started = self.progress.step + self.trainer.queued_steps, time.perf_counter()
        count = min(self.trainer.steps_per_call, self.last_step - done, *intervals.steps_left(done))
        if batches := list(itertools.islice(self.batches, count)):
            self.trainer.queue(Call(batches, done, stop, time.perf_counter() - started), self.progress)
        else:
            note(f"The input_fn's dataset ended at step {done}. For more steps, make it repeat().")
            self.last_step = done

    def _advance(self, result: Result) -> dict[str, Any]:
        """Counts a step, and returns its metrics."""
        config, progress = self.config, self.progress
        tokens = config.batch_size * config.model.n_ctx
        progress.step += 1
        progress.position += 0 if config.data.overfit_batch else config.batch_size
        progress.tokens += tokens
        progress.eval_loss = None
        return {
            "step": progress.step,
            "loss": result.metrics.loss,
            "grad_norm": result.metrics.grad_norm,
            "lr": result.lr,
            "tokens": progress.tokens,
            "tokens_per_second": tokens / result.seconds,
            "data_wait_seconds": result.data_wait_seconds,
            **{f"grad_norm/{name}": norm for name, norm in result.metrics.grad_norms.items()},
        }
