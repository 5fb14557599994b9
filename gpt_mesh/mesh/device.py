"""One device's view of the mesh while the program that all devices share is traced."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.collectives import Collectives
from gpt_mesh.mesh.shim import mtf, tf

# Small tensors share a collective up to this size, since each one has a fixed latency.
BUCKET_ELEMENTS = 1 << 21


@dataclass(frozen=True)
class Device:
    """Any device: `number` is a tensor, so the graph does not grow with the mesh. No axes means no collective."""

    layout: Layout
    number: tf.Tensor
    collectives: Collectives

    def sum(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return self.collectives.sum(x, axes) if axes else x

    def max(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return self.collectives.max(x, axes) if axes else x

    def gather(self, x: tf.Tensor, axes: Axes, along: int) -> tf.Tensor:
        """Joins the devices' slices along a dimension."""
        return _joined(self.collectives.gather(x, axes), along) if axes else x

    def scatter(self, x: tf.Tensor, axes: Axes, along: int) -> tf.Tensor:
        """This device's slice of the sum."""
        return self.collectives.scatter(_pieces(x, self.layout.count(axes), along), axes) if axes else x

    def broadcast(self, x: tf.Tensor, axes: Axes, member: int) -> tf.Tensor:
        """One member's `x`, on all."""
        return self.sum(self.only_on(x, axes, member), axes)

    def only_on(self, x: tf.Tensor, axes: Axes, member: int) -> tf.Tensor:
        """Zeros on all other members."""
        return tf.where(tf.equal(self.index(axes), member), x, tf.zeros_like(x))

    def split(self, x: tf.Tensor, axes: Axes, along: int) -> tf.Tensor:
        """This device's slice of a tensor that all of them hold."""
        if not axes:
            return x
        return tf.gather(_grouped(x, self.layout.count(axes), along), self.index(axes), axis=along)

    def index(self, axes: Axes) -> Any:
        return self.layout.index(self.number, axes)

    def coordinates(self, dimension: mtf.Dimension) -> tf.Tensor:
        """The global indices that this device holds of a dimension."""
        axes = self.layout.axes_of(dimension.name)
        size = dimension.size // self.layout.count(axes)
        return tf.range(size) + self.index(axes) * size

    def sum_each(self, tensors: Sequence[tf.Tensor], axes: Sequence[Axes]) -> list[tf.Tensor]:
        return _bucketed(self.collectives.sum, tensors, axes, lead=0)

    def gather_each(self, tensors: Sequence[tf.Tensor], axes: Axes, along: Sequence[int]) -> list[tf.Tensor]:
        stacks = _bucketed(self.collectives.gather, tensors, [axes] * len(tensors), lead=0)
        return [_joined(stack, dimension) for stack, dimension in zip(stacks, along, strict=True)]

    def scatter_each(self, tensors: Sequence[tf.Tensor], axes: Axes, along: Sequence[int]) -> list[tf.Tensor]:
        stacks = [
            _pieces(x, self.layout.count(axes), dimension)
            for x, dimension in zip(tensors, along, strict=True)
        ]
        return _bucketed(self.collectives.scatter, stacks, [axes] * len(tensors), lead=1)


def _grouped(x: tf.Tensor, count: int, along: int) -> tf.Tensor:
    shape = x.shape.as_list()
    return tf.reshape(x, [*shape[:along], count, shape[along] // count, *shape[along + 1 :]])


def _pieces(x: tf.Tensor, count: int, along: int) -> tf.Tensor:
    """Cuts a dimension into `count` slices and stacks them."""
    return tf.transpose(
        _grouped(x, count, along), [along, *range(along), *range(along + 1, x.shape.rank + 1)]
    )


def _joined(stack: tf.Tensor, along: int) -> tf.Tensor:
    count, *shape = stack.shape.as_list()
    shape[along] *= count
    return tf.reshape(
        tf.transpose(stack, [*range(1, along + 1), 0, *range(along + 1, len(shape) + 1)]), shape
    )


def _bucketed(
    collective: Callable, tensors: Sequence[tf.Tensor], axes: Sequence[Axes], lead: int
) -> list[tf.Tensor]:
    """Applies a collective to each tensor, flattening all but `lead` dimensions to join the small ones."""
    shapes = [x.shape.as_list() for x in tensors]
    buckets: dict[Any, list[list[int]]] = defaultdict(lambda: [[]])
    for i, x in enumerate(tensors):
        if axes[i]:
            series = buckets[axes[i], x.dtype]
            if series[-1] and sum(math.prod(shapes[j]) for j in [*series[-1], i]) > BUCKET_ELEMENTS:
                series.append([])
            series[-1].append(i)
    results = list(tensors)
    for (group, _), series in buckets.items():
        for bucket in series:
            if len(bucket) == 1:
                results[bucket[0]] = collective(tensors[bucket[0]], group)
                continue
            flat = [tf.reshape(tensors[i], [*shapes[i][:lead], -1]) for i in bucket]
            parts = tf.split(collective(tf.concat(flat, -1), group), [x.shape[-1] for x in flat], -1)
            for i, part in zip(bucket, parts, strict=True):
                results[i] = tf.reshape(part, [*part.shape[:-1], *shapes[i][lead:]])
    return results
