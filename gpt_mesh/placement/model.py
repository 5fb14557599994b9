"""A model whose weights are on a mesh."""

import gc
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from gpt_mesh import ops
from gpt_mesh.config import ModelSettings
from gpt_mesh.config.layout import Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import always_fused, barrier
from gpt_mesh.mesh.programs import Mesh
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.variables import ReadRegion, Region, host_of
from gpt_mesh.model import parameters_of
from gpt_mesh.ops import random
from gpt_mesh.ops.parameter import SCALES
from gpt_mesh.placement.quantizing import quantizing
from gpt_mesh.placement.served import Served, served
from gpt_mesh.placement.storage import Storage

_LARGE = 1 << 24  # Parameters.


class PlacedModel:
    def __init__(
        self,
        settings: ModelSettings,
        mesh: Mesh,
        storage: Storage,
        precision: str,
        parameters: Mapping[str, ops.Parameter] | None = None,
        served_from: tf.DType | None = None,
        context: int | None = None,
    ) -> None:
        """The weights must then be restored or initialized. Pass `parameters` if a graph has been built already.

        `served_from` is the type of a stored model that will not train here. Its large matrices are then held as the
        forward pass reads them, so that it needs no second copy.
        `context` is the longest text that it samples or scores.
        """
        self.settings, self.mesh, self.storage, self.dtype = settings, mesh, storage, tf.as_dtype(precision)
        self.context = context or settings.n_ctx
        self._served = (
            Served()
            if served_from is None
            else served(settings, storage, mesh.devices, self.dtype, served_from)
        )
        # It lacks bits that are stored.
        self.is_rounded = bool(self._served.dtypes) and served_from != self.dtype
        self.parameters = parameters or parameters_of(settings, self.graph())
        if sum(p.count for p in self.parameters.values()) >= _LARGE:
            gc.collect()  # The weights of a model that was dropped live on in its graphs' cycles.
        self.weights = {name: mesh.unset_variable(storage.weights(p)) for name, p in self.parameters.items()}
        # By the name that each tensor has in a checkpoint, the parameter or the stack that holds it.
        self.stored = {
            name: p for p in self.parameters.values() for name in p.names if not name.endswith(SCALES)
        }
        self.packings = {name: p.packing for name, p in self.stored.items() if p.packing}
        # Gives a quantized matrix whole, as the stored model has it. Whoever restores the weights sets it.
        self.original: Callable[[str], np.ndarray]

    def graph(self) -> ops.Graph:
        graph = self.storage.graph(self.settings.vocab_size)
        graph.transposed, graph.dtypes = self._served
        return graph

    def oriented(self, read: ReadRegion) -> ReadRegion:
        """`read` for this model's variables, of which some may be transposed or quantized."""

        def read_as_held(name: str, shape: tuple[int, ...], region: Region) -> Any:
            if not (cut := self._turn(name)):
                return read(name, shape, region)
            value = read(name, shape[cut:] + shape[:cut], region[cut:] + region[:cut])
            return np.moveaxis(np.asarray(value), range(-cut, 0), range(cut))

        return quantizing(read_as_held, self.packings)

    def _turn(self, name: str) -> int:
        """How many of the dimensions that end a stored tensor come first in its variable."""
        parameter = self.stored.get(name)
        return parameter.row_dims if parameter and parameter.name in self._served.transposed else 0

    @property
    def host(self) -> str:
        """The CPU of this process."""
        return host_of(next(iter(self.weights.values())).slices[self.mesh.local[0]])

    def layout_for(self, length: int) -> Layout:
        """The mesh's layout, less the rules that do not divide a sequence of this length."""
        layout = self.mesh.layout
        return layout.without(
            *(name for name in ("sequence", "memory_length") if length % layout.parts(name))
        )

    def padded_length(self, length: int) -> int:
        """Rounds up to a power of two, or to `n_ctx` or the context, since each length is another program to trace."""
        limits = (limit for limit in (self.settings.n_ctx, self.context) if limit >= length)
        return min(min(limits, default=self.context), max(64, 1 << (length - 1).bit_length()))

    def shard_batch(self, batch: Mapping[str, np.ndarray], rows: int) -> list[dict[str, np.ndarray]]:
        """Each local device's `rows` of a batch, padded with zeros."""
        starts = [
            self.mesh.layout.index(number, self.storage.batch_axes) * rows for number in self.mesh.local
        ]
        return [
            {name: pad_rows(x[start : start + rows], rows) for name, x in batch.items()} for start in starts
        ]

    def initialize(self, seed: int, names: Iterable[str]) -> None:
        """Each device draws its own slices, from the seed and the elements' global coordinates."""
        parameters = {name: self.parameters[name] for name in names}

        def draw(device: Device, slices: Mapping[str, Any], keys: tf.Tensor) -> tf.Tensor:
            previous: list[tf.Tensor] = []
            parts = tf.split(keys, [len(parameter.names) for parameter in parameters.values()])
            for (name, parameter), key in zip(parameters.items(), parts, strict=True):
                sharding, layer = self.weights[name].sharding, parameter.layer
                with tf.control_dependencies(previous):
                    if parameter.std:
                        key = device.split(key, sharding.axes[0], 0) if parameter.layers else key
                        key = tf.reshape(key, [-1] + [1] * len(layer.shape) if parameter.layers else [])
                        # The barrier stops XLA from storing every element's index as a constant.
                        coordinates = barrier(sharding.layer.coordinates(device))
                        previous = [_normal(key, tf.constant(parameter.std), coordinates, layer.shape)]
                    else:
                        previous = [tf.fill(sharding.slice_shape, parameter.mean)]
                    slices[name].assign(tf.cast(previous[0], parameter.dtype))
            return keys

        keys = np.array(
            [random.key_of(seed, name) for p in parameters.values() for name in p.names], np.int32
        )
        self.mesh.program(draw, self.weights)([keys] * len(self.mesh.local))

    def whole(self, name: str) -> np.ndarray:
        """One of the `stored` tensors in this process's memory. With several processes, all must call it."""
        if name in self.packings:
            return np.array(self.original(name), np.float32)
        cut = self._turn(name)
        return np.moveaxis(self._whole_as_held(name), range(cut), range(-cut, 0))

    def _whole_as_held(self, name: str) -> np.ndarray:
        parameter = self.stored[name]
        variable = self.weights[parameter.name]
        sharding, stages = variable.sharding.layer, variable.sharding.axes[0] if parameter.layers else ()
        index: Any = ()
        if parameter.layers:
            stage, index = divmod(parameter.names.index(name), variable.sharding.slice_shape[0])
        if self.mesh.devices.processes == 1:
            result = np.empty(sharding.shape, np.float32)
            for region, value in variable.owned():
                if not stages or region[0].start == stage * value.shape[0]:
                    result[region[bool(parameter.layers) :]] = value[index].numpy()
            return result

        def gather(device: Device, slices: Mapping[str, Any], _: tf.Tensor) -> tf.Tensor:
            value = slices[name].read_value()[index]
            value = device.gather(value[None], stages, 0)[stage] if stages else value
            for along, axes in enumerate(sharding.axes):
                for axis in reversed(axes):
                    value = device.gather(value, (axis,), along)
            return value

        padded = self.mesh.program(gather, {name: variable})([np.float32(0)] * len(self.mesh.local))[0]
        return np.array(padded, np.float32)[tuple(slice(size) for size in sharding.shape)]


def pad_rows(rows: np.ndarray, count: int) -> np.ndarray:
    return (
        rows
        if len(rows) == count
        else np.concatenate([rows, np.zeros((count - len(rows), *rows.shape[1:]), rows.dtype)])
    )


@always_fused
def _normal(
    key: tf.Tensor, std: tf.Tensor, coordinates: list[tf.Tensor], shape: tuple[int, ...]
) -> tf.Tensor:
    index, is_real = 0, True
    for along, coordinate in enumerate(coordinates):
        coordinate = tf.reshape(coordinate, [-1] + [1] * (len(shape) - along - 1))
        index += coordinate * math.prod(shape[along + 1 :])
        is_real &= coordinate < shape[along]
    return tf.where(is_real, random.normal(key, index) * std, 0.0)
