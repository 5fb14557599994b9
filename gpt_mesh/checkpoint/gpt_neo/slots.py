"""Where each slot of our optimizers is in a checkpoint of gpt-neo's."""

from collections.abc import Mapping
from typing import NamedTuple

from gpt_mesh.checkpoint.gpt_neo import names

_SUFFIXES = {"adam_m": "/adam_m", "adam_v": "/adam_v", "adafactor_m": "_slot_m", "adafactor_v": "_slot_v"}
_FACTORS = ("adafactor_rows", "adafactor_columns")


class SlotName(NamedTuple):
    tensor: str
    averaged: int | None = None  # A dimension of that tensor over which ours is the mean.


def place_of(name: str, shapes: Mapping[str, list[int]]) -> SlotName:
    """For a parameter, or for `PARAMETER/SLOT`. `shapes` are those of the stored tensors."""
    parameter, _, slot = name.rpartition("/")
    if slot not in (*_SUFFIXES, *_FACTORS):
        return SlotName(str(names.stored_name(name)))
    weight = str(names.stored_name(parameter))
    if slot in _SUFFIXES:
        return SlotName(weight + _SUFFIXES[slot])
    averaged = int((slot == "adafactor_rows") != (parameter == names.TRANSPOSED))
    # Mesh TensorFlow factors no matrix with a side below 128. The means of its moments are the moments of the means.
    if weight not in shapes or f"{weight}_slot_v" in shapes:
        return SlotName(f"{weight}_slot_v", averaged)
    # Its `vr` is the mean over the longer dimension, or over the first of two equal ones.
    longer = shapes[weight].index(max(shapes[weight]))
    return SlotName(weight + ("_slot_vr" if averaged == longer else "_slot_vc"))
