"""The corpus and the tokenizer that a config and its stored model name. Each is opened when it is first needed."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterator
from typing import Any

from gpt_mesh import files
from gpt_mesh.checkpoint import origins, upgrade
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel
from gpt_mesh.checkpoint.source import Source
from gpt_mesh.config import Config
from gpt_mesh.config.run import DATA
from gpt_mesh.console import note, note_once, without_notes
from gpt_mesh.data import Corpus, example_lengths, open_corpus
from gpt_mesh.data.sources.dataset import LazyTokenizer
from gpt_mesh.data.sources.entries import parse_entries
from gpt_mesh.documents.reading import ReadOptions
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer, templates
from gpt_mesh.tokenizer.encoding import ending_turns
from gpt_mesh.tokenizer.loading import GPT2_EOS_ID


class RunData:
    def __init__(
        self, config: Config, source: Source | None = None, resumes: bool = False, is_own_config: bool = False
    ) -> None:
        """`resumes` if `source` is this run's checkpoint; `is_own_config` if the config is that of `source`'s run."""
        self._config, self._source, self._resumes = config, source, resumes
        self._stored = source if resumes or is_own_config else None
        self._upgraded = upgrade.conventions_of(source, config, resumes)
        self.is_set = bool(config.data.datasets or config.data.eval_datasets)
        self.error: InputError | None = None
        # A stored model's own data said what it had to say of the tokenizer when the model was saved, and may be gone.
        own = origins.data_of(source) if source else {}
        self._is_new = self.is_set and (not own or any(config.given.get(key) != own.get(key) for key in DATA))

    @functools.cached_property
    def corpus(self) -> Corpus:
        if self.error:
            raise self.error
        return self._open(self._config.data.datasets, self._config.data.eval_datasets)

    @property
    def has_held_out(self) -> bool:
        return self.is_set and self.corpus.has_held_out

    def held_out(self, path: str | None) -> Corpus:
        """The corpus whose held-out part is at `path`, or else the run's own."""
        if path is not None:
            # Without a stored model, it is the training data that says which tokenizer this is.
            return self._open(None if self._source else self._config.data.datasets, path)
        if not self.has_held_out:
            raise InputError("There is no held-out data. Give some with --data or eval_datasets.")
        return self._compared

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The one that the model, the data or the config names, and otherwise GPT-2's."""
        named = not (self._source and self._source.tokenizer) and self._is_new and self.corpus.named_tokenizer
        tokenizer = self._adapted(named or load_tokenizer(self._tokenizer_spec))
        has_turns = tokenizer.conventions.chat_template and self._is_new and self.corpus.has_conversations
        return ending_turns(tokenizer) if has_turns else tokenizer

    def tokenizer_if_known(self, n_vocab: int | None = None) -> Tokenizer | None:
        """For work that can do without one. With `n_vocab`, GPT-2's is assumed where its size fits."""
        is_named = (self._source and self._source.tokenizer) or self._config.data.tokenizer
        if is_named or (self._is_new and self.corpus.named_tokenizer):
            return self.tokenizer
        with contextlib.suppress(InputError):
            return self.tokenizer if 0 < (n_vocab or 0) - GPT2_EOS_ID <= 1024 else None
        return None

    def sizes(self) -> tuple[int | None, int | None]:
        """The tokens in the longest example, and those of plain text to train on."""
        data, longest, texts = self._config.data, [], []
        tokenizer = LazyTokenizer.named(self._tokenizer_spec).adapted(self._adapted)
        with without_notes():  # They come when the corpus is opened.
            for key in DATA:
                for name in (name for name, weight in parse_entries(key, self._config[key]) if weight != 0):
                    if (lengths := example_lengths(name, tokenizer, self._reading)) is not None:
                        longest.append(int(lengths.max()) + self._config.model.declaration.reply_tokens)
                    elif key == "datasets":
                        texts.append(name)
            tokens = self._open(texts, data.eval_datasets, n_ctx=1).train_tokens if texts else None
        return max(longest, default=None), tokens

    @contextlib.contextmanager
    def deferring_errors(self) -> Iterator[None]:
        """An error inside is raised once the corpus is needed, which under an `input_fn` is never."""
        try:
            yield
        except InputError as error:
            self.error = error

    @property
    def _reading(self) -> ReadOptions:
        options = ReadOptions.of(self._config.data)
        return dataclasses.replace(options, records=self._config.model.declaration.records)

    @property
    def _tokenizer_spec(self) -> str:
        source = self._source
        if spec := (source and source.tokenizer) or self._config.data.tokenizer:
            return spec
        if isinstance(source, HuggingFaceModel):
            note_once(
                f"{source.path} holds no tokenizer.json, so GPT-2's is assumed. For another, set tokenizer."
            )
        return "gpt2"

    def _adapted(self, tokenizer: Tokenizer) -> Tokenizer:
        """With the conventions of this model and config."""
        data, own = self._config.data, tokenizer.conventions.chat_template
        tokenizer = self._upgraded(tokenizer).with_conventions(parse_special_tokens=data.parse_special_tokens)
        if not (name := data.chat_template):
            return tokenizer
        # A checkpoint's copy stands for a file that may since have changed or gone.
        is_copy = own and self._source and self._source.settings.get("chat_template") == name
        if is_copy and not files.exists(os.path.expanduser(name)):
            return tokenizer
        current = templates.with_template(tokenizer, name)
        if is_copy and self._resumes and current.conventions.chat_template != own:
            note_once(
                f"{name} has changed, and the run keeps its own copy. To use the file, give it a new name."
            )
            return tokenizer
        return ending_turns(current)

    @functools.cached_property
    def _compared(self) -> Corpus:
        """The corpus, with a note if it is no longer what the stored model was saved with."""
        corpus = self.corpus
        if (stored := self._stored) and not self._is_new:
            if stored.progress.held_out_fingerprint not in (None, corpus.held_out_fingerprint):
                note(
                    f"The held-out data has changed since {stored.path} was saved, so its losses do not compare."
                )
            elif stored.progress.data_fingerprint not in (None, corpus.fingerprint):
                note(f"The training data has changed since {stored.path} was saved.")
        return corpus

    def _open(self, datasets: Any, eval_datasets: Any, n_ctx: int | None = None) -> Corpus:
        data = self._config.data
        resumed = self._stored.progress.data_fingerprint if self._stored and datasets else None
        corpus = open_corpus(
            datasets,
            eval_datasets,
            tokenizer=self._source.tokenizer if self._source else None,
            default_tokenizer=self._tokenizer_spec,
            n_ctx=n_ctx or self._config.model.n_ctx,
            seed=self._config.run.seed,
            shuffle=data.shuffle,
            packed=data.pack_examples is not False,
            share_prefixes=self._config.may_share_prefixes,
            adapt=self._adapted,
            reading=self._reading,
            resumed=resumed,
            rules=upgrade.rules_of(resumed),
        )
        if corpus.has_examples:
            self._config.model.require_causal("A dataset of pairs or conversations", "Use plain text.")
        return corpus
