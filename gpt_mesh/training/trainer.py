"""The host's side of a step: feeding each device, the learning rate, and float16's loss scale."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.config import Config
from gpt_mesh.data import Batch
from gpt_mesh.mesh.shim import tf
from gpt_mesh.ops.random import key_of
from gpt_mesh.optim import learning_rate
from gpt_mesh.placement import PlacedModel
from gpt_mesh.placement.model import document_starts, pad_rows
from gpt_mesh.step.graph import Batching
from gpt_mesh.step.program import TrainStep, repeated

_STEPS_TO_DOUBLE_SCALE = 1000
_LARGEST_SCALE = 2.0**24


@dataclass(frozen=True)
class Result:
    loss: float
    grad_norm: float
    lr: float
    stop: bool
    grad_norms: dict[str, float]  # By parameter, with `log_grads`.

    @property
    def is_finite(self) -> bool:
        """If not, the step changed nothing."""
        return math.isfinite(self.loss + self.grad_norm)


class Trainer:
    def __init__(self, config: Config, model: PlacedModel, batching: Batching, eos_id: int | None) -> None:
        """The optimizer's state starts as zeros. `eos_id` is for masking attention across documents."""
        self._config, self._batching, self._eos_id = config, batching, eos_id
        self.mesh, self._scales_loss = model.mesh, model.dtype == tf.float16
        step = TrainStep(config, model.storage, batching, model.dtype.name)
        self.slots = {name: self.mesh.variable(sharding) for name, sharding in step.slots.items()}
        self._logged = list(step.weights) if config.optimizer.log_grads else []
        self.state = model.weights | self.slots
        # The loss scale is decided on the host, between steps.
        self.steps_per_call = 1 if self._scales_loss else self.mesh.steps_per_call
        self._program = self.mesh.program(step if self.steps_per_call == 1 else repeated(step), self.state)

        layout, size = self.mesh.layout, config.batch_size
        share = layout.share(size)
        firsts = [layout.index(number, model.storage.batch_axes) * share for number in self.mesh.local]
        spans = [range(first, min(first + share, size)) for first in firsts]
        self.rows = sorted({row for span in spans for row in span}) or [0]  # This process's rows of a batch.
        self._picks = [np.searchsorted(self.rows, span) for span in spans]

    def run(self, batches: Sequence[Batch], progress: Progress, stop: bool = False) -> list[Result]:
        """Takes the steps that follow `progress.step`, one for each batch of this process's `rows`."""
        results = self._call(batches, progress, stop)
        if self._scales_loss:
            # An overflow retries the batch at a lower scale, so float16 skips no data.
            while not results[0].is_finite and math.isfinite(results[0].loss) and progress.loss_scale > 1:
                progress.loss_scale, progress.steps_at_scale = progress.loss_scale / 2, 0
                results = self._call(batches, progress, stop)
            progress.steps_at_scale += 1
            if progress.steps_at_scale == _STEPS_TO_DOUBLE_SCALE:
                progress.loss_scale, progress.steps_at_scale = min(2 * progress.loss_scale, _LARGEST_SCALE), 0
        return results

    def _call(self, batches: Sequence[Batch], progress: Progress, stop: bool) -> list[Result]:
        config, scale = self._config, progress.loss_scale if self._scales_loss else 1.0
        rates = [
            learning_rate(config.optimizer, config.run.train_steps, progress.step + i)
            for i in range(len(batches))
        ]
        steps = [
            self._feeds(batch, progress.step + i + 1, [rates[i], scale, stop])
            for i, batch in enumerate(batches)
        ]
        if self.steps_per_call == 1:
            outputs = self._program(steps[0])[0].numpy()[None]
        else:
            outputs = self._program([self._stacked(feeds) for feeds in zip(*steps, strict=True)])[0].numpy()
        return [
            Result(loss, norm, lr, bool(stops), dict(zip(self._logged, norms, strict=False)))
            for (loss, stops, norm, *norms), lr in zip(outputs.tolist(), rates, strict=False)
        ]

    def _feeds(self, batch: Batch, number: int, scalars: list[float]) -> list[dict[str, np.ndarray]]:
        rows = {"ids": batch.ids, "weights": batch.weights}
        if self._eos_id is not None:
            rows["starts"] = document_starts(batch.ids[:, :-1], self._eos_id)
        common = {
            "noise": np.array(key_of(self._config.run.seed, number), np.int32),
            "scalars": np.array([number, *scalars], np.float32),
        }
        return [
            common | {name: pad_rows(x[pick], self._batching.rows) for name, x in rows.items()}
            for pick in self._picks
        ]

    def _stacked(self, feeds: Sequence[dict[str, np.ndarray]]) -> dict:
        stacks = {
            name: pad_rows(np.stack([step[name] for step in feeds]), self.steps_per_call) for name in feeds[0]
        }
        return {"count": np.array(len(feeds), np.int32), "steps": stacks}
