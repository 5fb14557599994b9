"""What `precision=auto` means: the hardware's fastest type, unless that would harm a stored model."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpt_mesh.checkpoint.source import Source
from gpt_mesh.config import Config
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation.rounding import rounding_cost
from gpt_mesh.planning.hardware import Hardware
from gpt_mesh.tokenizer import Tokenizer

# The promise is 1% of the loss. The rest is a margin for texts unlike the one that is measured.
_MOST_COST = 0.0075


@dataclass(frozen=True)
class Stored:
    """The model that a command starts from."""

    source: Source
    tokenizer: Callable[[], Tokenizer | None]
    resumes: bool = False  # Whether its training goes on.


def fitted(hardware: Hardware, config: Config, stored: Stored | None) -> Hardware:
    """The hardware, with the type that `auto` stands for on it. Says why, if that is float32 for the model's sake."""
    if stored is None or config.mesh.precision != "auto" or (fast := hardware.precision) == "float32":
        return hardware
    if reason := _against(fast, config, stored):
        note(f"precision=auto is float32, since {reason}. To overrule that, set precision={fast}.")
        return in_float32(hardware)
    return hardware


def in_float32(hardware: Hardware) -> Hardware:
    return replace(hardware, precision="float32", flops=hardware.flops / 2)


def _against(precision: str, config: Config, stored: Stored) -> str | None:
    source = stored.source
    # A run keeps the choice that it began with, whatever has become of its weights.
    if stored.resumes and source.defaults.get("precision") == "float32":
        return "the run has trained in it so far"
    if stored.resumes and source.config.mesh.precision in ("auto", precision):
        return None
    tokenizer = stored.tokenizer()
    try:
        cost = rounding_cost(source, config.model, tokenizer, precision)
    except InputError:  # Loading it then says what is wrong, or goes back to an earlier checkpoint.
        return f"{source.path} could not be read to try {precision} on it"
    if not math.isfinite(cost):
        return f"{source.path} overflows in {precision}"
    return (
        f"{precision} would add about {cost:.1%} to the loss of {source.path}" if cost > _MOST_COST else None
    )
