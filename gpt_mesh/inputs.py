"""A config, resolved against the stored model that it starts from and against its data."""

import contextlib
import dataclasses
import functools
import os
from typing import Any

from gpt_mesh import files, plugins
from gpt_mesh.checkpoint import lookup, origins, settings, upgrade
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel
from gpt_mesh.checkpoint.native import Checkpoint
from gpt_mesh.checkpoint.source import Progress, Source
from gpt_mesh.checkpoint.vocabulary import conflict, with_vocabulary_of
from gpt_mesh.config import Config, fitting
from gpt_mesh.config.shipped import FINETUNE
from gpt_mesh.console import note
from gpt_mesh.data import has_preferences
from gpt_mesh.documents.reading import ReadOptions
from gpt_mesh.errors import InputError
from gpt_mesh.run_data import RunData
from gpt_mesh.tokenizer import load_tokenizer


@dataclasses.dataclass(frozen=True)
class Inputs:
    """Making one imports no TensorFlow, so that mistakes show at once."""

    config: Config  # With all that was left open filled in.
    data: RunData
    source: Source | None = None
    resumes: bool = False  # Whether `source` is this very run's checkpoint.
    lacks_recipe: bool = False  # It is a published model that was opened by its path, with no config.

    def __post_init__(self) -> None:
        self.require_plugins("branches")

    @classmethod
    def of(cls, config: Config, origin: Source | None = None) -> "Inputs":
        """The run's newest checkpoint wins over `init_from`. `origin` is that model, if the config fits it already."""
        if files.exists(config.model_path) and not files.is_dir(config.model_path):
            raise InputError(f"model_path: {config.model_path} is a file. Give a folder.")
        if source := lookup.newest_in(config.model_path, config):
            config = plugins.with_packing(settings.resumed(config, source))
            return cls(config, RunData(config, source, resumes=True), source, resumes=True)
        lookup.refuse_lost_markers(config.model_path)
        if source := upgrade.earlier_run(config):
            return cls.of(config.replace(model_path=os.path.dirname(source.path)))
        return cls(config, RunData(config, origin), origin) if origin else cls.fresh(config)

    @classmethod
    def fresh(cls, config: Config) -> "Inputs":
        """The inputs of a new run, ignoring whatever `model_path` holds."""
        config = plugins.with_packing(_with_objective_of_data(config))
        if not config.run.init_from:
            if config.shipped == FINETUNE:
                raise InputError(f"{FINETUNE}: has no model of its own. Add init_from=MODEL.")
            return cls._fitted(config, None, fits_context=False)
        config, source, n_vocab = with_vocabulary_of(
            config, lookup.open_model(config.run.init_from, fallback=config)
        )
        shaped = settings.with_shape_of(config, source, n_vocab)
        if config.given.get("n_ctx", 0) > (n_ctx := shaped.model.n_ctx):
            note(f"{source.path} has {n_ctx} positions, so n_ctx is that and not {config.model.n_ctx}.")
        # Fresh adapters add nothing, so with them the reference needs no file.
        is_fresh = shaped.tuning.lora_rank and not source.config.tuning.lora_rank
        if shaped.model.declaration.companion == "reference" and not is_fresh:
            shaped = shaped.with_defaults(reference=origins.absolute(source.path))
        return cls._fitted(shaped, source, fits_context="n_ctx" not in config.given)

    @classmethod
    def stored(
        cls, model: str, config_file: str | None, overrides: dict[str, Any], best: bool = False
    ) -> "Inputs":
        """Opens a MODEL. Training a run's folder resumes it; training anything else starts a run from it."""
        model = os.path.expanduser(model)
        source = (lookup.open_best if best else lookup.open_model)(model, config_file)
        if overrides.get("tokenizer"):
            source = dataclasses.replace(source, tokenizer=str(overrides["tokenizer"]))
        resumes = lookup.is_in_run(source, model) and not best and "model_path" not in overrides
        place = {"model_path": model} if resumes else {"model_path": None, "init_from": source.path}
        config = plugins.with_packing(settings.stored_config(source, place | overrides))
        data = RunData(config, source, resumes, isinstance(source, Checkpoint))
        return cls(config, data, source, resumes, lacks_recipe=isinstance(source, HuggingFaceModel))

    @classmethod
    def _fitted(cls, config: Config, source: Source | None, fits_context: bool) -> "Inputs":
        """Works out what a new run's config leaves open."""
        data, sequences, held_out = RunData(config, source), None, 0
        if fits_context:
            sizes: tuple[int | None, int | None] = (None, None)
            with data.deferring_errors():
                sizes = data.sizes()
            config, error = fitting.with_context(config, *sizes), data.error
            data = RunData(config, source)
            data.error = error
        config.check_sizes()
        if config.data.datasets and (source or config.run.train_epochs):
            with data.deferring_errors():
                sequences, held_out = data.corpus.sequences_per_epoch, data.corpus.held_out_sequences
        if source:
            return cls(fitting.for_tuning(config, sequences, held_out), data, source)
        config = fitting.for_pretraining(config, sequences)
        return cls(config if config.model.n_vocab else config.replace(n_vocab=data.tokenizer.n_vocab), data)

    @property
    def progress(self) -> Progress:
        """How far the run had come when it was opened."""
        return self.source.progress if self.source and self.resumes else Progress()

    @functools.cached_property
    def companion(self) -> Source | None:
        """The stored model that the objective's `reference` or `teacher` names. It is opened only when needed."""
        config = self.config
        if not (key := config.model.declaration.companion) or (config.borrows_reference and not config[key]):
            return None
        if not config[key]:
            raise InputError(f"{key}: the objective {config.objective} needs it. Add {key}=MODEL.")
        try:
            source = lookup.open_model(os.path.expanduser(config[key]), fallback=config)
        except InputError as error:
            raise InputError(f"{key}: {error} Say where that model is with {key}=MODEL.") from None
        source.config.model.require_causal(key, "Name another.")
        plugins.require(source.config.model, "branches", source.plugins)
        if (
            not source.config.model.rotary_emb
            and (most := source.config.model.positions) < config.model.n_ctx
        ):
            raise InputError(f"{key}: {source.path} has {most} positions. Set n_ctx to that or less.")
        return source

    def planned(self) -> Config:
        """The config, with the shape of its companion. A run's own start has the run's shape."""
        config, source = self.config, self.companion
        is_own = not (source and config.given.get(config.model.declaration.companion or ""))
        return config if is_own or not source else config.with_companion(source.config.model)

    def check_companion(self) -> None:
        """It must have the model's tokens."""
        key, source = self.config.model.declaration.companion, self.companion
        if not (key and source and self.config.given.get(key)):
            return
        ours = self.data.tokenizer
        if difference := conflict(ours, load_tokenizer(source.tokenizer or "gpt2")):
            raise InputError(
                f"{key}: {source.path} has other tokens than {ours.name}: its {difference}. Name another."
            )
        if source.config.model.vocab_size < min(ours.n_vocab, self.config.model.vocab_size):
            raise InputError(
                f"{key}: {source.path} has only {source.config.model.vocab_size:,} tokens. Name another."
            )

    def saved_step(self) -> int:
        """Where the run's folder stands now."""
        newest = lookup.newest_in(self.config.model_path, self.config)
        return newest.progress.step if newest else 0

    def reopened(self) -> "Inputs":
        return Inputs.of(self.config, None if self.resumes else self.source)

    def for_training(self) -> "Inputs":
        """A model that has no settings for training gets those of `finetune`."""
        config = self.config
        if not (self.lacks_recipe and config.data.datasets):
            return self
        chosen = {key: config.given[key] for key in config.typed}
        return Inputs.of(Config.load(FINETUNE, **chosen | {"model_path": config.model_path}))

    def require_plugins(self, key: str) -> None:
        """Raises unless the code that this key names is registered."""
        plugins.require(self.config.model, key, self.source.plugins if self.source else {})


def _with_objective_of_data(config: Config) -> Config:
    """Records with a chosen and a rejected reply are preferences, unless a key says otherwise."""
    if config.model.is_left_to_data and config.data.datasets:
        with contextlib.suppress(InputError):  # It shows when the data is opened.
            if has_preferences(config.data.datasets, ReadOptions.of(config.data)):
                return config.with_defaults(objective="preference")
    return config
