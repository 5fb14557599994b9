"""The model that exported adapters belong to. It is found by comparing weights, since a path proves nothing."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gpt_mesh import hub, ops
from gpt_mesh.checkpoint import adapters, lookup, origins
from gpt_mesh.checkpoint.hugging_face import HuggingFaceModel
from gpt_mesh.checkpoint.hugging_face.config import lost
from gpt_mesh.checkpoint.source import Source
from gpt_mesh.config import Config
from gpt_mesh.config.tuning import TOKEN_ROWS
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.export.weights import Exported, reader_of
from gpt_mesh.model import parameters_of

_WHOLE = "--format hf exports the whole model"
_ROWS_AT_ONCE = 4096


class Base(NamedTuple):
    name: str | None  # By which transformers finds it, if it can.
    token_ids: list[int]  # Those whose rows it lacks, or has otherwise.
    revision: str | None = None


def base_of(model: Exported) -> Base:
    """Raises `InputError` unless the adapters and these rows, on that base, make this very model."""
    trained = set(model.tuning.token_ids)
    if not model.origins:
        _say(model, f"The adapters belong to weights drawn from a seed, which transformers lacks; {_WHOLE}.")
        return Base(None, sorted(trained))
    problems: list[str] = []
    for source in _candidates(model, problems):
        if (ids := _other_rows(model, source)) is None:
            problems.insert(
                0, f"{source.path} has other weights than those that the adapters were trained on."
            )
            continue
        _check_settings(model, source)
        if type(source) is HuggingFaceModel:
            if not source.path.startswith(hub.PREFIX):
                return Base(source.path, sorted(ids | trained))
            name, revision = hub.resolve(source.path.removeprefix(hub.PREFIX))
            return Base(name, sorted(ids | trained), revision)
        _say(
            model,
            f"The adapters belong to {source.path}, which is no plain model of transformers'. Export that with "
            "--format hf, and name it as base_model_name_or_path in adapter_config.json.",
        )
        return Base(None, sorted(ids | trained))
    raise InputError(
        f"format: peft needs the model that was adapted. {problems[0]} Say where it is with init_from=MODEL; "
        f"otherwise {_WHOLE}."
    )


def _candidates(model: Exported, problems: list[str]) -> Iterator[Source]:
    """Plain models of transformers' come first."""
    others = []
    for path in origins.models(model.origins):
        try:
            source = lookup.open_model(path, fallback=Config(model.settings.structure() | {"n_ctx": 1}))
        except InputError as error:
            problems.append(f"{str(error).partition('. ')[0].rstrip('.')}.")
            continue
        if type(source) is HuggingFaceModel:
            yield source
        else:
            others.append(source)
    yield from others


def _other_rows(model: Exported, source: Source) -> set[int] | None:
    """The tokens whose frozen rows the source does not have. None if it differs in any other weight."""
    ours, theirs = parameters_of(model.settings), parameters_of(source.config.model)
    read = reader_of(adapters.for_tuning(source, ops.Tuning()))
    ids: set[int] = set()
    for name in sorted(ours.keys() | theirs.keys(), key=TOKEN_ROWS.__contains__):
        if name not in ours:  # An export fills in the biases that our model lacks.
            if read(name, theirs[name].shape).any():
                return None
            continue
        shape = ours[name].shape
        if name not in theirs or (
            theirs[name].shape[1:] != shape[1:] if name in TOKEN_ROWS else theirs[name].shape != shape
        ):
            return None
        value, base = np.atleast_1d(model.read(name, shape), read(name, theirs[name].shape))
        other = _differing(value[: len(base)], base[: len(value)])
        if len(base) > len(value) or (other and name not in TOKEN_ROWS):
            return None
        ids.update(other, range(len(base), len(value)))
    return ids


def _differing(value: np.ndarray, base: np.ndarray) -> list[int]:
    """The rows that are further apart than rounding to 16 bits would leave them."""
    found: list[int] = []
    for start in range(0, len(value), _ROWS_AT_ONCE):
        a, b = (np.asarray(x[start : start + _ROWS_AT_ONCE], np.float32) for x in (value, base))
        if not np.array_equal(a, b):
            is_far = np.abs(a - b) > 2.0**-7 * np.abs(b) + 2.0**-23
            found += (start + np.flatnonzero(is_far.reshape(len(a), -1).any(1))).tolist()
    return found


def _check_settings(model: Exported, source: Source) -> None:
    ours, theirs = model.settings, source.config.model
    # The weights have been compared, and rotary positions work the same in a longer context.
    structure = ours.structure() | {"n_vocab": theirs.vocab_size, "n_positions": theirs.positions}
    if differences := lost(structure, theirs.structure()):
        raise InputError(
            f"format: peft takes all settings from the base, and {source.path} does not have this model's "
            f"{', '.join(differences)}; {_WHOLE}."
        )
    # peft grows a model to the size of the adapter's tokenizer, and no further.
    tokens = max(theirs.vocab_size, model.tokenizer.n_vocab if model.tokenizer else 0)
    if ours.vocab_size != tokens:
        raise InputError(
            f"format: peft would give {source.path} {tokens:,} tokens, and this model's n_vocab is "
            f"{ours.vocab_size:,}; {_WHOLE}."
        )


def _say(model: Exported, message: str) -> None:
    if model.writes:
        note(message)
