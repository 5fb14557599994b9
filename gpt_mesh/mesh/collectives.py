"""The collectives that everything else is built from, in TensorFlow's runtime and in XLA."""

import itertools
from typing import Any, NamedTuple, Protocol

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.jit import current_gpu
from gpt_mesh.mesh.shim import call_stablehlo, stablehlo_type, tf, xla_ops


class Collectives(Protocol):
    """Each acts within the groups of devices that differ only along `axes`."""

    def sum(self, x: tf.Tensor, axes: Axes) -> tf.Tensor: ...

    def max(self, x: tf.Tensor, axes: Axes) -> tf.Tensor: ...

    def gather(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        """Every member's `x`, stacked."""

    def scatter(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        """For member i, the sum of every member's `x[i]`."""

    def next(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        """Each member sends `x` to the next, and the last to the first."""

    def previous(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        """The same, the other way round."""


# TensorFlow binds a key to its members and shapes for the life of the process. Every host
# traces the same programs in the same order, so counting gives the same keys on all of them.
_group_keys: dict[Any, int] = {}
_next_key = itertools.count(1 << 20)


class _Ring(NamedTuple):
    members: tf.Tensor  # For each of TensorFlow's ranks, which member of the group has it.
    ranks: tf.Tensor  # The inverse.


class RuntimeCollectives:
    """TensorFlow's rings. It has none that reaches only a neighbour."""

    def __init__(self, layout: Layout, number: tf.Tensor, token: tf.Variable) -> None:
        self._layout, self._number, self._token = layout, number, token
        self._rings: dict[Any, _Ring] = {}

    def sum(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return self._reduce(x, axes, "Add")

    def max(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return self._reduce(x, axes, "Max")

    def gather(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return tf.gather(self._gather(x, axes), self._ring(axes).ranks)

    def scatter(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        pieces = tf.cast(tf.gather(x, self._ring(axes).members), tf.float32)
        # There is no reduce-scatter for CPUs. An all-to-all moves the same bytes.
        total = tf.reduce_sum(self._run(tf.raw_ops.CollectiveAllToAllV2, pieces, axes, x.shape), 0)
        return tf.cast(total, x.dtype)

    def next(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return self._from(x, axes, -1)

    def previous(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return self._from(x, axes, 1)

    def _from(self, x: tf.Tensor, axes: Axes, offset: int) -> tf.Tensor:
        member = (self._layout.index(self._number, axes) + offset) % self._layout.count(axes)
        return tf.gather(self._gather(x, axes), self._ring(axes).ranks[member])

    def _reduce(self, x: tf.Tensor, axes: Axes, merge: str) -> tf.Tensor:
        # Reduced in float32: a ring rounds after every hop, so 16-bit sums would depend on the mesh's size.
        wide = tf.cast(x, tf.float32)
        total = self._run(tf.raw_ops.CollectiveReduceV2, wide, axes, x.shape, merge_op=merge, final_op="Id")
        return tf.cast(total, x.dtype)

    def _gather(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        if x.dtype == tf.bfloat16:  # The op does not take bfloat16, so the same bits go as float16.
            return tf.bitcast(self._gather(tf.bitcast(x, tf.float16), axes), tf.bfloat16)
        return self._run(tf.raw_ops.CollectiveGatherV2, x[None], axes, [self._layout.count(axes), *x.shape])

    def _ring(self, axes: Axes) -> _Ring:
        """The order of a group's members. It is asked for, since TensorFlow ranks task 10 before task 2."""
        key = (axes, tf.compat.v1.get_default_graph())
        if key not in self._rings:
            mine = tf.cast(self._layout.index(self._number, axes), tf.float32)
            members = tf.cast(self._gather(mine, axes), tf.int32)
            is_at = tf.equal(members, tf.range(members.shape[0])[:, None])
            self._rings[key] = _Ring(members, tf.argmax(tf.cast(is_at, tf.float32), 1, tf.int32))
        return self._rings[key]

    def _run(self, op: Any, x: tf.Tensor, axes: Axes, shape: Any, **attributes: str) -> tf.Tensor:
        keys = [0] * self._layout.size
        for group in self._layout.groups(axes):
            key = _group_keys.setdefault(tuple(group), next(_next_key))
            for device in group:
                keys[device] = key
        result = op(
            input=x,
            group_size=self._layout.count(axes),
            group_key=tf.gather(keys, self._number),
            instance_key=next(_next_key),
            ordering_token=[self._token.handle],  # Ops that share a resource run in program order.
            communication_hint="ring",
            **attributes,
        )
        result.set_shape(shape)
        return result


class XlaCollectives:
    """XLA's collectives, with explicit replica groups."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def sum(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        total = xla_ops.xla_all_reduce(_widened(x), self._layout.groups(axes), "Add", "CrossReplica")
        return tf.cast(total, x.dtype)

    def max(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return xla_ops.xla_all_reduce(x, self._layout.groups(axes), "Max", "CrossReplica")

    def gather(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        groups = self._layout.groups(axes)
        attributes = f"all_gather_dim = 0 : i64, replica_groups = {_matrix(groups)}"
        return _stablehlo("all_gather", attributes, x[None], [len(groups[0]), *x.shape])

    def scatter(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        mine = xla_ops.xla_reduce_scatter(_widened(x), self._layout.groups(axes), 0, "Add")
        return tf.cast(tf.reshape(mine, x.shape[1:]), x.dtype)

    def next(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return self._send(x, axes, 1)

    def previous(self, x: tf.Tensor, axes: Axes) -> tf.Tensor:
        return self._send(x, axes, -1)

    def _send(self, x: tf.Tensor, axes: Axes, offset: int) -> tf.Tensor:
        groups = self._layout.groups(axes)
        pairs = [[one, group[(n + offset) % len(group)]] for group in groups for n, one in enumerate(group)]
        return _stablehlo("collective_permute", f"source_target_pairs = {_matrix(pairs)}", x, x.shape)


def _widened(x: tf.Tensor) -> tf.Tensor:
    """NCCL's rings round after every hop too."""
    return tf.cast(x, tf.float32) if current_gpu() and x.dtype.is_floating else x


def _matrix(rows: list[list[int]]) -> str:
    return f"dense<{rows}> : tensor<{len(rows)}x{len(rows[0])}xi64>"


def _stablehlo(operation: str, attributes: str, x: tf.Tensor, shape: Any) -> tf.Tensor:
    given, made = stablehlo_type(x.shape, x.dtype), stablehlo_type(shape, x.dtype)
    module = f"""
        func.func public @main(%x: {given}) -> {made} {{
          %y = "stablehlo.{operation}"(%x) {{ {attributes} }} : ({given}) -> {made}
          return %y : {made}
        }}"""
    return call_stablehlo(module, [x], [tf.TensorSpec(shape, x.dtype)])[0]
