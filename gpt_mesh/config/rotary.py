"""The value of `rotary_scaling`, which is Hugging Face's `rope_scaling`."""

from dataclasses import dataclass
from typing import Any

from gpt_mesh.config.declare import list_of, of_kind, one_of, show
from gpt_mesh.errors import InputError

ORIGINAL = "original_max_position_embeddings"
_LISTS = ("short_factor", "long_factor")  # Each has a divisor for every frequency.
# What each type takes beside `factor`, with the defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "linear": {},
    "llama3": {ORIGINAL: None, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "yarn": {
        ORIGINAL: None,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": True,
        **dict.fromkeys(["attention_factor", "mscale", "mscale_all_dim"]),
    },
    "longrope": dict.fromkeys([ORIGINAL, "attention_factor", *_LISTS]),
}
_KINDS = {ORIGINAL: int, "truncate": bool}
_SMALLEST = 1e-6


@dataclass(frozen=True)
class RotaryScaling:
    rope_type: str
    factor: float
    original_max_position_embeddings: int | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    truncate: bool | None = None
    attention_factor: float | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    short_factor: tuple[float, ...] | None = None
    long_factor: tuple[float, ...] | None = None

    def check_pairs(self, pairs: int) -> None:
        for name in _LISTS if self.rope_type == "longrope" else ():
            if len(getattr(self, name) or ()) != pairs:
                raise InputError(f"rotary_scaling.{name}: must list {pairs} numbers, one for each frequency.")

    def spelled_out(self, positions: int) -> dict[str, Any]:
        """As JSON. `positions` is the original context, unless this names one."""
        values = {name: value for name, value in vars(self).items() if value is not None}
        return values if self.rope_type == "linear" else {ORIGINAL: positions} | values


def parse_scaling(key: str, value: Any) -> RotaryScaling:
    given = {name: x for name, x in value.items() if x is not None} if isinstance(value, dict) else {}
    kind = given.pop("rope_type", given.pop("type", None))
    if kind is not None:
        kind = one_of(f"{key}.rope_type", kind, tuple(_DEFAULTS))
    if kind is None or "factor" not in given:
        raise InputError(
            f'{key}: must be an object such as {{"rope_type": "yarn", "factor": 4}}, not {show(value)}.'
        )
    values = dict(_DEFAULTS[kind])
    for name, item in given.items():
        name = one_of(f"{key} of type {kind}", name, ("factor", *_DEFAULTS[kind]))
        if name in _LISTS:
            values[name] = list_of(float)(f"{key}.{name}", item)
            if min(values[name], default=1) < _SMALLEST:
                raise InputError(f"{key}.{name}: all its numbers must be above 0.")
            continue
        values[name] = of_kind(f"{key}.{name}", item, _KINDS.get(name, float))
        least = {"factor": 1, ORIGINAL: 1, "truncate": 0, "mscale": 0, "mscale_all_dim": 0}.get(
            name, _SMALLEST
        )
        if values[name] < least:
            raise InputError(f"{key}.{name}: must be at least {least}, not {item}.")
    for low, high in ("low_freq_factor", "high_freq_factor"), ("beta_slow", "beta_fast"):
        if low in values and values[low] > values[high]:
            raise InputError(f"{key}.{high}: must be at least {low}, {values[low]}, not {values[high]}.")
    return RotaryScaling(kind, **values)
