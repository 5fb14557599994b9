"""The host's side of a step: feeding each device, queueing calls, and reading their results."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.data import Batch
from gpt_mesh.mesh.programs import Mesh, State
from gpt_mesh.ops.random import key_of
from gpt_mesh.optim import learning_rate
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.placement.model import pad_rows
from gpt_mesh.step import repeat
from gpt_mesh.step.graph import TrainingGraph
from gpt_mesh.step.program import TrainStep
from gpt_mesh.step.records import Metrics, Scalars
from gpt_mesh.training import loss_scale


@dataclass(frozen=True)
class Call:
    """Steps that the devices take in one go: one for each batch of this process's rows."""

    batches: Sequence[Batch]
    done: int  # The steps before them.
    stop: bool = False
    data_wait_seconds: float = 0.0


@dataclass(frozen=True)
class Result:
    metrics: Metrics
    lr: float
    seconds: float  # Without those in which hooks held the step up.
    data_wait_seconds: float


class _Queued(NamedTuple):
    call: Call
    since: float
    output: Future


class Trainer:
    def __init__(self, graph: TrainingGraph, mesh: Mesh, state: State, eos_id: int | None) -> None:
        """`eos_id` is for masking attention across documents."""
        self.mesh, self._config, self._batching = mesh, graph.config, graph.batching
        self._boundaries = Boundaries(eos_id, graph.config.data.restart_positions)
        self._boundary_columns = graph.boundary_columns
        self._step, self._scales_loss = TrainStep(graph), graph.precision == "float16"
        self.steps_per_call = repeat.steps_per_call(graph, mesh.devices.kind)
        scratch = {name: mesh.variable(sharding) for name, sharding in self._step.scratch.items()}
        function = self._step if self.steps_per_call == 1 else repeat.repeated(self._step)
        self._program = mesh.program(function, {**state, **scratch})
        self._queued: deque[_Queued] = deque()
        self._finished_at = 0.0

        size, share = self._config.batch_size, mesh.layout.share(self._config.batch_size)
        firsts = [mesh.layout.index(number, graph.storage.batch_axes) * share for number in mesh.local]
        spans = [range(first, min(first + share, size)) for first in firsts]
        self.local_rows = sorted({row for span in spans for row in span}) or [0]  # Of a step's whole batch.
        self._device_rows = [np.searchsorted(self.local_rows, span) for span in spans]  # Of the local ones.

    @property
    def queued_steps(self) -> int:
        return sum(len(queued.call.batches) for queued in self._queued)

    def can_run_ahead(self, progress: Progress) -> bool:
        """Whether another call may be queued now, before the result of the last is known."""
        doubles_scale = self._scales_loss and loss_scale.doubles_next(progress)
        return self.mesh.has_queue and len(self._queued) == 1 and not doubles_scale

    def queue(self, call: Call, progress: Progress) -> None:
        now = time.perf_counter()
        self._queued.append(_Queued(call, now, self._launch(call, progress, is_early=bool(self._queued))))

    def finish(self, progress: Progress) -> list[Result]:
        """Waits for the oldest call in the queue."""
        call, since, future = self._queued[0]
        output, finished_at = future.result()
        self._queued.popleft()
        if self._scales_loss:
            # An overflow is retried at a lower scale, so float16 skips no data. Later calls are then redone too.
            redone = [] if self._metrics(output).is_finite else [queued.call for queued in self._queued]
            if redone:
                self.abandon()
            while loss_scale.back_off(progress, self._metrics(output)):
                output, finished_at = self._launch(call, progress, is_early=False).result()
            loss_scale.count_step(progress)
            for later in redone:
                self.queue(later, progress)
        seconds = finished_at - max(since - call.data_wait_seconds, self._finished_at)
        self._finished_at, count = finished_at, len(call.batches)
        return [
            Result(self._metrics(row), self._rate(done), seconds / count, call.data_wait_seconds / count)
            for done, row in enumerate(np.atleast_2d(output)[:count], call.done)
        ]

    def abandon(self) -> int:
        """Lets the queued calls end unseen. Returns their steps, which the variables may now include."""
        wait([queued.output for queued in self._queued])
        steps = self.queued_steps
        self._queued.clear()
        return steps

    def _launch(self, call: Call, progress: Progress, is_early: bool) -> Future:
        scale = progress.loss_scale if self._scales_loss else 1.0
        steps = [
            self._feeds(batch, Scalars(done + 1, self._rate(done), scale, call.stop, is_early))
            for done, batch in enumerate(call.batches, call.done)
        ]
        feeds = steps[0] if self.steps_per_call == 1 else repeat.stacked_feeds(steps, self.steps_per_call)
        return self.mesh.queue(self._program, feeds)

    def _feeds(self, batch: Batch, scalars: Scalars) -> list[dict[str, np.ndarray]]:
        """One step's inputs, for each local device."""
        columns = {"ids": batch.ids, "weights": batch.weights}
        if self._boundary_columns:
            found = self._boundaries.columns(batch.ids[:, :-1], batch.firsts)
            columns |= {name: found[name] for name in self._boundary_columns}
        common = {
            "rng_key": np.array(key_of(self._config.run.seed, scalars.number), np.int32),
            "scalars": scalars.pack(),
        }
        return [
            common | {name: pad_rows(x[rows], self._batching.size) for name, x in columns.items()}
            for rows in self._device_rows
        ]

    def _rate(self, done: int) -> float:
        return learning_rate(self._config.optimizer, self._config.run.train_steps, done)

    def _metrics(self, output: np.ndarray) -> Metrics:
        return Metrics.unpack(output, self._step.logged)
