"""The values of `moe_layers` and `moe_params`."""

import math
from dataclasses import dataclass
from typing import Any

from gpt_mesh.config import limits
from gpt_mesh.config.declare import list_of, of_kind, one_of, show
from gpt_mesh.errors import InputError

_KINDS = {
    "moe_num_experts": (int, 2, limits.EXPERTS),
    "moe_hidden_size": (int, 1, 4 * limits.WIDTH),
    "moe_loss_coef": (float, 0, math.inf),
    "moe_top_k": (int, 1, limits.EXPERTS),
    "moe_normalize": (bool, 0, 1),
}


@dataclass(frozen=True)
class Experts:
    moe_num_experts: int = 16
    moe_hidden_size: int | None = None
    moe_loss_coef: float = 0.01
    moe_top_k: int = 2
    moe_normalize: bool = True  # Whether the shares of the chosen experts sum to 1.


def parse_layers(key: str, value: Any) -> tuple[int, ...] | str:
    """`Config` spells out "all", since it knows the depth."""
    return value if value == "all" else list_of(int)(key, value)


def parse_experts(key: str, value: Any) -> Experts:
    if not isinstance(value, dict):
        raise InputError(f'{key}: must be an object such as {{"moe_num_experts": 8}}, not {show(value)}.')
    given = {}
    for name, item in value.items():
        name = one_of(key, name, tuple(_KINDS))
        kind, least, most = _KINDS[name]
        if item is not None:
            given[name] = of_kind(f"{key}.{name}", item, kind)
            if given[name] < least:
                raise InputError(f"{key}.{name}: must be at least {least}, not {item}.")
            if given[name] > most:
                raise InputError(f"{key}.{name}: must be at most {most}, not {item}.")
    experts = Experts(**given)
    if experts.moe_top_k > experts.moe_num_experts:
        raise InputError(f"{key}.moe_top_k: must be at most moe_num_experts, {experts.moe_num_experts}.")
    if experts.moe_top_k == 1 and experts.moe_normalize:
        raise InputError(
            f"{key}.moe_top_k: one expert's share would always be 1, and its router could not learn. "
            'Add "moe_normalize": false.'
        )
    return experts
