"""A config with all that it refers to: the stored model that it starts from, its data and its tokenizer."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

from gpt_mesh import files
from gpt_mesh.checkpoint import lookup, settings, upgrade
from gpt_mesh.checkpoint.conventions import Adapter
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel
from gpt_mesh.checkpoint.native import Checkpoint
from gpt_mesh.checkpoint.source import Progress, Source
from gpt_mesh.checkpoint.vocabulary import with_vocabulary_of
from gpt_mesh.config import Config, budget, fitting
from gpt_mesh.config.shipped import FINETUNE
from gpt_mesh.console import note, without_notes
from gpt_mesh.data import Corpus, example_lengths, open_corpus
from gpt_mesh.data.sources.dataset import LazyTokenizer
from gpt_mesh.data.sources.entries import parse_entries
from gpt_mesh.documents.reading import ReadOptions
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation.items import read_items
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer
from gpt_mesh.tokenizer.encoding import ending_turns
from gpt_mesh.tokenizer.loading import GPT2_EOS_ID


class Inputs:
    """Opens each thing when it is first needed, and imports no TensorFlow, so that mistakes show at once."""

    def __init__(self, config: Config, source: Source | None, resumes: bool) -> None:
        """`resumes` if `source` is this very run's checkpoint."""
        self.source, self.resumes, self._config = source, resumes, config
        self._adapt = Adapter(config, source, resumes)
        self._is_stored_run = resumes  # Whether the config is that of the run which wrote `source`.
        self._data_error: InputError | None = None
        self._has_compared = False

    @classmethod
    def of(cls, config: Config, origin: Source | None = None) -> "Inputs":
        """The run's newest checkpoint wins; then `origin` or `init_from`; else the weights are drawn afresh."""
        if files.exists(config.model_path) and not files.is_dir(config.model_path):
            raise InputError(f"model_path: {config.model_path} is a file. Give a folder.")
        if source := lookup.newest_in(config.model_path, config):
            return cls(settings.resumed(config, source), source, True)
        lookup.refuse_lost_markers(config.model_path)
        if source := upgrade.earlier_run(config):
            return cls.of(config.replace(model_path=os.path.dirname(source.path)))
        return cls.fresh(config, origin)

    @classmethod
    def fresh(cls, config: Config, origin: Source | None = None) -> "Inputs":
        """The inputs of a new run, ignoring whatever `model_path` holds. With `origin`, it is fitted already."""
        if not config.run.init_from:
            if config.shipped == FINETUNE:
                raise InputError(f"{FINETUNE}: has no model of its own. Add init_from=MODEL.")
            return cls(config, None, False)._fitted(fits_context=False)
        source = origin or lookup.open_model(config.run.init_from, fallback=config)
        config, source = with_vocabulary_of(config, source)
        shaped = settings.with_shape_of(config, source)
        if config.given.get("n_ctx", 0) > shaped.model.n_ctx:
            note(
                f"{source.path} has {shaped.model.n_ctx} positions, so n_ctx is that and not {config.model.n_ctx}."
            )
        inputs = cls(shaped, source, False)
        return inputs if origin else inputs._fitted(fits_context="n_ctx" not in config.given)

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
        inputs = cls(settings.stored_config(source, place | overrides), source, resumes)
        inputs._is_stored_run = isinstance(source, Checkpoint)
        return inputs

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def progress(self) -> Progress:
        """How far the run had come when it was opened."""
        return self.source.progress if self.source and self.resumes else Progress()

    def saved_step(self) -> int:
        """Where the run's folder stands now."""
        newest = lookup.newest_in(self._config.model_path, self._config)
        return newest.progress.step if newest else 0

    def reopened(self) -> "Inputs":
        return Inputs.of(self._config, None if self.resumes else self.source)

    def for_training(self) -> "Inputs":
        """A published model that was opened by its path has no settings for training, and gets `finetune`'s."""
        config = self._config
        if not isinstance(self.source, HuggingFaceModel) or config.defaults or not config.data.datasets:
            return self
        chosen = {key: config.given[key] for key in config.typed}
        return Inputs.of(Config.load(FINETUNE, **chosen | {"model_path": config.model_path}))

    @property
    def has_new_held_out(self) -> bool:
        """Whether the run that resumes was evaluated on other tokens, so that its losses do not compare."""
        if not (self.source and self.resumes and self.progress.data_fingerprint and self.has_data):
            return False
        before, now = settings.as_stored(self.source), self._config
        counts = {
            min(one.run.eval_steps * one.run.eval_batch_size, self.corpus.held_out_sequences)
            for one in (before, now)
        }
        if len(counts - {0}) > 1:
            return True
        if stored := self.progress.held_out_fingerprint:
            return stored != self.corpus.held_out_fingerprint
        return upgrade.has_new_held_out(
            self.source, now, settings.data_of(self.source), self.corpus.fingerprint
        )

    def check_trainable(self, has_input_fn: bool) -> None:
        if self.source and self.resumes:
            settings.resumed(self._config, self.source)  # A stored run may be opened with a shorter context.
            settings.check_origins(self._config, self.source)
        self._check_budgets(has_input_fn)
        for task, path in self._config.run.benchmarks.items():
            read_items(task, path)
        if has_input_fn:
            return
        if not self._config.data.datasets:
            raise InputError(
                "datasets: is not set. Add datasets=PATH, a text file or a folder from `gpt-mesh tokenize`."
            )
        fingerprint = self.corpus.fingerprint
        if self.progress.data_fingerprint not in (None, fingerprint) and self._config.run.model_path is None:
            raise settings.another_run(self._config, "holds a run on other data")

    def held_out(self, data: str | None) -> Corpus:
        """The corpus whose held-out part is `data`, or else the run's own."""
        if data is None:
            if not (self.has_data and self.corpus.has_held_out):
                raise InputError("There is no held-out data. Give some with --data or eval_datasets.")
            self._say_if_changed()
            return self.corpus
        # Without a stored model, it is the training data that says which tokenizer this is.
        return self._open(None if self.source else self._config.data.datasets, data)

    @functools.cached_property
    def config(self) -> Config:
        """The config, with `n_vocab` filled in."""
        config = self._config
        return config if config.model.n_vocab else config.replace(n_vocab=self.tokenizer.n_vocab)

    @property
    def training_config(self) -> Config:
        """The config, with its length as `train_steps`, and `pack_examples` as the data needs it."""
        config = self.config.replace(train_steps=self.train_steps)
        with contextlib.suppress(InputError):  # An input_fn needs no data that can be read.
            return config.replace(pack_examples=bool(self._config.data.datasets) and self.corpus.is_packed)
        return config

    @functools.cached_property
    def train_steps(self) -> int:
        """The step at which the run ends, however its length was given."""
        config, done = self._config, self.progress
        if config.run.train_tokens:
            return budget.steps_for_tokens(config, done.step, done.tokens)
        if not config.run.train_epochs:
            return config.run.train_steps
        if not config.data.datasets:
            raise InputError(
                "train_epochs: counts passes over `datasets`, which is not set. Add datasets=PATH."
            )
        position = done.position if done.data_fingerprint in (None, self.corpus.fingerprint) else 0
        return budget.steps_for_epochs(config, done.step, position, self.corpus.sequences_per_epoch)

    @property
    def has_data(self) -> bool:
        return bool(self._config.data.datasets or self._config.data.eval_datasets)

    @functools.cached_property
    def corpus(self) -> Corpus:
        if self._data_error:
            raise self._data_error
        return self._open(self._config.data.datasets, self._config.data.eval_datasets)

    @functools.cached_property
    def known_tokenizer(self) -> Tokenizer | None:
        """The named tokenizer, with the conventions of this model and config."""
        tokenizer = self._named_tokenizer and self._adapt(self._named_tokenizer)
        if tokenizer and tokenizer.conventions.chat_template and self._data_may_name_tokenizer:
            return ending_turns(tokenizer) if self.corpus.has_conversations else tokenizer
        return tokenizer

    @functools.cached_property
    def _named_tokenizer(self) -> Tokenizer | None:
        """The tokenizer that the model, the data or the config names."""
        if self.source and self.source.tokenizer:
            return load_tokenizer(self.source.tokenizer)
        if self._data_may_name_tokenizer and self.corpus.named_tokenizer:
            return self.corpus.named_tokenizer
        return load_tokenizer(self._config.data.tokenizer) if self._config.data.tokenizer else None

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return self.known_tokenizer or self._adapt(load_tokenizer(self._assumed_tokenizer))

    @functools.cached_property
    def likely_tokenizer(self) -> Tokenizer | None:
        """The tokenizer for work that can do without one. GPT-2's is assumed only where its size fits."""
        if self.known_tokenizer is None and 0 < self.config.model.vocab_size - GPT2_EOS_ID <= 1024:
            with contextlib.suppress(InputError):
                return self._adapt(load_tokenizer("gpt2"))
        return self.known_tokenizer

    @property
    def masking_eos_id(self) -> int | None:
        return self.tokenizer.eos_id if self._config.data.mask_documents else None

    @property
    def _data_may_name_tokenizer(self) -> bool:
        """False for a stored model's own data: that was asked when the model was saved, and may since have gone."""
        own = settings.data_of(self.source) if self.source else {}
        return self.has_data and (
            not own or any(self._config.given.get(key) != own.get(key) for key in settings.DATA)
        )

    @functools.cached_property
    def _assumed_tokenizer(self) -> str:
        if isinstance(self.source, HuggingFaceModel) and not self.source.tokenizer:
            note(
                f"{self.source.path} holds no tokenizer.json, so GPT-2's is assumed. For another, set tokenizer."
            )
        return "gpt2"

    def _check_budgets(self, has_input_fn: bool) -> None:
        run = self._config.run
        if run.train_epochs and has_input_fn:
            raise InputError(
                "train_epochs: an input_fn does not say how long it is. Use train_steps or train_tokens."
            )
        steps = self.train_steps
        if not run.early_stopping:
            return
        if not (self.has_data and self.corpus.has_held_out):
            raise InputError("early_stopping: there is no held-out data to judge by. Set eval_datasets.")
        if not run.eval_steps:
            raise InputError("early_stopping: eval_steps=0 turns evaluations off. Raise it.")
        if not run.eval_interval or run.eval_interval >= steps > self.step:
            raise InputError(
                f"early_stopping: nothing is evaluated before the last step, {steps}. Set steps_per_eval below that."
            )

    def _say_if_changed(self) -> None:
        if self._has_compared or not (self.source and self._is_stored_run) or self._data_may_name_tokenizer:
            return
        self._has_compared, stored, corpus = True, self.source.progress, self.corpus
        if stored.held_out_fingerprint not in (None, corpus.held_out_fingerprint):
            note(
                f"The held-out data has changed since {self.source.path} was saved, so its losses do not compare."
            )
        elif stored.data_fingerprint not in (None, corpus.fingerprint):
            note(f"The training data has changed since {self.source.path} was saved.")

    def _fitted(self, fits_context: bool) -> "Inputs":
        """Works out what a new run's config leaves open. Data that cannot be read is an error once it is needed."""
        data, is_tuning = self._config.data, self.source is not None
        sizes: tuple[int | None, int | None] = (None, None)
        corpus = None
        if fits_context:
            with self._deferring_errors():
                sizes = self._sizes()
            self._config = fitting.with_context(self._config, *sizes)
        self._config.check_sizes()
        if data.datasets and (is_tuning or self._config.run.train_epochs):
            with self._deferring_errors():
                corpus = self.corpus
        sequences = corpus.sequences_per_epoch if corpus else None
        if is_tuning:
            self._config = fitting.for_tuning(
                self._config, sequences, corpus.held_out_sequences if corpus else 0
            )
        else:
            self._config = fitting.for_pretraining(self._config, sequences)
        return self

    @contextlib.contextmanager
    def _deferring_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self._data_error = error

    def _sizes(self) -> tuple[int | None, int | None]:
        """The tokens in the longest example, and those of plain text to train on."""
        data, longest, texts = self._config.data, [], []
        named = (self.source and self.source.tokenizer) or data.tokenizer or self._assumed_tokenizer
        tokenizer = LazyTokenizer.named(named).adapted(self._adapt)
        with without_notes():  # They come when the corpus is opened.
            for key in settings.DATA:
                for name in (name for name, weight in parse_entries(key, self._config[key]) if weight != 0):
                    if (lengths := example_lengths(name, tokenizer, ReadOptions.of(data))) is not None:
                        longest.append(int(lengths.max()))
                    elif key == "datasets":
                        texts.append(name)
            tokens = self._open(texts, data.eval_datasets, n_ctx=1).train_tokens if texts else None
        return max(longest, default=None), tokens

    def _open(self, datasets: Any, eval_datasets: Any, n_ctx: int | None = None) -> Corpus:
        data = self._config.data
        corpus = open_corpus(
            datasets,
            eval_datasets,
            tokenizer=self.source.tokenizer if self.source else None,
            default_tokenizer=data.tokenizer or self._assumed_tokenizer,
            n_ctx=n_ctx or self._config.model.n_ctx,
            seed=self._config.run.seed,
            shuffle=data.shuffle,
            packed=data.pack_examples is not False,
            adapt=self._adapt,
            reading=ReadOptions.of(data),
            resumed=self.source.progress.data_fingerprint if self.source and self._is_stored_run else None,
        )
        if corpus.has_examples:
            self._config.model.require_causal("A dataset of pairs or conversations", "Use plain text.")
        return corpus
