"""One device's parameters during a program: read for the graph, and their gradients collected."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any

from gpt_mesh import ops
from gpt_mesh.config.layout import Axes
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import JitMode, barrier, current_mode
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.stacks import row
from gpt_mesh.ops.elementwise import accumulate
from gpt_mesh.ops.weights import Read
from gpt_mesh.placement.storage import Storage

_PREFETCH = 6  # A gather in the backward pass may start this many matrices ahead, which is about a layer.


class DeviceWeights:
    def __init__(
        self,
        device: Device,
        storage: Storage,
        slices: Mapping[str, Any],
        gradients: Mapping[str, tf.Tensor] | None = None,
        cast: Mapping[tuple[str, tf.DType], tf.Tensor] | None = None,
        layer: tf.Tensor | None = None,
    ) -> None:
        """`gradients` are the totals of earlier micro-batches, and `cast` holds slices that were cast in advance."""
        self._device, self._storage, self._slices = device, storage, slices
        self._cast, self._layer = cast or {}, layer
        self.gradients = dict(gradients or {})
        self._accumulated: set[str] = set()
        self._recent: dict[str, None] = {}  # Accumulated since `after_gradients`.
        self._scattered: dict[str, None] = {}  # Those of them that are on their way to other devices.
        self._latest: deque[tf.Tensor] = deque(maxlen=_PREFETCH)  # Gradients of gathered weights.

    def for_layer(self, index: tf.Tensor, gradients: Mapping[str, tf.Tensor]) -> "DeviceWeights":
        return DeviceWeights(self._device, self._storage, self._slices, gradients, self._cast, index)

    def slice_shape(self, parameter: ops.Parameter) -> list[int]:
        return self._storage.weights(parameter).slice_shape

    def read(self, parameter: ops.Parameter, dtype: tf.DType) -> tf.Tensor:
        key = parameter.name, dtype
        value = self._cast[key] if key in self._cast else self._slices[parameter.name].read_value()
        value = tf.cast(row(value, self._layer) if parameter.layers else value, dtype)
        along = self._storage.along(parameter.layer)
        if along is None or not self._storage.is_gathered(parameter):
            return value
        # Tied to an earlier gradient, or XLA would keep the forward pass's copy in place of gathering again.
        value = barrier([value, *list(self._latest)[:1]])[0]
        return self._device.gather(value, self._storage.batch_axes, along)

    def accumulate_grad(
        self, parameter: ops.Parameter, gradient: Any, unsummed: Axes
    ) -> tf.Tensor | tf.Operation:
        """Adds to the parameter's total, which stays unsummed over exactly its deferred axes."""
        parameter = parameter.layer
        device, storage, total = self._device, self._storage, self.gradients.get(parameter.name)
        along, deferred = storage.along(parameter), storage.deferred_axes(parameter)
        if unsummed != deferred or total is None:
            gradient = tf.convert_to_tensor(gradient)
        if along is not None and storage.is_gathered(parameter):
            shard = device.scatter if set(storage.batch_axes) <= set(unsummed) else device.split
            self._latest.append(tf.convert_to_tensor(gradient))
            self._scattered[parameter.name] = None
            gradient = shard(self._latest[-1], storage.batch_axes, along)
            unsummed = tuple(axis for axis in unsummed if axis not in storage.batch_axes)
        if unsummed != deferred:
            gradient = device.sum(gradient, tuple(axis for axis in unsummed if axis not in deferred))
            copies = device.layout.count(axis for axis in deferred if axis not in unsummed)
            gradient = gradient if copies == 1 else tf.cast(gradient, tf.float32) / copies
        if isinstance(gradient, tf.IndexedSlices):
            gradient = self._with_rows(parameter.name, gradient)
        elif total is not None:
            gradient = accumulate(total, gradient)
        return self.set_grad(parameter, gradient)

    def set_grad(self, parameter: ops.Parameter, total: tf.Tensor) -> tf.Tensor | tf.Operation:
        self.gradients[parameter.name] = total
        self._accumulated.add(parameter.name)
        self._recent[parameter.name] = None
        return total

    def after_gradients(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """A gradient that is being scattered may take until the next call, so that matmuls go on meanwhile."""
        names = [name for name in self._recent if name not in self._scattered]
        self._recent, self._scattered = self._scattered, {}
        tied = barrier([*tensors, *(self.gradients[name] for name in names)])
        self.gradients.update(zip(names, tied[len(tensors) :], strict=True))
        return tied[: len(tensors)]

    def _with_rows(self, name: str, rows: tf.IndexedSlices) -> tf.Tensor:
        total = self.gradients[name]
        # Added in place, since a CPU's scatter copies the table; but an earlier micro-batch's total may be a constant.
        if current_mode() is not JitMode.KERNELS or name not in self._accumulated:
            return tf.tensor_scatter_nd_add(tf.cast(total, tf.float32), rows.indices[:, None], rows.values)
        if total.dtype == tf.float32:
            return tf.raw_ops.InplaceAdd(x=total, i=rows.indices, v=rows.values)
        # Only the touched rows are widened. Each is rounded once, however often its token occurs.
        ids, places = tf.unique(rows.indices)
        sums = tf.math.unsorted_segment_sum(rows.values, places, tf.size(ids))
        sums += tf.cast(tf.gather(total, ids), tf.float32)
        return tf.raw_ops.InplaceUpdate(x=total, i=ids, v=tf.cast(sums, total.dtype))

    def summed_gradients(self, parameters: Mapping[str, ops.Parameter]) -> dict[str, tf.Tensor]:
        """The totals over all devices, sharded like the optimizer's state."""
        device, storage, totals = self._device, self._storage, dict(self.gradients)
        axes = {name: storage.deferred_axes(parameter) for name, parameter in parameters.items()}
        if along := optimizer_only_shards(storage, parameters):
            shards = device.scatter_each(
                [totals[name] for name in along], storage.batch_axes, list(along.values())
            )
            totals.update(zip(along, shards, strict=True))
            axes.update(
                {name: tuple(axis for axis in axes[name] if axis not in storage.batch_axes) for name in along}
            )
        return dict(
            zip(axes, device.sum_each([totals[name] for name in axes], list(axes.values())), strict=True)
        )


def cast_once(
    storage: Storage, slices: Mapping[str, Any], operations: Iterable[mtf.Operation]
) -> dict[tuple[str, tf.DType], tf.Tensor]:
    """The weights that `operations` read, for several passes to share. Those that would not fit whole are left out."""
    reads = dict.fromkeys((op.parameter, op.outputs[0].dtype) for op in operations if isinstance(op, Read))
    return {
        (parameter.name, dtype): tf.cast(slices[parameter.name].read_value(), dtype)
        for parameter, dtype in reads
        if not storage.is_gathered(parameter)
    }


def optimizer_only_shards(storage: Storage, parameters: Mapping[str, ops.Parameter]) -> dict[str, int]:
    """The parameters of which a device updates less than it stores, each with the dimension that is split."""
    along = {name: storage.along(parameter) for name, parameter in parameters.items()}
    return {
        name: value
        for name, value in along.items()
        if value is not None and storage.shard_state == "optimizer"
    }
