"""The one public driver: train, evaluate, sample and export a model that a config describes."""

import contextlib
import dataclasses
import itertools
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gpt_mesh.config import Config, Layout
from gpt_mesh.config.declare import of_kind
from gpt_mesh.data import input_fn_batches
from gpt_mesh.errors import InputError, RunError
from gpt_mesh.evaluation.loss import held_out_loss
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.hook import Hook
from gpt_mesh.mesh.shim import tf
from gpt_mesh.placement import PlacedModel
from gpt_mesh.planning.plan import choose_layout, make_plan, misfit_message, refit_note
from gpt_mesh.sampling.options import Options
from gpt_mesh.sampling.sampler import Sampler
from gpt_mesh.text.progress import note
from gpt_mesh.training.inputs import Inputs
from gpt_mesh.training.lock import locked
from gpt_mesh.training.placing import Machine, restore
from gpt_mesh.training.run import InputFn, Run


class Estimator:
    """Uses the newest checkpoint in `model_path`; without one, `init_from`; without that, fresh weights."""

    def __init__(self, config: Config) -> None:
        if not isinstance(config, Config):
            raise InputError(
                'Estimator takes a Config, such as Config.load("tiny"). For a stored model, use Estimator.load.'
            )
        self._begin(Inputs.of(config))

    @classmethod
    def load(
        cls, model: str | os.PathLike, /, config: str | os.PathLike | None = None, **overrides: Any
    ) -> "Estimator":
        """Opens a stored model. `config` is the JSON file of one whose folder does not describe it."""
        return from_inputs(
            Inputs.stored(os.fspath(model), os.fspath(config) if config else None, overrides), cls
        )

    def _begin(self, inputs: Inputs) -> None:
        self._inputs = inputs
        self._model: PlacedModel | None = None
        self._run: Run | None = None
        self._scorer: Scorer | None = None
        self._sampler: Sampler | None = None

    @property
    def config(self) -> Config:
        """The settings in force, with what a stored model or the tokenizer decides filled in."""
        return self._inputs.config

    def train(
        self, input_fn: InputFn | None = None, max_steps: int | None = None, hooks: Sequence[Hook] = ()
    ) -> "Estimator":
        """Trains up to step `max_steps`, or `train_steps`, going on from the newest checkpoint."""
        last_step = self.config.run.train_steps if max_steps is None else of_kind("max_steps", max_steps, int)
        step = self._run.progress.step if self._run else self._inputs.step
        if self._inputs.saved_step() != step:  # Steps were not saved, or another run has moved the folder on.
            self._begin(self._inputs.reopened())
            step = self._inputs.step
        inputs, config = self._inputs, self.config
        inputs.check_trainable(has_input_fn=input_fn is not None)
        if step >= last_step:
            note(f"{config.model_path} is at step {step} already. To train on, raise train_steps.")
            return self
        machine = Machine(config)
        plan = None if self._run else make_plan(config, machine.hardware)
        if plan and not plan.fits and config.mesh.check_memory:
            raise InputError(misfit_message(plan))
        with (
            locked(config.model_path) if machine.devices.is_chief else contextlib.nullcontext(),
            _plain_errors(),
        ):
            if plan:
                self._begin(inputs)
                model = self._place(machine, plan.layout)
                self._run, self._model = Run(inputs, model, plan), model
            assert self._run
            received = self._run.train(self, input_fn, last_step, hooks)
        if received == signal.SIGINT:
            raise KeyboardInterrupt
        if received:
            raise SystemExit(128 + received)
        return self

    def evaluate(self, input_fn: InputFn | None = None, steps: int | None = None) -> dict[str, Any]:
        """The loss on the held-out data or on `input_fn`'s: on all of it, or on its first `steps` batches."""
        config = self.config
        size, n_vocab = config.run.eval_batch_size or min(config.batch_size, 16), config.model.vocab_size
        if input_fn is None and not (self._inputs.has_data and self._inputs.corpus.has_held_out):
            raise InputError("There is no held-out data. Give some with --data or eval_datasets.")
        scorer = self._get_scorer()
        if input_fn is None:
            batches = self._inputs.corpus.held_out(size, n_vocab=n_vocab)
        else:
            batches = input_fn_batches(
                input_fn(config), 0, size, n_ctx=config.model.n_ctx, n_vocab=n_vocab, pad_last=True
            )
        with contextlib.closing(batches), _plain_errors():
            return held_out_loss(scorer, itertools.islice(batches, steps), self._inputs.masking_eos_id)

    def predict(
        self,
        prompts: str | Sequence[str],
        *,
        on_text: Callable[[int, str], None] | None = None,
        **options: Any,
    ) -> list[dict[str, Any]]:
        """Continues each prompt. `options` are those of `gpt-mesh sample`; `on_text(index, text)` streams."""
        chosen = Options.of(options)
        if chosen.seed is None:
            chosen = dataclasses.replace(chosen, seed=self.config.run.seed)
        tokenizer = self._inputs.tokenizer
        self._sampler = self._sampler or Sampler(
            self._placed(), tokenizer, self.config.run.predict_batch_size
        )
        with _plain_errors():
            return self._sampler.generate(
                [prompts] if isinstance(prompts, str) else list(prompts), chosen, on_text
            )

    def logits(self, ids: Any) -> np.ndarray:
        """float32 [batch, length, n_vocab], for ids [batch, length]."""
        model = self.config.model
        try:
            ids = np.asarray(ids)
        except ValueError:
            raise InputError("ids: the sequences differ in length. Pad them at the end.") from None
        if ids.ndim != 2 or ids.dtype.kind not in "iu" or not ids.size or ids.shape[1] > model.n_ctx:
            raise InputError(
                f"ids: must be integers [batch, length up to n_ctx {model.n_ctx}], not {ids.dtype} {list(ids.shape)}."
            )
        if outside := [int(id_) for id_ in (ids.min(), ids.max()) if not 0 <= id_ < model.vocab_size]:
            raise InputError(f"ids: {outside[0]} is not a token; n_vocab is {model.vocab_size}.")
        with _plain_errors():
            return self._get_scorer().logits(ids)

    def _place(self, machine: Machine, layout: Layout) -> PlacedModel:
        if machine.devices.is_chief and (message := refit_note(self.config, layout)):
            note(message)
        return machine.place(self.config, layout)

    def _placed(self) -> PlacedModel:
        if self._model is None:
            config, inputs = self.config, self._inputs
            machine = Machine(config)
            with _plain_errors():
                model = self._place(machine, choose_layout(config, machine.hardware))
                if inputs.source:
                    restore(
                        model.mesh,
                        model.weights,
                        inputs.source,
                        config.model_path if inputs.resumes else None,
                    )
                else:
                    model.initialize(config.run.seed)
            self._model = model
        return self._model

    def _get_scorer(self) -> Scorer:
        self._scorer = self._scorer or Scorer(
            self._placed(), self.config.mesh.tokens_per_mb_per_replica or 4096
        )
        return self._scorer


def from_inputs(inputs: Inputs, kind: type[Estimator] = Estimator) -> Estimator:
    estimator = kind.__new__(kind)
    estimator._begin(inputs)
    return estimator


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    """Says in plain words what TensorFlow's faults mean for the user."""
    try:
        yield
    except (tf.errors.ResourceExhaustedError, MemoryError) as error:
        raise RunError(
            "A device ran out of memory. Saved checkpoints are intact. Lower tokens_per_mb_per_replica, or set "
            "recompute_grad=true; `gpt-mesh plan` shows what takes the room."
        ) from error
    except (tf.errors.UnavailableError, tf.errors.AbortedError, tf.errors.DeadlineExceededError) as error:
        raise RunError(
            "Another host stopped answering. Saved checkpoints are intact: start all hosts again to resume."
        ) from error
