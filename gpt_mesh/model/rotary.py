"""The frequencies of rotary positions, and the ways to stretch them over a longer context."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpt_mesh.config import ModelSettings
from gpt_mesh.config.rotary import ORIGINAL

Scaling = Mapping[str, Any]


class Rotation(NamedTuple):
    frequencies: tuple[float, ...]  # In radians a position, for each pair of features that turns.
    amplitude: float = 1.0


def rotation(settings: ModelSettings, kind: str) -> Rotation:
    """For a layer with this kind of attention."""
    own_base = settings.local_rotary_base if kind == "local" else None
    base, pairs = own_base or settings.rotary_base, settings.rotary_features // 2
    plain = tuple(base ** (-i / pairs) for i in range(pairs))
    if own_base or settings.rotary_scaling is None:
        return Rotation(plain)
    scaling = settings.rotary_scaling.spelled_out(settings.positions)
    if scaling["rope_type"] == "longrope":
        return _longrope(scaling, plain, settings.n_ctx > scaling[ORIGINAL])
    shares = _SLOWED[scaling["rope_type"]](scaling, plain, base)
    scaled = (x * (1 - share + share / scaling["factor"]) for x, share in zip(plain, shares, strict=True))
    return Rotation(tuple(scaled), _yarn_amplitude(scaling) if scaling["rope_type"] == "yarn" else 1.0)


def _longrope(scaling: Scaling, frequencies: tuple[float, ...], is_long: bool) -> Rotation:
    """Each frequency has a divisor of its own (Ding et al., 2024)."""
    divisors = scaling["long_factor" if is_long else "short_factor"]
    usual = math.sqrt(1 + math.log(scaling["factor"]) / math.log(max(2, scaling[ORIGINAL])))
    slowed = tuple(x / divisor for x, divisor in zip(frequencies, divisors, strict=True))
    return Rotation(slowed, scaling.get("attention_factor", usual))


def _ramp(x: float, low: float, high: float) -> float:
    return min(1.0, max(0.0, (x - low) / ((high - low) or 0.001)))


def _linear(scaling: Scaling, frequencies: tuple[float, ...], base: float) -> list[float]:
    return [1.0] * len(frequencies)


def _llama3(scaling: Scaling, frequencies: tuple[float, ...], base: float) -> list[float]:
    """Slows the pairs that make few turns in the original context."""
    turns = (x * scaling[ORIGINAL] / math.tau for x in frequencies)
    return [1 - _ramp(x, scaling["low_freq_factor"], scaling["high_freq_factor"]) for x in turns]


def _yarn(scaling: Scaling, frequencies: tuple[float, ...], base: float) -> list[float]:
    """The same, with a ramp over the pairs' indices instead of their turns (Peng et al., 2023)."""
    pairs = len(frequencies)
    low, high = (
        pairs * math.log(scaling[ORIGINAL] / (scaling[turns] * math.tau)) / math.log(base)
        for turns in ("beta_fast", "beta_slow")
    )
    if scaling["truncate"]:
        low, high = math.floor(low), math.ceil(high)
    return [_ramp(i, max(low, 0), min(high, 2 * pairs - 1)) for i in range(pairs)]


def _yarn_amplitude(scaling: Scaling) -> float:
    """Sharpens attention, which a longer context would flatten."""
    growth = 0.1 * math.log(scaling["factor"])
    if "attention_factor" in scaling:
        return scaling["attention_factor"]
    if scaling.get("mscale") and scaling.get("mscale_all_dim"):
        return (1 + growth * scaling["mscale"]) / (1 + growth * scaling["mscale_all_dim"])
    return 1 + growth


# For each pair, the share of its frequency that is divided by the factor.
_SLOWED: dict[str, Callable[[Scaling, tuple[float, ...], float], list[float]]] = {
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
}
