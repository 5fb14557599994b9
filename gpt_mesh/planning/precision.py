"""What `precision=auto` means: the hardware's fastest type, unless that would harm a stored model."""

import dataclasses
import math

from gpt_mesh.config.layout import Layout
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.evaluation.rounding import rounding_cost
from gpt_mesh.inputs import Inputs
from gpt_mesh.mesh.faults import plain_errors
from gpt_mesh.planning.machine import Machine

# The promise is 1% of the loss. The rest is a margin for texts unlike the one that is measured.
_MOST_COST = 0.0075


def with_safe_precision(inputs: Inputs, machine: Machine, trains: bool) -> Inputs:
    """With float32 in place of `auto`, if the stored model needs that. All processes must call it."""
    config, devices, fast = inputs.config, machine.devices, machine.hardware.precision
    if config.mesh.precision != "auto" or fast == "float32":
        return inputs
    with plain_errors():
        # Only the first process reads the whole model, and so the others cannot disagree.
        if reason := devices.is_chief and _against(fast, inputs, trains and inputs.resumes):
            note(f"precision=auto is float32, since {reason}. To overrule that, set precision={fast}.")
        widens = bool(reason)
        if devices.processes > 1 and inputs.source:
            widens = machine.mesh(Layout((("x", devices.count),))).sum_over_processes(widens)[0] > 0
    # As a default, which a checkpoint tells from a precision that the user gave.
    widened = config.replace(precision=None).with_defaults(precision="float32")
    return dataclasses.replace(inputs, config=widened) if widens else inputs


def _against(precision: str, inputs: Inputs, resumes: bool) -> str | None:
    source, model = inputs.source, inputs.config.model
    # A run keeps the choice that it began with, whatever has become of its weights.
    if source and resumes and source.defaults.get("precision") == "float32":
        return "the run has trained in it so far"
    if not source or (resumes and source.config.mesh.precision in ("auto", precision)):
        return None
    tokenizer = inputs.data.tokenizer_if_known(model.vocab_size)
    try:
        stored = dataclasses.replace(model, branches=source.config.model.branches)
        cost = rounding_cost(source, stored, tokenizer, precision)
    except InputError:  # Loading it then says what is wrong, or goes back to an earlier checkpoint.
        return f"{source.path} could not be read to try {precision} on it"
    if not math.isfinite(cost):
        return f"{source.path} overflows in {precision}"
    return (
        f"{precision} would add about {cost:.1%} to the loss of {source.path}" if cost > _MOST_COST else None
    )
