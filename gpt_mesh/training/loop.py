"""The training loop. All that is not a step is a hook."""

import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from gpt_mesh.console import note
from gpt_mesh.data import Batch
from gpt_mesh.errors import Halt, InputError
from gpt_mesh.training import signals
from gpt_mesh.training.hooks.observer import Observer
from gpt_mesh.training.hooks.user import UserHooks
from gpt_mesh.training.intervals import Intervals
from gpt_mesh.training.state import TrainState
from gpt_mesh.training.trainer import Call, Result


@dataclass
class Loop:
    state: TrainState
    batches: Iterator[Batch]
    last_step: int
    hooks: Sequence[Observer]
    users: UserHooks = field(default_factory=UserHooks)
    metrics: dict[str, Any] = field(default_factory=dict)  # The latest step's.
    received: int | None = None  # The signal that stopped it.
    was_cut_short: bool = False  # By a signal or by the time, with steps left to take.
    _halt: Halt | None = None

    def run(self) -> None:
        """Runs until `last_step`, the end of the data or a stop."""
        state = self.state
        with signals.caught() as caught:
            try:
                was_asked = self.take_steps(
                    lambda: bool(caught) or any(hook.asks_to_stop() for hook in self.hooks)
                )
            finally:
                state.abandon_queue()
            self.was_cut_short = was_asked and state.progress.step < self.last_step and not state.is_over
            if was_asked and state.mesh.sum_over_processes(bool(caught))[0]:
                self.received = caught[0] if caught else signal.SIGTERM
            for end in [hook.end for hook in self.hooks] + [hook.end for hook in self.users.hooks]:
                end()
        if self._halt:
            step = state.progress.step
            raise InputError(
                f"{self._halt}" + f" Step {step} is saved, and the same command goes on from it." * bool(step)
            )

    def take_steps(self, asks_to_stop: Callable[[], bool] = lambda: False) -> bool:
        """Returns whether it was asked to stop, here or in another process."""
        state, trainer, intervals = self.state, self.state.trainer, Intervals.of(self.state.config)
        # All processes must queue alike, though their hooks may differ.
        (always_waits,) = state.mesh.sum_over_processes(
            self.users.needs_weights or any(hook.needs_weights for hook in self.hooks)
        )
        was_asked = is_stopping = False
        while trainer.queued_steps or (state.progress.step < self.last_step and not is_stopping):
            if not trainer.queued_steps:
                self._queue(asks_to_stop())
                continue
            ends = state.progress.step + trainer.queued_steps
            waits = always_waits or is_stopping or ends >= self.last_step or intervals.pauses_at(ends)
            if not waits and trainer.can_run_ahead():
                self._queue(asks_to_stop())
            self._after(result := trainer.finish())
            # Several processes must stop at the same step, so they hear of a request through a later one.
            was_asked |= result.metrics.stop or (state.mesh.devices.processes == 1 and asks_to_stop())
            is_stopping |= was_asked or state.is_over
        return was_asked

    def _queue(self, stop: bool) -> None:
        trainer, started = self.state.trainer, time.perf_counter()
        done = self.state.progress.step + trainer.queued_steps
        try:
            batch = next(self.batches, None)
        except Halt as halt:
            self._halt, self.last_step = halt, done
            return
        if batch:
            trainer.queue(Call(batch, done, stop, time.perf_counter() - started))
        else:
            note(f"The input_fn's dataset ended at step {done}. For more steps, make it repeat().")
            self.last_step = done

    def _after(self, result: Result) -> None:
        own = self.state.count(result)
        self.metrics = dict(own)
        for hook in self.hooks:
            try:
                self.metrics |= hook.measure(own)
            except Halt as halt:
                self._halt, self.last_step = halt, own["step"]
        self.state.judge(self.metrics)
        try:
            self.users.add_to(self.metrics)
        finally:  # A step is logged and saved even if a user's hook fails in it.
            for hook in self.hooks:
                hook.after_step(self.metrics)
