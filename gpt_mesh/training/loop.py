"""The training loop. All that is not a step is a hook."""

import itertools
import signal
import time
from collections.abc import Iterator, Sequence
from typing import Any

from gpt_mesh.checkpoint.source import Progress
from gpt_mesh.config import Config
from gpt_mesh.data import Batch
from gpt_mesh.errors import RunError
from gpt_mesh.hook import Hook
from gpt_mesh.text.progress import note
from gpt_mesh.training.trainer import Result, Trainer

MOST_SKIPPED_STEPS = 10


def train(
    trainer: Trainer,
    config: Config,
    progress: Progress,
    batches: Iterator[Batch],
    last_step: int,
    hooks: Sequence[Hook],
    signals: Sequence[int],
) -> int | None:
    """Runs until `last_step`, the end of the data, or one of `signals` arrives, which it then returns."""
    tokens, skipped = config.batch_size * config.model.n_ctx, 0
    while progress.step < last_step:
        started = time.perf_counter()
        group = list(itertools.islice(batches, _steps_at_once(trainer, config, progress.step, last_step)))
        if not group:
            note(f"The input_fn's dataset ended at step {progress.step}. For more steps, make it repeat().")
            break
        waited = time.perf_counter() - started
        results = trainer.run(group, progress, stop=bool(signals))
        seconds = time.perf_counter() - started
        for result in results:
            skipped = 0 if result.is_finite else skipped + 1
            if skipped:
                _report_skip(result, progress.step + 1, skipped)
            progress.step += 1
            progress.position += 0 if config.data.overfit_batch else config.batch_size
            progress.tokens += tokens
            progress.eval_loss = None
            metrics: dict[str, Any] = {
                "step": progress.step,
                "loss": result.loss,
                "grad_norm": result.grad_norm,
                "lr": result.lr,
                "tokens": progress.tokens,
                "tokens_per_second": tokens * len(results) / seconds,
                "data_wait_seconds": waited / len(results),
                **{f"grad_norm/{name}": norm for name, norm in result.grad_norms.items()},
            }
            for hook in hooks:
                hook.after_step(metrics)
        # Several processes must stop at the same step, so they hear of a signal through the next one.
        if results[-1].stop or (signals and trainer.mesh.devices.processes == 1):
            return signals[0] if signals else signal.SIGTERM
    return None


def intervals(config: Config) -> dict[str, int]:
    """The steps between each thing that needs the weights as they are at that step; 0 is never."""
    run = config.run
    evaluate = run.steps_per_checkpoint if run.steps_per_eval is None else run.steps_per_eval
    return {"save": run.steps_per_checkpoint, "evaluate": evaluate, "sample": run.steps_per_sample}


def _steps_at_once(trainer: Trainer, config: Config, step: int, last_step: int) -> int:
    if trainer.steps_per_call == 1:
        return 1
    to_next = [every - step % every for every in intervals(config).values() if every]
    return min(trainer.steps_per_call, last_step - step, *to_next)


def _report_skip(result: Result, step: int, skipped: int) -> None:
    what = f"the loss is {result.loss:.4g} and the gradient norm {result.grad_norm:.4g}"
    if skipped < MOST_SKIPPED_STEPS:
        note(f"Step {step} changed nothing: {what}.")
        return
    raise RunError(
        f"Step {step}: {what}, and the {skipped - 1} steps before were not finite either, so the run has diverged. "
        f"No such value reached the weights or a checkpoint. Resume with a lower lr (it was {result.lr:.3g}), "
        "more warmup_steps, gradient_clipping=1 or precision=float32."
    )
