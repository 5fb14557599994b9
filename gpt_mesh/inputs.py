"""A config, resolved against the stored model that it starts from and against its data."""

import dataclasses
import os
from typing import Any

from gpt_mesh import files, plugins
from gpt_mesh.checkpoint import lookup, settings, upgrade
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel
from gpt_mesh.checkpoint.native import Checkpoint
from gpt_mesh.checkpoint.source import Progress, Source
from gpt_mesh.checkpoint.vocabulary import with_vocabulary_of
from gpt_mesh.config import Config, fitting
from gpt_mesh.config.shipped import FINETUNE
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.run_data import RunData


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
        config = plugins.with_packing(config)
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
