"""A model on its mesh, as a value. This is the only place where weights are restored or initialized."""

import dataclasses
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from gpt_mesh import ops
from gpt_mesh.checkpoint import adapters, lookup
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel, safetensors
from gpt_mesh.checkpoint.source import DamagedError, Source, whole_region
from gpt_mesh.checkpoint.vocabulary import Grown
from gpt_mesh.config import Config
from gpt_mesh.console import note
from gpt_mesh.errors import InputError, RunError
from gpt_mesh.evaluation.continuations import Continuations
from gpt_mesh.evaluation.scorer import Scorer
from gpt_mesh.inputs import Inputs
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.mesh.programs import Mesh, State
from gpt_mesh.mesh.shim import tf
from gpt_mesh.model.adapters import PARTS
from gpt_mesh.ops.parameter import Packing
from gpt_mesh.placement import PlacedModel, Storage
from gpt_mesh.placement.boundaries import Boundaries
from gpt_mesh.placement.companion import PREFIX, Companion
from gpt_mesh.planning.machine import Machine
from gpt_mesh.planning.plan import choose_layout, refit_note
from gpt_mesh.planning.precision import with_safe_precision
from gpt_mesh.planning.storage import precision_of, storage_of
from gpt_mesh.sampling.choose import key_of
from gpt_mesh.sampling.engine import STREAMED_STEPS, Engine
from gpt_mesh.sampling.filling import Filler
from gpt_mesh.sampling.options import SamplingOptions
from gpt_mesh.sampling.prompts import EncodedPrompt, Prompt, Prompts
from gpt_mesh.sampling.sample import Sample

# Gets a sample's index in the results, and its next piece of text.
Listener = Callable[[int, str], None]


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    inputs: Inputs
    placed: PlacedModel
    trains: bool = False  # Its weights change, so keys and values are not kept between calls.

    @property
    def config(self) -> Config:
        return self.inputs.config

    @functools.cached_property
    def scorer(self) -> Scorer:
        tokens = self.config.mesh.tokens_per_mb_per_replica or 4096
        return Scorer(self.placed, tokens, boundaries_of(self.inputs), lambda: self.companion)

    @functools.cached_property
    def companion(self) -> tuple[Companion, State] | None:
        """The objective's reference or teacher, with the variables that are its own."""
        placed, source = self.placed, self.inputs.companion
        if not (companion := Companion.of(self.inputs.planned(), placed.storage, placed.dtype.name)):
            return None
        if not (source and (parameters := companion.parameters())):
            return companion, {}
        own = PlacedModel(companion.settings, placed.mesh, companion.storage, placed.dtype.name, parameters)
        stored = adapters.for_tuning(source, companion.storage.tuning)
        # What the start lacked, such as new adapters, was drawn as it is drawn here.
        if fresh := [name for name, parameter in parameters.items() if not stored.has(parameter.names[0])]:
            own.initialize(self.config.run.seed, fresh)
        restore(own, {name: x for name, x in own.weights.items() if name not in fresh}, source, None)
        return companion, {PREFIX + name: variable for name, variable in own.weights.items()}

    @functools.cached_property
    def continuations(self) -> Continuations:
        return Continuations(self.scorer, Prompts(self.inputs.data.tokenizer, self.config.model.vocab_size))

    @functools.cached_property
    def engine(self) -> Engine:
        n_tokens, size = self.inputs.data.tokenizer.n_vocab, self.config.run.predict_batch_size
        return Engine(self.placed, n_tokens, size, boundaries_of(self.inputs))

    def samples_of(self, prompt: EncodedPrompt, options: SamplingOptions) -> list[Sample]:
        """For the engine. A draw depends on the seed, the prompt's ids and the sample's index, and on no company."""
        options, tokenizer = self._settled(options), self.inputs.data.tokenizer
        keys = (key_of(options.seed or 0, index, prompt.ids) for index in range(options.num_samples))
        return [Sample(prompt, key, tokenizer, options) for key in keys]

    def sample(
        self, prompts: Sequence[Prompt], options: SamplingOptions, listener: Listener | None = None
    ) -> list[dict[str, Any]]:
        if not self.config.model.is_causal:
            size = self.config.run.predict_batch_size
            filler = Filler(self.placed, self.scorer.logits_at, self.continuations.prompts, size)
            with plain_errors():
                return filler.generate(prompts, self._settled(options), listener)
        samples = [sample for prompt in prompts for sample in self.samples_of(self._encoded(prompt), options)]
        if len(samples) == 1 and not self.trains:
            samples[0].is_kept = samples[0].prompt.is_conversation
        return self.drawn(samples, listener)

    def drawn(self, samples: Sequence[Sample], listener: Listener | None = None) -> list[dict[str, Any]]:
        indices = {sample: index for index, sample in enumerate(samples)}
        # Prompts of like length go together, since each row is as long as the longest.
        order = sorted(samples, key=lambda sample: sample.size)
        with plain_errors(), closing(self.engine.run(order, *[STREAMED_STEPS] * bool(listener))) as grown:
            for sample in grown:
                if listener and (text := sample.fresh_text()):
                    listener(indices[sample], text)
        return [sample.result() for sample in samples]

    def results(self, prompts: Iterable[Prompt], options: SamplingOptions) -> Iterator[dict[str, Any]]:
        """The same in the prompts' order, each as soon as it and those before it are done."""
        if not self.config.model.is_causal:
            rest = iter(prompts)
            while some := list(itertools.islice(rest, self.config.run.predict_batch_size)):
                yield from self.sample(some, options)
            return
        unseen: deque[Sample] = deque()

        def samples() -> Iterator[Sample]:
            for prompt in prompts:
                unseen.extend(own := self.samples_of(self._encoded(prompt), options))
                yield from own

        with plain_errors(), closing(self.engine.run(samples())) as grown:
            for _ in grown:
                while unseen and not unseen[0].remaining:
                    yield unseen.popleft().result()

    def _settled(self, options: SamplingOptions) -> SamplingOptions:
        seed = self.config.run.seed if options.seed is None else options.seed
        return dataclasses.replace(options, seed=seed, **self.scorer.objective.sampling)

    def _encoded(self, prompt: Prompt) -> EncodedPrompt:
        encoded, context = self.continuations.prompts.of(prompt), self.placed.context
        if len(ids := encoded.ids) > context:
            note(f"The prompt has {len(ids):,} tokens and the context {context:,}, so only its end is used.")
        return encoded


