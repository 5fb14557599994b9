"""From `freeze` and the LoRA keys to the parameters that train."""

import dataclasses
import functools
from fnmatch import fnmatchcase

from gpt_mesh import ops
from gpt_mesh.config import ModelSettings
from gpt_mesh.config.tuning import TARGETS, TuningSettings
from gpt_mesh.errors import InputError, suggest
from gpt_mesh.mesh.shim import tf
from gpt_mesh.model.gpt import parameters_of


@functools.lru_cache(8)
def tuning_of(model: ModelSettings, settings: TuningSettings, precision: str = "float32") -> ops.Tuning:
    if not settings.lora_rank and not settings.freeze:
        return ops.Tuning()
    base, tuning = list(parameters_of(model)), ops.Tuning(frozen_dtype=tf.as_dtype(precision))
    names, frozen = base, set()
    if settings.lora_rank:
        adapted = _adapted(base, settings.lora_targets or ("all-linear",))
        ids = settings.lora_token_ids or ()
        for id_ in (id_ for id_ in ids if not 0 <= id_ < model.vocab_size):
            raise InputError(f"lora_token_ids: {id_} is not a token; n_vocab is {model.vocab_size}.")
        tuning = dataclasses.replace(
            tuning, adapted=adapted, rank=settings.lora_rank, scale=settings.lora_scale, token_ids=ids
        )
        names, frozen = list(parameters_of(model, ops.Graph(tuning=tuning))), set(base)
    for pattern in settings.freeze or ():
        # A name also stands for all that is below it.
        if not (found := {x for x in names if fnmatchcase(x, pattern) or fnmatchcase(x, f"{pattern}/*")}):
            raise InputError(f'freeze: no parameter matches "{pattern}". {suggest(pattern, names)}')
        frozen |= found
    if frozen.issuperset(names):
        raise InputError("freeze: matches every parameter, so nothing would train. Use a narrower pattern.")
    return dataclasses.replace(tuning, frozen=frozenset(frozen))


def _adapted(names: list[str], targets: tuple[str, ...]) -> frozenset[str]:
    weights = {name.partition("/")[2] for name in names}
    present = {projection for projection in TARGETS["all-linear"] if f"{projection}/weight" in weights}
    for target in targets:
        if present.isdisjoint(TARGETS[target]):
            raise InputError(
                f"lora_targets: this model has no {target}. It has: {', '.join(sorted(present))}."
            )
    return frozenset(present.intersection(name for target in targets for name in TARGETS[target]))
