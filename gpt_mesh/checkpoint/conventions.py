"""The conventions that a model is used with: what its checkpoint records, and what the config adds."""

import functools
import os

from gpt_mesh import files
from gpt_mesh.checkpoint import settings
from gpt_mesh.checkpoint.native import Checkpoint
from gpt_mesh.checkpoint.source import Source
from gpt_mesh.config import Config
from gpt_mesh.console import note
from gpt_mesh.data.sources import lookup
from gpt_mesh.data.sources.entries import parse_entries
from gpt_mesh.documents.inputs import FORMATS
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer, templates
from gpt_mesh.tokenizer.encoding import ending_turns
from gpt_mesh.tokenizer.loading import LocalFolder

_say_once = functools.cache(note)


class Adapter:
    """Gives a tokenizer the conventions of one model and config."""

    def __init__(self, config: Config, source: Source | None, resumes: bool) -> None:
        self._config, self._source, self._resumes = config, source, resumes

    def __call__(self, tokenizer: Tokenizer) -> Tokenizer:
        data, rules = self._config.data, tokenizer.conventions
        if not rules.is_recorded and (had_pairs := self._unrecorded_pairs) is not None:
            # Without a record, training put end-of-text before each pair, and nothing before a document.
            opening = (tokenizer.eos_id,) * had_pairs
            tokenizer = tokenizer.with_conventions(opening=opening, legacy_pairs=had_pairs)
        tokenizer = tokenizer.with_conventions(
            parse_special_tokens=data.parse_special_tokens,
            legacy_pairs=tokenizer.conventions.legacy_pairs and self._resumes,
            legacy_turns=rules.had_legacy_turns and self._goes_on_with_its_data,
        )
        if not data.chat_template:
            return tokenizer
        stored = self._source.settings.get("chat_template") if self._source and rules.chat_template else None
        if stored != data.chat_template:
            return ending_turns(templates.with_template(tokenizer, data.chat_template))
        # The checkpoint's copy stands for a file that may since have changed or gone.
        if not files.exists(os.path.expanduser(data.chat_template)):
            return tokenizer
        current = templates.with_template(tokenizer, data.chat_template)
        if self._resumes and current.conventions.chat_template != rules.chat_template:
            _say_once(
                f"{stored} has changed, and the run keeps its own copy. To use the file, give it a new name."
            )
            return tokenizer
        return ending_turns(current)

    @property
    def _goes_on_with_its_data(self) -> bool:
        source = self._source
        if not (self._resumes and source and isinstance(source.tokenizer, LocalFolder)):
            return False
        return self._config.given.get("datasets") == settings.data_of(source).get("datasets")

    @functools.cached_property
    def _unrecorded_pairs(self) -> bool | None:
        """For a checkpoint whose tokenizer has no record, whether it was trained on pairs. Otherwise None."""
        source = self._source
        if not isinstance(source, Checkpoint) or source.tokenizer != source.path:
            return None
        return None if load_tokenizer(source.path).conventions.is_recorded else _trained_on_pairs(source)


def _trained_on_pairs(checkpoint: Checkpoint) -> bool:
    if checkpoint.progress.data_fingerprint is None:  # Its data came from an input_fn.
        return False
    for name, weight in parse_entries("datasets", settings.data_of(checkpoint).get("datasets")):
        try:
            if weight != 0 and lookup.is_text(name) and lookup.holds_examples(name):
                return True
        except InputError:
            if any(extension in name.lower() for extension, kind in FORMATS.items() if kind != "text"):
                note(
                    f"{checkpoint.path} does not record how its prompts start, and {name} is not there to "
                    "tell. It is taken to be plain text. If it held prompts and completions, put it back."
                )
    return False
