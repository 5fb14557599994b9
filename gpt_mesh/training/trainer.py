"""The host's side of a step: feeding each device, queueing calls, and reading their results."""

import time
from collections import deque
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
from gpt_mesh.step.graph import TrainingGraph
from gpt_mesh.step.program import TrainStep
from gpt_mesh.step.records import Metrics, Scalars
from gpt_mesh.training.loss_scale import LossScale


@dataclass(frozen=True)
class Call:
    """A step that the devices are to take."""

    batch: Batch  # This process's rows.
    done: int  # The steps before it.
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
    def __init__(self, graph: TrainingGraph, mesh: Mesh, state: State, boundaries: Boundaries) -> None:
        self.mesh, self._config, self._batching = mesh, graph.config, graph.batching
        self._boundaries, self._boundary_columns = boundaries, graph.boundary_columns
        self.loss_scale = LossScale(Progress.loss_scale, 0)  # It is used only in float16.
        self._step, self._scales_loss = TrainStep(graph), graph.precision == "float16"
        scratch = {name: mesh.variable(sharding) for name, sharding in self._step.scratch.items()}
        self._program = mesh.program(self._step, {**state, **scratch})
        self._queued: deque[_Queued] = deque()
        self._finished_at = 0.0

        size, share = self._config.rows, mesh.layout.share(self._config.rows)
        firsts = [mesh.layout.index(number, graph.storage.batch_axes) * share for number in mesh.local]
        spans = [range(first, min(first + share, size)) for first in firsts]
        self.local_rows = sorted({row for span in spans for row in span}) or [0]  # Of a step's whole batch.
        self._device_rows = [np.searchsorted(self.local_rows, span) for span in spans]  # Of the local ones.

    @property
    def queued_steps(self) -> int:
        return len(self._queued)

    def can_run_ahead(self) -> bool:
        """Whether another call may be queued now, before the result of the last is known."""
        doubles_scale = self._scales_loss and self.loss_scale.doubles_next
        return self.mesh.has_queue and len(self._queued) == 1 and not doubles_scale

    def queue(self, call: Call) -> None:
        now = time.perf_counter()
        self._queued.append(_Queued(call, now, self._launch(call, is_early=bool(self._queued))))

    def finish(self) -> Result:
        """Waits for the oldest call in the queue."""
        call, since, future = self._queued[0]
        output, finished_at = future.result()
        self._queued.popleft()
        if self._scales_loss:
            # An overflow is retried at a lower scale, so float16 skips no data. Later calls are then redone too.
            redone = [] if self._metrics(output).is_finite else [queued.call for queued in self._queued]
            if redone:
                self.abandon()
            while self.loss_scale.back_off(self._metrics(output)):
                output, finished_at = self._launch(call, is_early=False).result()
            self.loss_scale.count_step()
            for later in redone:
                self.queue(later)
        seconds = finished_at - max(since - call.data_wait_seconds, self._finished_at)
        self._finished_at = finished_at
        return Result(self._metrics(output), self._rate(call.done), seconds, call.data_wait_seconds)

    def abandon(self) -> int:
        """Lets the queued calls end unseen. Returns their steps, which the variables may now include."""
        wait([queued.output for queued in self._queued])
        steps = self.queued_steps
        self._queued.clear()
        return steps

    def _launch(self, call: Call, is_early: bool) -> Future:
        scale = self.loss_scale.value if self._scales_loss else 1.0
        scalars = Scalars(call.done + 1, self._rate(call.done), scale, call.stop, is_early)
        return self.mesh.queue(self._program, self._feeds(call.batch, scalars))

    def _feeds(self, batch: Batch, scalars: Scalars) -> list[dict[str, np.ndarray]]:
        """One step's inputs, for each local device."""
        columns = {name: x for name, x in batch.items() if name not in ("firsts", "shared")}
        if self._boundary_columns:
            ids = batch["ids"][:, :-1]
            shared = batch.get("shared", np.zeros_like(ids)) if "prefixes" in self._boundary_columns else None
            found = self._boundaries.columns(ids, batch.get("firsts"), shared)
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
        return Metrics.unpack(output, self._step.metric_names)
