"""Known values for the collectives that a program uses, so that a wrong one cannot go unnoticed."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.errors import RunError
from gpt_mesh.mesh.collectives import Collectives
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import tf

COLLECTIVES = ("sum", "max", "gather", "scatter", "next", "previous")
_LENGTH = 64
_EXACT = 256  # bfloat16 holds every integer up to this.


class WrongCollectiveError(RunError):
    """All processes raise it together."""


class Use(NamedTuple):
    collective: str
    axes: Axes
    dtype: tf.DType


class Recorder:
    """Passes each call on, and adds it to `uses`."""

    def __init__(self, collectives: Collectives, uses: dict[Use, None]) -> None:
        self._collectives, self._uses = collectives, uses

    def __getattr__(self, name: str) -> Callable[[tf.Tensor, Axes], tf.Tensor]:
        def call(x: tf.Tensor, axes: Axes) -> tf.Tensor:
            self._uses[Use(name, axes, x.dtype)] = None
            return getattr(self._collectives, name)(x, axes)

        return call


def inputs(uses: Sequence[Use], layout: Layout, number: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each use, what a device sends and what it must get back."""
    pairs = []
    for name, axes, _ in uses:
        (group,) = (np.array(group) for group in layout.groups(axes) if number in group)
        size, index = len(group), layout.index(number, axes)
        if name == "scatter":
            pairs.append((_values(number, np.arange(size), size), _values(group, index, size).sum(0)))
        else:
            values = _values(group, 0, size)
            results = {"sum": values.sum(0), "max": values.max(0), "gather": values}
            results |= {"next": values[index - 1], "previous": values[(index + 1) % size]}
            pairs.append((values[index], results[name]))
    return pairs


def program(uses: Sequence[Use]) -> Callable[[Device, Any, Any], tf.Tensor]:
    """Returns [2, uses]: whether each came back wrong on this device, and on any."""

    def run(device: Device, _: Any, pairs: Sequence[tuple[tf.Tensor, tf.Tensor]]) -> tf.Tensor:
        faults = []
        for (name, axes, dtype), (sent, expected) in zip(uses, pairs, strict=True):
            got = getattr(device.collectives, name)(tf.cast(sent, dtype), axes)
            faults.append(tf.reduce_any(tf.not_equal(tf.cast(got, tf.float32), expected)))
        here = tf.cast(tf.stack(faults), tf.float32)
        return tf.stack([here, device.sum(here, device.layout.split_axes)])

    return run


def judge(uses: Sequence[Use], layout: Layout, outputs: Mapping[int, tf.Tensor]) -> None:
    """`outputs` are those of `program`, by device."""
    faults = {number: output.numpy() != 0 for number, output in outputs.items()}
    # Faults that a device saw for itself are reported first, since a broken sum would blame every collective.
    for row in 0, 1:
        for i, (name, axes, dtype) in enumerate(uses):
            if wrong := [number for number, fault in faults.items() if fault[row, i]]:
                where = f"device {wrong[0]}" if row == 0 else "another process's device"
                raise WrongCollectiveError(
                    f"A {name} of known {dtype.name} values along {', '.join(axes)} of the mesh "
                    f"{layout.mesh_shape} came back wrong on {where}, so no result from these devices could be "
                    "trusted. Saved checkpoints are intact. Run `gpt-mesh check` the same way and report what "
                    "it prints; meanwhile use another layout, or one device."
                )


def _values(devices: Any, pieces: Any, members: int) -> np.ndarray:
    """Integers that differ by device and piece, and so small or so rare that their sum is exact in 16 bits."""
    seeds = np.asarray(devices, np.int64) * 7919 + np.asarray(pieces, np.int64) * 104729
    hashed = (seeds[..., None] + np.arange(1, _LENGTH + 1) * 1299709) ** 2 % 1000003
    values = hashed % (max(1, _EXACT // members) + 1)
    rarity = math.ceil(members / _EXACT) ** 2
    return (values * (hashed // 1000 % rarity == 0)).astype(np.float32)