def load(inputs: Inputs, mesh: Mesh | None = None) -> Model:
    """A model that does not train: on the mesh of another, or else on one that its config describes."""
    machine = Machine(inputs.config, mesh.devices if mesh else None)
    inputs = with_safe_precision(inputs, machine, trains=False)
    config, source = inputs.config, inputs.source
    layout = mesh.layout if mesh else choose_layout(config, machine.hardware)
    stored_as = safetensors.DTYPES[source.dtype] if isinstance(source, HuggingFaceModel) else "float32"
    with plain_errors():
        storage = storage_of(config, layout, machine.hardware, trains=False)
        placed = place(config, machine, storage, mesh=mesh, served_from=source and tf.as_dtype(stored_as))
        fill(placed, {}, inputs)
    return Model(inputs, placed)


def boundaries_of(inputs: Inputs) -> Boundaries:
    data = inputs.config.data
    return Boundaries(inputs.data.tokenizer.eos_id if data.mask_documents else None, data.restart_positions)


def place(
    config: Config,
    machine: Machine,
    storage: Storage,
    parameters: Mapping[str, ops.Parameter] | None = None,
    mesh: Mesh | None = None,
    served_from: tf.DType | None = None,
) -> PlacedModel:
    """Makes the variables, which `fill` then sets."""
    if not mesh and (message := refit_note(config, storage.layout)):
        machine.devices.note(message)
    mesh, precision = mesh or machine.mesh(storage.layout), precision_of(config, machine.hardware)
    return PlacedModel(config.model, mesh, storage, precision, parameters, served_from, config.context)


def fill(model: PlacedModel, slots: State, inputs: Inputs) -> Source | None:
    """Restores the weights and `slots`, or initializes the weights. Returns the stored model that was used."""
    source = inputs.source and adapters.for_tuning(inputs.source, model.storage.tuning)
    if model.packings and not source:
        raise InputError("frozen_bits: quantizes a stored model, and this run has none. Set init_from=MODEL.")
    # Adapters and branches that the source lacks start afresh.
    has_new_branch = source and source.config.model.branches != model.settings.branches
    fresh = [
        name
        for name, p in model.parameters.items()
        if not source or ((has_new_branch or name.endswith(PARTS)) and not source.has(p.names[0]))
    ]
    if fresh:
        model.initialize(inputs.config.run.seed, fresh)
    if inputs.source is None:
        return None
    stored = {name: variable for name, variable in model.weights.items() if name not in fresh}
    folder = inputs.config.model_path
    used = restore(model, {**stored, **slots}, inputs.source, folder if inputs.resumes else None)
    model.original = functools.partial(
        _original, model.packings, model.storage.tuning, [used.reopened()], folder
    )
    return used


def _original(
    packings: Mapping[str, Packing], tuning: ops.Tuning, sources: list[Source], run_folder: str, name: str
) -> np.ndarray:
    """From the model that was restored. Once that is gone, the run's own checkpoints have the same."""
    shape = packings[name].shape
    while True:
        try:
            return np.asarray(adapters.for_tuning(sources[-1], tuning).read(name, shape, whole_region(shape)))
        except (InputError, OSError):
            if (newest := lookup.newest_in(run_folder)) is None or newest.path == sources[-1].path:
                raise
            sources.append(newest)


def restore(model: PlacedModel, state: State, source: Source, run_folder: str | None) -> Source:
    """Loads the variables, from an earlier checkpoint in `run_folder` if this one is damaged. Returns which."""

    def load(current: Source) -> Source:
        read = model.oriented(adapters.for_tuning(Grown.of(current), model.storage.tuning).read)
        for name, variable in state.items():
            variable.restore(name, read)
        return current

    while True:
        damage = None
        try:
            used = source.reading(load)
        except DamagedError as error:
            damage = error
        if not model.mesh.sum_over_processes(damage is not None)[0]:
            _check_agreement(model.mesh, used)
            return used
        damage = damage or DamagedError(f"{source.path}: is damaged; another host could not read its slices.")
        earlier = lookup.newest_in(run_folder, before=source.path) if run_folder else None
        if earlier is None or earlier.path == source.path:
            raise damage
        note(f"{damage} Using the checkpoint before it.")
        source = earlier


def _check_agreement(mesh: Mesh, used: Source) -> None:
    """Each process chooses a run's newest checkpoint for itself."""
    parts = list(divmod(used.progress.step, 1 << 16))  # float32 holds each exactly.
    chiefs = mesh.sum_over_processes(*(part * mesh.devices.is_chief for part in parts))
    if mesh.sum_over_processes(parts != chiefs)[0]:
        raise RunError(
            f"{used.path}: the hosts read different checkpoints of this run, which saved meanwhile. Run the "
            "command again."
        )
