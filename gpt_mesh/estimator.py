"""The Python interface: train, evaluate, sample and export a model that a config describes."""

import os
import signal
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from gpt_mesh.checkpoint import adapters
from gpt_mesh.checkpoint.source import Source, whole_region
from gpt_mesh.checkpoint.vocabulary import Grown
from gpt_mesh.config import Config
from gpt_mesh.config.declare import of_kind
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.evaluating import InputFn, evaluation_of
from gpt_mesh.evaluation.request import Request
from gpt_mesh.evaluation.scorer import checked_ids
from gpt_mesh.export import formats, output
from gpt_mesh.exporting import exported
from gpt_mesh.hook import Hook
from gpt_mesh.inputs import Inputs
from gpt_mesh.loaded import Model, load
from gpt_mesh.mesh.cluster import process_place
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.sampling import filling
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.prompts import Prompt, Prompts, as_prompts
from gpt_mesh.sampling.text_codec import TextCodec
from gpt_mesh.training import clock, ending, preflight
from gpt_mesh.training.loop import Loop
from gpt_mesh.training.run import Run
from gpt_mesh.training.state import TrainState, stops_early


class Estimator:
    """Uses the newest checkpoint in `model_path`; without one, `init_from`; without that, fresh weights.

    docs/python.md lists what is public. The rest, such as `inputs` and `model`, is for this package alone.
    """

    inputs: Inputs
    run: Run | None
    loop: Loop | None  # That of the latest call of `train`.
    _loaded: Model | None

    def __init__(self, config: Config | Inputs) -> None:
        if not isinstance(config, Config | Inputs):
            raise InputError(
                'Estimator takes a Config, such as Config.load("tiny"). For a stored model, use Estimator.load.'
            )
        self._open(config if isinstance(config, Inputs) else Inputs.of(config))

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
        current = self.run or self._loaded
        return (current.inputs if current else self.inputs).config

    @property
    def tokenizer(self) -> TextCodec:
        """Turns text into the ids that this model sees for it, and back."""
        return TextCodec(Prompts(self.inputs.data.tokenizer, self.config.model.vocab_size))

    @property
    def model(self) -> Model:
        """Nothing is put on a device until it is needed."""
        if self._state:
            return self._state.model
        self._loaded = self._loaded or load(self.inputs)
        return self._loaded

    def train(
        self, input_fn: InputFn | None = None, max_steps: int | None = None, hooks: Sequence[Hook] = ()
    ) -> "Estimator":
        """Trains up to step `max_steps`, or to the config's length, going on from the newest checkpoint."""
        started, has_input_fn = clock.start(), input_fn is not None
        max_steps = None if max_steps is None else of_kind("max_steps", max_steps, int)
        _check_input_fn(input_fn)
        hooks = _checked_hooks(hooks)
        if not (has_input_fn or self.run) and (fitted := self.inputs.for_training()) is not self.inputs:
            self._open(fitted)
        if self.inputs.saved_step() != (self._state or self.inputs).progress.step:
            # Steps were not saved, or another run has moved the folder on.
            self._open(self.inputs.reopened())
        inputs, progress = self.inputs, (self._state or self.inputs).progress
        preflight.check(inputs, has_input_fn)
        last_step = preflight.train_steps(inputs) if max_steps is None else max_steps
        has_stopped = stops_early(inputs.config, progress) and (
            self._state or not preflight.has_new_held_out(inputs)
        )
        if progress.step >= last_step or has_stopped:
            if ending.confirm_finished(inputs, has_input_fn):
                return self
            # Loading then finds the damage, and goes back to the checkpoint before it.
            self._open(inputs.reopened())
        self._loaded = None  # Training plans its own placement.
        self.run = self.run or Run(self.inputs)
        with self.run.open(input_fn, last_step, hooks, started) as loop:
            self.loop = loop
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
        return evaluation_of(self.inputs, request, input_fn)(self.model)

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
        chosen = self.sampling_options(options)
        return self.model.sample(as_prompts(prompts), chosen, on_text)

    def sampling_options(self, given: dict[str, Any]) -> SamplingOptions:
        filling.check_options(self.config.model, given)
        return SamplingOptions.of(given, self.inputs.data.tokenizer.conventions.generation_config)

    def export(
        self,
        output_dir: str | os.PathLike,
        format: str = "hf",
        *,
        overwrite: bool = False,
        dtype: str | None = None,
    ) -> None:
        """Writes the model as `hf`, `gguf` or `saved_model`, or its adapters as `peft`."""
        folder, writes, stored = os.path.expanduser(output_dir), process_place()[0] == 0, self._stored
        if stored and not writes:
            return
        output.check(folder, format, overwrite)
        model = exported(
            self.inputs, stored or self.model, self._state.progress if self._state else None, writes
        )
        with plain_errors():
            formats.write(model, folder, format, dtype)
        if writes and model.tokenizer is None:
            note(f"The model names no tokenizer, so {folder} holds none. To add one, set tokenizer.")

    def logits(self, ids: Any) -> np.ndarray:
        """float32 [batch, length, n_vocab], for ids [batch, length]."""
        ids = checked_ids(ids, self.config)
        with plain_errors():
            return self.model.scorer.logits(ids)

    def hidden_states(self, ids: Any) -> np.ndarray:
        """float32 [n_layer, batch, length, n_embd]: the residual stream after each layer."""
        ids = checked_ids(ids, self.config)
        with plain_errors():
            return self.model.scorer.hidden_states(ids)

    def weights(self) -> dict[str, np.ndarray]:
        """A float32 copy of each parameter, by its name in a checkpoint."""
        placed = self.model.placed
        with plain_errors():
            held = {name: placed.whole(name) for name in placed.stored}

        def read(stored: Source) -> dict[str, np.ndarray]:
            source = adapters.for_tuning(Grown.of(stored), placed.storage.tuning)
            for name, value in held.items():
                if source.has(name):
                    value[...] = np.asarray(source.read(name, value.shape, whole_region(value.shape)))
            return held

        # A model that is held in 16 bits lacks some of what is stored.
        return self.inputs.source.reading(read) if self.inputs.source and placed.is_rounded else held

    @property
    def _state(self) -> TrainState | None:
        return self.run.state if self.run else None

    @property
    def _stored(self) -> Source | None:
        """The stored model, if an export can go from file to file. It then needs no devices that the model fits on."""
        source = self.inputs.source
        is_current = not self._state and (not self._loaded or self._loaded.placed.is_rounded)
        return (
            source
            if source and is_current and source.config.model.branches == self.config.model.branches
            else None
        )

    def _open(self, inputs: Inputs) -> None:
        self.inputs, self.run, self.loop, self._loaded = inputs, None, None, None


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
