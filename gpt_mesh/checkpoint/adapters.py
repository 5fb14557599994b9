"""A stored model's LoRA adapters: whether a config goes on with them, and merging them if it does not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpt_mesh import ops
from gpt_mesh.checkpoint.source import Source, View
from gpt_mesh.config.tuning import TOKEN_ROWS
from gpt_mesh.model.adapters import A, B
from gpt_mesh.model.tuning import tuning_of


def stored_tuning(source: Source) -> ops.Tuning:
    config = source.config
    return tuning_of(config.model, config.tuning)


def for_tuning(source: Source, tuning: ops.Tuning) -> Source:
    """The model with those of its adapters that `tuning` does not go on with merged into its weights."""
    stored = stored_tuning(source)
    goes_on = (stored.adapted, stored.rank, stored.scale) == (tuning.adapted, tuning.rank, tuning.scale)
    adapted = frozenset() if goes_on else stored.adapted
    ids = () if stored.token_ids == tuning.token_ids else stored.token_ids
    if not (adapted or ids):
        return source
    return _Merged.of(
        source, tuning=ops.Tuning(adapted=adapted, rank=stored.rank, scale=stored.scale, token_ids=ids)
    )


def merged(
    read: Callable[..., Any], tuning: ops.Tuning, name: str, shape: tuple[int, ...], region: tuple[slice, ...]
) -> Any:
    """A region of a parameter, with its adapter added in float32 if it has one. `read` is like `Source.read`."""
    weight, names = read(name, shape, region), adapter_of(name, tuning)
    if name in TOKEN_ROWS and (ids := np.array(tuning.token_ids)).size:
        rows = np.asarray(read(TOKEN_ROWS[name], (len(ids), shape[1]), (slice(0, len(ids)), region[1])))
        weight, inside = np.array(weight, np.float32), (region[0].start <= ids) & (ids < region[0].stop)
        weight[ids[inside] - region[0].start] += rows[inside]
    if not names:
        return weight
    cut, rank = input_dims(name), tuning.rank
    a = read(names[0], (*shape[:cut], rank), (*region[:cut], slice(0, rank)))
    b = read(names[1], (rank, *shape[cut:]), (slice(0, rank), *region[cut:]))
    weight, a, b = (np.asarray(x, np.float32) for x in (weight, a, b))
    return weight + tuning.scale * np.tensordot(a, b, 1)


def adapter_of(name: str, tuning: ops.Tuning) -> tuple[str, str] | None:
    """The names of the two matrices that adapt a parameter, if any do."""
    projection, _, last = name.rpartition("/")
    is_adapted = last == "weight" and projection.partition("/")[2] in tuning.adapted
    return (f"{projection}/{A}", f"{projection}/{B}") if is_adapted else None


def input_dims(name: str) -> int:
    """How many leading dimensions of a projection's matrix are its inputs: heads, group and features, or one."""
    return 3 if "/attention/output/" in name else 1


@dataclass(kw_only=True)
class _Merged(View):
    tuning: ops.Tuning  # What is merged.

    def has(self, name: str) -> bool:
        if name in TOKEN_ROWS.values() and self.tuning.token_ids:
            return False
        return not (self.tuning.adapted and name.endswith((A, B))) and self.source.has(name)

    def read(self, name: str, shape: tuple[int, ...], region: tuple[slice, ...]) -> Any:
        names = (TOKEN_ROWS[name],) if name in TOKEN_ROWS else adapter_of(name, self.tuning)
        if names and not self.source.has(names[0]):
            return self.source.read(name, shape, region)
        return merged(self.source.read, self.tuning, name, shape, region)
