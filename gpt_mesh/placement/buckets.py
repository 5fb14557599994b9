"""Summing gradients over devices a bucket at a time, while the backward pass goes on."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from gpt_mesh import ops
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import after
from gpt_mesh.mesh.shim import tf
from gpt_mesh.placement.storage import Storage
from gpt_mesh.placement.weights import DeviceWeights

# Buckets are large and few, since each collective has a fixed latency.
LEAST_BUCKET_ELEMENTS = 1 << 22
_MOST_BUCKETS = 16


class BucketedWeights(DeviceWeights):
    """Sums each gradient after its parameter's last use. That is final only in a step of one micro-batch."""

    def __init__(
        self, device: Device, storage: Storage, slices: Mapping[str, Any], uses: Sequence[ops.Parameter]
    ) -> None:
        super().__init__(device, storage, slices)
        self._awaited = Counter(p.name for p in uses if storage.deferred_axes(p))
        self._bucket: dict[str, ops.Parameter] = {}
        self._summed: dict[str, tf.Tensor] = {}
        self._sizes = {p.name: storage.weights(p).slice_size for p in uses}
        self._capacity = max(LEAST_BUCKET_ELEMENTS, sum(self._sizes.values()) // _MOST_BUCKETS)

    def set_grad(self, parameter: ops.Parameter, total: tf.Tensor) -> tf.Tensor | tf.Operation:
        super().set_grad(parameter, total)
        self._awaited[parameter.name] -= 1
        if self._awaited[parameter.name] == 0:
            self._bucket[parameter.name] = parameter
        if sum(self._sizes[name] for name in self._bucket) < self._capacity:
            return total
        full, self._bucket = self._bucket, {}
        self._summed |= super().summed_gradients(full)
        # The backward pass waits for these gradients, and not for their sums.
        return after([self.gradients[name] for name in full])

    def summed_gradients(self, parameters: Mapping[str, ops.Parameter]) -> dict[str, tf.Tensor]:
        rest = {name: parameter for name, parameter in parameters.items() if name not in self._summed}
        return self._summed | super().summed_gradients(rest)
