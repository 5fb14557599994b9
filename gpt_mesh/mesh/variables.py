"""Tensors that are stored as one slice per device."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import tf

Region = tuple[slice, ...]
# Takes a stored tensor's name, its shape and a region of it.
ReadRegion = Callable[[str, tuple[int, ...], Region], Any]

_BLOCK_ELEMENTS = 1 << 19


def names_in(name: str, layers: tuple[str, ...]) -> list[str]:
    """The names of the tensors in a stack, in which each of `layers` replaces the first part of its own."""
    return [f"{layer}/{name.partition('/')[2]}" for layer in layers] or [name]


@dataclass(frozen=True)
class Sharding:
    """Where a tensor's slices are. It need not be where a computation wants them."""

    layout: Layout
    shape: tuple[int, ...]
    padded: tuple[int, ...]  # A dimension that its axes do not divide ends in zeros, which are never stored.
    axes: tuple[Axes, ...]  # For each dimension, the axes that split it, outermost first.
    layers: tuple[str, ...] = ()  # For a stack, the layers whose tensors lie along its first dimension.
    dtype: tf.DType = tf.float32

    @property
    def slice_shape(self) -> list[int]:
        return [size // self.layout.count(axes) for size, axes in zip(self.padded, self.axes, strict=True)]

    @property
    def slice_size(self) -> int:
        return math.prod(self.slice_shape)

    @property
    def slice_bytes(self) -> int:
        return self.slice_size * self.dtype.size

    @property
    def slice_spec(self) -> tf.TensorSpec:
        return tf.TensorSpec(self.slice_shape, self.dtype)

    @property
    def all_axes(self) -> Axes:
        return tuple(axis for axis, _ in self.layout.axes if any(axis in axes for axes in self.axes))

    @property
    def copies(self) -> int:
        return self.layout.size // self.layout.count(self.all_axes)

    def region(self, device: int) -> Region:
        """The part of the unpadded tensor that a device holds; it may be empty."""
        starts = [
            self.layout.index(device, axes) * size
            for axes, size in zip(self.axes, self.slice_shape, strict=True)
        ]
        spans = zip(starts, self.slice_shape, self.shape, strict=True)
        return tuple(slice(min(start, whole), min(start + size, whole)) for start, size, whole in spans)

    def coordinates(self, device: Device) -> list[tf.Tensor]:
        """For each dimension, the global indices of a device's slice."""
        return [
            tf.range(size) + device.index(axes) * size
            for axes, size in zip(self.axes, self.slice_shape, strict=True)
        ]

    def is_first_copy(self, device: int) -> bool:
        others = tuple(axis for axis, _ in self.layout.axes if axis not in self.all_axes)
        return self.layout.index(device, others) == 0

    def split_further(self, axes: Axes, along: int) -> "Sharding":
        return replace(self, axes=(*self.axes[:along], self.axes[along] + axes, *self.axes[along + 1 :]))

    def part(self, dimensions: slice) -> "Sharding":
        """The sharding of a tensor that has only some of these dimensions."""
        shape, padded, axes = self.shape[dimensions], self.padded[dimensions], self.axes[dimensions]
        return replace(self, shape=shape, padded=padded, axes=axes, layers=())

    @property
    def layer(self) -> "Sharding":
        """That of one tensor of a stack; otherwise itself."""
        return self.part(slice(1, None)) if self.layers else self

    def stacked(self, layers: tuple[str, ...]) -> "Sharding":
        """The inverse of `layer`."""
        if not layers:
            return self
        count = len(layers)
        return replace(
            self,
            shape=(count, *self.shape),
            padded=(count, *self.padded),
            axes=(self.layout.axes_of("layers"), *self.axes),
            layers=layers,
        )


@dataclass(frozen=True, eq=False)
class ShardedVariable:
    """A tensor of which this process holds the slices of its own devices."""

    sharding: Sharding
    slices: dict[int, tf.Variable]

    def load(self, read: Callable[[Region], Any]) -> None:
        """Fills each slice from `read`, which is never asked for more than a slice."""
        self._fill(lambda region: [read(region)], self.sharding.slice_shape)

    def restore(self, name: str, read: ReadRegion) -> None:
        """Like `load`, from tensors that are stored one for each layer."""
        names, layer = names_in(name, self.sharding.layers), self.sharding.layer
        if self.sharding.layers:
            self._fill(
                lambda region: (read(each, layer.shape, region[1:]) for each in names[region[0]]),
                layer.slice_shape,
            )
        else:
            self.load(lambda region: read(name, layer.shape, region))

    def _fill(self, parts_of: Callable[[Region], Iterable[Any]], part_shape: list[int]) -> None:
        last: tuple[Region, tf.Tensor] | None = None
        for device in sorted(
            self.slices, key=lambda device: [span.start for span in self.sharding.region(device)]
        ):
            region, variable = self.sharding.region(device), self.slices[device]
            if last is None or last[0] != region:
                parts = parts_of(region) if all(span.stop > span.start for span in region) else []
                with tf.device(host_of(variable)):
                    last = region, _assembled(parts, part_shape, self.sharding.slice_spec)
            variable.assign(last[1])

    def stored(self, name: str, on_host: bool = False) -> Iterator[tuple[str, Region, tf.Tensor]]:
        """Like `owned`, with a stack taken apart into its layers' tensors. Each comes with its name."""
        names, is_stack = names_in(name, self.sharding.layers), bool(self.sharding.layers)
        for region, value in self.owned():
            if on_host or is_stack:
                with tf.device(host_of(value)):
                    value = tf.unstack(value) if is_stack else tf.identity(value)
            if is_stack:
                yield from ((each, region[1:], x) for each, x in zip(names[region[0]], value, strict=True))
            else:
                yield name, region, value

    def owned(self) -> Iterator[tuple[Region, tf.Tensor]]:
        """This process's share of the tensor, without padding. Over all processes each element appears once."""
        for device, variable in self.slices.items():
            region = self.sharding.region(device)
            sizes = [span.stop - span.start for span in region]
            if self.sharding.is_first_copy(device) and all(sizes):
                with tf.device(variable.device):
                    value = variable.read_value()
                    if sizes != variable.shape.as_list():
                        value = tf.slice(value, [0] * len(sizes), sizes)
                yield region, value


def _assembled(parts: Iterable[Any], part_shape: list[int], spec: tf.TensorSpec) -> tf.Tensor:
    """One tensor of `parts`, each padded with zeros to `part_shape`.

    It is written in place, a block at a time: converting a whole part would copy it twice, and TensorFlow keeps
    the memory of such copies.
    """
    rows, *inner = [1] * (2 - len(part_shape)) + part_shape
    size = math.prod(inner)
    step = max(1, _BLOCK_ELEMENTS // size)
    result = tf.raw_ops.Empty(shape=[spec.shape.num_elements() // size, size], dtype=spec.dtype, init=True)
    for number, part in enumerate(parts):
        part = np.atleast_2d(part)
        for start in range(0, len(part), step):
            given = part[start : start + step]
            block = np.zeros([len(given), *inner], spec.dtype.as_numpy_dtype)
            block[tuple(map(slice, given.shape))] = given
            index = np.arange(len(given), dtype=np.int32) + np.int32(number * rows + start)
            result = tf.raw_ops.InplaceUpdate(x=result, i=index, v=block.reshape(-1, size))
    return tf.reshape(result, spec.shape)


def stored_shapes(state: Mapping[str, ShardedVariable]) -> dict[str, tuple[int, ...]]:
    """By name, the shape of each tensor that a checkpoint of these variables holds."""
    return {
        each: variable.sharding.layer.shape
        for name, variable in state.items()
        for each in names_in(name, variable.sharding.layers)
    }


def host_of(tensor: Any) -> str:
    """The CPU of the machine that holds a tensor or a variable."""
    spec = tf.DeviceSpec.from_string(tensor.device)
    return (
        tensor.device
        if spec.device_type == "CPU"
        else spec.replace(device_type="CPU", device_index=0).to_string()
    )
