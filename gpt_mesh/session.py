"""A model on its mesh, with its tokenizer."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from gpt_mesh import ops
from gpt_mesh.checkpoint import adapters, settings
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel, safetensors
from gpt_mesh.checkpoint.source import Progress, Source
from gpt_mesh.config import Config
from gpt_mesh.config.objective import idle_note
from gpt_mesh.console import note
from gpt_mesh.evaluation import benchmarks
from gpt_mesh.evaluation.continuations import Continuations
from gpt_mesh.evaluation.items import read_items
from gpt_mesh.evaluation.objective import ObjectiveScorer
from gpt_mesh.evaluation.request import Request
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.held_out import InputFn, held_out_loss
from gpt_mesh.inputs import Inputs
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.mesh.programs import State
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.variables import stored_shapes
from gpt_mesh.model.tuning import tuning_of
from gpt_mesh.placement import PlacedModel, Storage
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import Plan, choose_storage, refit_note
from gpt_mesh.planning.precision import Stored
from gpt_mesh.restoring import fill, restore
from gpt_mesh.sampling.filling import Filler
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.prompts import Prompt, Prompts
from gpt_mesh.sampling.sampler import Listener, Sampler


class Session:
    """Nothing is put on a device until it is needed."""

    def __init__(self, inputs: Inputs, machine: Machine | None = None) -> None:
        self.inputs, self._machine = inputs, machine
        self.progress = Progress()
        self.resumed: str | None = None  # The checkpoint that training went on from.
        self.is_out_of_time = False  # Whether `max_hours` ended the latest training.
        self.slots: State = {}  # The optimizer's state, once training has started.
        self.evaluations: dict[str, dict[str, Any]] = {}  # The latest result of each task.
        self._model: PlacedModel | None = None
        self._widened: Config | None = None  # The config, once `precision=auto` has become float32.

    @property
    def config(self) -> Config:
        return self._widened or self.inputs.config

    @property
    def machine(self) -> Machine:
        """With the precision in which the model would train."""
        return self._machine or self._fitted_machine(self.inputs.resumes)

    @property
    def reads_from_files(self) -> bool:
        """Whether an export goes from file to file, and so needs no devices that the model fits on."""
        return (self._model is None or self._model.is_rounded) and self.inputs.source is not None

    @property
    def is_training(self) -> bool:
        return bool(self.slots)

    @property
    def step(self) -> int:
        return self.progress.step if self.is_training else self.inputs.step

    @property
    def state(self) -> State:
        """All that a checkpoint stores."""
        return {**self.model.weights, **self.slots}

    @property
    def model(self) -> PlacedModel:
        if self._model is None:
            hardware = self._fitted_machine(resumes=False).hardware
            storage = choose_storage(self.config, hardware)
            with plain_errors():
                model = self._place(storage, served_from=_dtype_of(self.inputs.source))
                fill(model, {}, self.inputs)
            self._model = model
        return self._model

    def start_training(self, plan: Plan) -> None:
        """Places the model as planned, with the optimizer's state. Call it on a session that has no model yet."""
        config, source = self.config, self.inputs.source if self.inputs.resumes else None
        if message := idle_note(config.given):
            self.say(message)
        model = self._place(plan.graph.storage, plan.graph.parameters)
        slots = {name: model.mesh.variable(sharding) for name, sharding in plan.graph.slots.items()}
        if source and adapters.stored_tuning(source) != tuning_of(config.model, config.tuning):
            raise settings.another_run(config, "holds a run with other LoRA keys or another freeze")
        if source and not all(map(source.has, stored_shapes(slots))):
            problem = f"holds the state of another optimizer than this opt_name, {config.optimizer.opt_name}"
            raise settings.another_run(config, problem)
        restored = fill(model, slots if source else {}, self.inputs)
        if source and restored:
            self.progress, self.resumed = dataclasses.replace(restored.progress), restored.path
            if changes := settings.changed_settings(config, restored):
                self.say(f"Changed since the checkpoint: {', '.join(changes)}")
        self._model, self.slots = model, slots

    def rewind(self, source: Source) -> None:
        """Sets the weights, the optimizer's state and the progress to those of a checkpoint."""
        self.progress = dataclasses.replace(restore(self.model, self.state, source, None).progress)

    def evaluate(self, request: Request, input_fn: InputFn | None = None) -> dict[str, Any]:
        if request.task == "loss":
            result = held_out_loss(self.inputs, self._loss_scorer, request, input_fn)
        else:
            items = read_items(request.task, request.data)
            with plain_errors():
                result = benchmarks.run(self.continuations, items, request.limit)
        self.evaluations[request.task] = result
        return result

    def sample(
        self, prompts: Sequence[Prompt], options: SamplingOptions, listener: Listener | None = None
    ) -> list[dict[str, Any]]:
        if options.seed is None:
            options = dataclasses.replace(options, seed=self.config.run.seed)
        if self.config.model.entmax_loss:
            options = dataclasses.replace(options, entmax=True)
        sampler = self._sampler if self.config.model.is_causal else self._filler
        with plain_errors():
            return sampler.generate(prompts, options, listener)

    def say(self, message: str) -> None:
        """Prints a note once, however many processes there are."""
        if self.machine.devices.is_chief:
            note(message)

    @functools.cached_property
    def scorer(self) -> Scorer:
        boundaries = self.boundaries
        return Scorer(self.model, self._tokens_at_once, boundaries)

    @functools.cached_property
    def objective_scorer(self) -> ObjectiveScorer:
        boundaries = self.boundaries
        return ObjectiveScorer(self.model, self._tokens_at_once, self.config.run.seed, boundaries)

    @property
    def continuations(self) -> Continuations:
        prompts = self._prompts  # First, so that a missing tokenizer shows before the weights are loaded.
        return Continuations(self.scorer, prompts)

    @functools.cached_property
    def _sampler(self) -> Sampler:
        prompts = self._prompts
        return Sampler(self.model, prompts, self.config.run.predict_batch_size, self.boundaries)

    @functools.cached_property
    def _filler(self) -> Filler:
        prompts = self._prompts
        return Filler(
            self.model, self.objective_scorer.logits_at, prompts, self.config.run.predict_batch_size
        )

    @functools.cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self.inputs.tokenizer, self.config.model.vocab_size)

    @property
    def boundaries(self) -> Boundaries:
        return Boundaries(self.inputs.masking_eos_id, self.config.data.restart_positions)

    @property
    def _tokens_at_once(self) -> int:
        return self.config.mesh.tokens_per_mb_per_replica or 4096

    def _fitted_machine(self, resumes: bool) -> Machine:
        inputs, machine = self.inputs, self._machine or Machine(self.config)
        with plain_errors():
            if inputs.source and machine.fit(Stored(inputs.source, lambda: inputs.likely_tokenizer, resumes)):
                # As a default, which a checkpoint tells from a precision that the user gave.
                self._widened = inputs.config.replace(precision=None).with_defaults(precision="float32")
        self._machine = machine
        return machine

    def _loss_scorer(self) -> Scorer | ObjectiveScorer:
        model = self.config.model
        return self.objective_scorer if model.mlm_training or model.entmax_loss else self.scorer

    def _place(
        self,
        storage: Storage,
        parameters: Mapping[str, ops.Parameter] | None = None,
        served_from: tf.DType | None = None,
    ) -> PlacedModel:
        if message := refit_note(self.config, storage.layout):
            self.say(message)
        config, precision = self.config, self.machine.precision
        mesh = self.machine.mesh(storage.layout)
        return PlacedModel(config.model, mesh, storage, precision, parameters, served_from, config.context)


def _dtype_of(source: Source | None) -> tf.DType | None:
    if isinstance(source, HuggingFaceModel):
        return tf.as_dtype(safetensors.DTYPES[source.dtype])
    return source and tf.float32
