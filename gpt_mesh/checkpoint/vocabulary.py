"""Starting from a stored model with a tokenizer that has more tokens."""

import dataclasses
from typing import Any

import numpy as np

from gpt_mesh.checkpoint.source import Source, View, whole_region
from gpt_mesh.config import Config
from gpt_mesh.config.declare import show
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.tokenizer import Tokenizer, load_tokenizer

_BY_TOKEN = ("token_embedding", "output/weight", "output/bias")  # These have a row for each token.
_ROWS_AT_ONCE = 4096


def with_vocabulary_of(config: Config, source: Source) -> tuple[Config, Source, int]:
    """For `init_from`: the stored model with the config's `tokenizer`, and the `n_vocab` that it then needs.

    Under LoRA, the config gains those tokens as `lora_token_ids`, since frozen rows could never tell them apart.
    """
    stored = source.config
    rows, (spec, added) = stored.model.vocab_size, _tokenizer_of(config, source)
    size = max(rows, added.stop, (config.model.n_vocab or 0) if "n_vocab" in config.typed else 0)
    if size > rows:
        note(f"n_vocab grows from {rows:,} to {size:,}. Each new row starts as the mean of the old ones.")
    if config.tuning.lora_rank and config.tuning.lora_token_ids is None:
        ids = sorted({*(stored.tuning.lora_token_ids or ()), *added, *range(rows, size)})
        if ids:
            note(f"The rows of {len(ids):,} new token{'s' * (len(ids) > 1)} train beside the adapters.")
            config = config.with_defaults(lora_token_ids=ids)
    return config, dataclasses.replace(source, tokenizer=spec), size


def _tokenizer_of(config: Config, source: Source) -> tuple[str | None, range]:
    """The tokenizer to use, and the ids that it has and the stored model's lacks."""
    spec = config.data.tokenizer
    if "tokenizer" not in config.chosen or not spec or spec == source.tokenizer:
        return source.tokenizer, range(0)
    tokenizer, own = load_tokenizer(spec), _own_tokenizer(source)
    if own and (difference := conflict(own, tokenizer)):
        problem = f"tokenizer: {spec} does not extend that of {source.path}: {difference}."
        if "tokenizer" in config.typed:
            raise InputError(f"{problem} Add tokens to the model's own tokenizer, or drop the key.")
        note(f"{problem} Using the model's.")
        return source.tokenizer, range(0)
    known = own.n_vocab if own else source.config.model.vocab_size
    return spec, range(known, tokenizer.n_vocab) if known < tokenizer.n_vocab else range(0)


def _own_tokenizer(source: Source) -> Tokenizer | None:
    """None also if it cannot be read, which is a good reason to name another."""
    try:
        return load_tokenizer(source.tokenizer) if source.tokenizer else None
    except InputError as error:
        note(f"{error} So it is not compared with the one that replaces it.")
        return None


def conflict(own: Tokenizer, other: Tokenizer) -> str | None:
    """The first id to which the two give different meanings."""
    for id_ in range(own.n_vocab if own.fingerprint != other.fingerprint else 0):
        if (was := own.decode([id_])) and was != (now := other.decode([id_])):
            return f"id {id_} is {show(now) if now else 'missing'}, not {show(was)}"
    return None


@dataclasses.dataclass(kw_only=True)
class Grown(View):
    """A stored model with more or fewer rows for tokens, as it is asked. Each new one is the mean of the old."""

    _means: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def read(self, name: str, shape: tuple[int, ...], region: tuple[slice, ...]) -> Any:
        if name not in _BY_TOKEN or shape[0] == (rows := self.config.model.vocab_size):
            return self.source.read(name, shape, region)
        (span, *rest), shape = region, (rows, *shape[1:])
        value = np.empty([x.stop - x.start for x in region], np.float32)
        if old := max(0, min(span.stop, rows) - span.start):
            value[:old] = np.asarray(
                self.source.read(name, shape, (slice(span.start, span.start + old), *rest))
            )
        if old < len(value):
            value[old:] = self._mean(name, shape)[tuple(rest)]
        return value

    def _mean(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name not in self._means:
            spans = (slice(at, min(shape[0], at + _ROWS_AT_ONCE)) for at in range(0, shape[0], _ROWS_AT_ONCE))
            parts = (self.source.read(name, shape, (span, *whole_region(shape[1:]))) for span in spans)
            self._means[name] = np.asarray(
                sum(np.asarray(x).astype(np.float64).sum(0) for x in parts) / shape[0]
            )
        return self._means[name]
