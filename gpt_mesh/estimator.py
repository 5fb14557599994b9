"""The public face of a session: train, evaluate, sample and export a model that a config describes."""

import os
import signal
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gpt_mesh.config import Config
from gpt_mesh.config.declare import of_kind
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation.request import Request
from gpt_mesh.evaluation.scorer import checked_ids
from gpt_mesh.export import formats, output
from gpt_mesh.exporting import exported
from gpt_mesh.held_out import InputFn
from gpt_mesh.hook import Hook
from gpt_mesh.inputs import Inputs
from gpt_mesh.mesh.cluster import process_place
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.sampling import filling
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.prompts import Prompt, as_prompts
from gpt_mesh.session import Session
from gpt_mesh.training import clock, ending
from gpt_mesh.training.hooks.best import stops_early
from gpt_mesh.training.run import Run


class Estimator:
    """Uses the newest checkpoint in `model_path`; without one, `init_from`; without that, fresh weights."""

    def __init__(self, config: Config | Inputs) -> None:
        if not isinstance(config, Config | Inputs):
            raise InputError(
                'Estimator takes a Config, such as Config.load("tiny"). For a stored model, use Estimator.load.'
            )
        self._session = Session(config if isinstance(config, Inputs) else Inputs.of(config))
        self._run: Run | None = None

    @classmethod
    def load(
        cls,
        model: str | os.PathLike,
        /,
        config: str | os.PathLike | None = None,
        *,
        best: bool = False,
        **overrides: Any,
    ) -> "Estimator":
        """Opens a stored model. `config` is the JSON file of one whose folder does not describe it.

        Of a run's folder it takes the last checkpoint, or with `best` the one with the lowest held-out loss.
        """
        config_file = os.fspath(config) if config else None
        return cls(Inputs.stored(os.fspath(model), config_file, overrides, of_kind("best", best, bool)))

    @property
    def config(self) -> Config:
        """The settings in force, with what a stored model or the tokenizer decides filled in."""
        return self._session.config

    def train(
        self, input_fn: InputFn | None = None, max_steps: int | None = None, hooks: Sequence[Hook] = ()
    ) -> "Estimator":
        """Trains up to step `max_steps`, or to the config's length, going on from the newest checkpoint."""
        started, has_input_fn = clock.start(), input_fn is not None
        max_steps = None if max_steps is None else of_kind("max_steps", max_steps, int)
        _check_input_fn(input_fn)
        hooks = _checked_hooks(hooks)
        if (
            not (has_input_fn or self._run)
            and (fitted := self._session.inputs.for_training()) is not self._session.inputs
        ):
            self._session = Session(fitted)
        if self._session.inputs.saved_step() != self._session.step:
            self._reopen()  # Steps were not saved, or another run has moved the folder on.
        session, inputs = self._session, self._session.inputs
        inputs.check_trainable(has_input_fn)
        last_step = inputs.train_steps if max_steps is None else max_steps
        progress = session.progress if session.is_training else inputs.progress
        has_stopped = stops_early(self.config, progress) and (
            session.is_training or not inputs.has_new_held_out
        )
        if progress.step >= last_step or has_stopped:
            if ending.confirm_finished(inputs, has_input_fn):
                return self
            self._reopen()  # Loading then finds the damage, and goes back to the checkpoint before it.
        if not self._run:
            session = Session(
                self._session.inputs
            )  # Training plans its own placement, so a placed model is dropped.
            self._session, self._run = session, Run(session)
        with self._run.open(input_fn, last_step, hooks, started) as loop:
            for hook in hooks:
                hook.begin(self)
            loop.run()
        if loop.received == signal.SIGINT:
            raise KeyboardInterrupt
        if loop.received:
            raise SystemExit(1)
        return self

    def evaluate(
        self,
        input_fn: InputFn | None = None,
        steps: int | None = None,
        *,
        task: str = "loss",
        data: str | os.PathLike | None = None,
        limit: int | None = None,
        stride: int | None = None,
    ) -> dict[str, Any]:
        """A benchmark, or the loss on `input_fn`, `data` or the held-out data: all, or its first `steps` batches.

        The keywords are the flags of `gpt-mesh eval`.
        """
        _check_input_fn(input_fn)
        counts = {"steps": steps, "limit": limit, "stride": stride}
        request = Request.of(self.config, task, data, input_fn is not None, **counts)
        return self._session.evaluate(request, input_fn)

    def predict(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        on_text: Callable[[int, str], None] | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Continues each prompt: a text, a list of messages or a list of ids.

        `options` are those of `gpt-mesh sample`; `on_text(index, text)` streams. A masked model fills each `[MASK]`.
        """
        filling.check_options(self.config.model, options)
        suggested = self._session.inputs.tokenizer.conventions.generation_config
        return self._session.sample(as_prompts(prompts), SamplingOptions.of(options, suggested), on_text)

    def export(
        self,
        output_dir: str | os.PathLike,
        format: str = "hf",
        *,
        overwrite: bool = False,
        dtype: str | None = None,
    ) -> None:
        """Writes the model as `hf`, for transformers; its adapters as `peft`; or a `saved_model`, for TensorFlow."""
        session, folder, writes = self._session, os.path.expanduser(output_dir), process_place()[0] == 0
        if session.reads_from_files and not writes:
            return
        output.check(folder, format, overwrite)
        model = exported(session, writes)
        with plain_errors():
            formats.write(model, folder, format, dtype)
        if writes and model.tokenizer is None:
            note(f"The model names no tokenizer, so {folder} holds none. To add one, set tokenizer.")

    def logits(self, ids: Any) -> np.ndarray:
        """float32 [batch, length, n_vocab], for ids [batch, length]."""
        ids, session = checked_ids(ids, self.config), self._session
        with plain_errors():
            return (session.scorer if self.config.model.is_causal else session.objective_scorer).logits(ids)

    def _reopen(self) -> None:
        self._session, self._run = Session(self._session.inputs.reopened()), None


def _check_input_fn(input_fn: Any) -> None:
    if input_fn is not None and not callable(input_fn):
        raise InputError(
            f"input_fn: must be a function that returns a tf.data.Dataset, not {input_fn!r:.40}. "
            "Give other arguments by name, as in train(max_steps=5) or evaluate(data=PATH)."
        )


def _checked_hooks(hooks: Any) -> list[Hook]:
    """One hook may stand without a list around it."""
    listed = list(hooks) if isinstance(hooks, Iterable) else [] if hooks is None else [hooks]
    for hook in listed:
        if isinstance(hook, type) or not all(hasattr(hook, name) for name in ("begin", "after_step", "end")):
            raise InputError(
                f"hooks: {hook!r:.60} is no hook. Subclass gpt_mesh.Hook, override after_step(metrics), "
                "and give an instance."
            )
    return listed


def session_of(estimator: Estimator) -> Session:
    """For the parts of this package that build on an Estimator."""
    return estimator._session
