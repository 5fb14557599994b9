"""Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for all else.

Its step is scaled to the size of AdamW's (Liu et al., 2025), so one rate and one decay serve both.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpt_mesh import ops
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import fused
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.variables import Sharding
from gpt_mesh.optim.adam import AdamW
from gpt_mesh.optim.optimizer import Step, Update, in_place

_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315
_ITERATIONS = 5
_ADAMW_RMS = 0.2
_STACK_ELEMENTS = 1 << 23  # Matrices of one shape are orthogonalized together, up to this size.


class Muon(AdamW):
    is_elementwise = False

    def slots(self, parameter: ops.Parameter, sharding: Sharding) -> dict[str, Sharding]:
        return {"muon_m": sharding} if _is_hidden(parameter) else super().slots(parameter, sharding)

    def apply(self, device: Device, updates: Sequence[Update], step: Step) -> None:
        super().apply(device, [update for update in updates if not _is_hidden(update.parameter)], step)
        momentum = self.settings.muon_momentum
        previous: list[tf.Tensor] = []
        for batch in _batches([update for update in updates if _is_hidden(update.parameter)]):
            # One batch at a time, or a device would hold all gathered matrices at once.
            with tf.control_dependencies(previous):
                wholes = [_gathered(device, update, step, momentum) for update in batch]
            shape = _matrix_shape(batch[0].parameter)
            matrices = [tf.reshape(whole, [-1, *shape]) for whole in wholes]
            previous = [_orthogonalized(tf.concat(matrices, 0), self.dtype)]
            directions = tf.split(previous[0], [x.shape[0] for x in matrices])
            for update, whole, direction in zip(batch, wholes, directions, strict=True):
                direction = tf.reshape(direction, whole.shape)
                for along, axis in _splits(update):
                    direction = device.split(direction, (axis,), along)
                _descend(
                    [update.weight, update.slots["muon_m"]],
                    step,
                    update.gradient,
                    direction,
                    _ADAMW_RMS * math.sqrt(max(shape)),
                    self.decay(update.parameter),
                    momentum,
                )


def _is_hidden(parameter: ops.Parameter) -> bool:
    """Whether Muon takes it. Embeddings, the output, routers and learned keys are tables, and go to AdamW."""
    return parameter.name.startswith("layer") and parameter.name.endswith("/weight")


def _batch_dims(parameter: ops.Parameter) -> int:
    """The leading dimensions that number separate matrices: 1 for experts, else 0."""
    return int(parameter.dims[0].name == "experts")


def _matrix_shape(parameter: ops.Parameter) -> tuple[int, int]:
    shape = parameter.shape
    return math.prod(shape[_batch_dims(parameter) : parameter.row_dims]), math.prod(
        shape[parameter.row_dims :]
    )


def _splits(update: Update) -> list[tuple[int, str]]:
    """The dimensions and axes that cut through a matrix, outermost first."""
    cuts = [(along, axis) for along, axes in enumerate(update.sharding.axes) for axis in axes]
    return [cut for cut in cuts if cut[0] >= _batch_dims(update.parameter)]


def _batches(updates: list[Update]) -> Iterator[list[Update]]:
    by_shape = defaultdict(list)
    for update in updates:
        by_shape[_matrix_shape(update.parameter)].append(update)
    for alike in by_shape.values():
        count = max(1, _STACK_ELEMENTS // max(math.prod(update.parameter.shape) for update in alike))
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _gathered(device: Device, update: Update, step: Step, momentum: float) -> tf.Tensor:
    x = _nesterov(update.slots["muon_m"].read_value(), update.gradient, step.scale, momentum)
    for along, axis in reversed(_splits(update)):
        x = device.gather(x, (axis,), along)
    return x


def _orthogonalized(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Moves the singular values of each of a batch of matrices close to 1."""
    is_tall = x.shape[1] > x.shape[2]
    x = _unit_norm(x, dtype)
    for _ in range(_ITERATIONS):
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        factor = _polynomial(gram, tf.matmul(gram, gram))
        x = _with_linear_term(x, tf.matmul(x, factor) if is_tall else tf.matmul(factor, x))
    return x


@fused
def _nesterov(m: tf.Tensor, gradient: tf.Tensor, scale: tf.Tensor, momentum: float) -> tf.Tensor:
    return momentum**2 * m + (1 - momentum**2) * tf.cast(gradient, tf.float32) * scale


@fused
def _unit_norm(x: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    return tf.cast(x / tf.maximum(tf.sqrt(tf.reduce_sum(tf.square(x), [1, 2], keepdims=True)), 1e-7), dtype)


@fused
def _polynomial(gram: tf.Tensor, square: tf.Tensor) -> tf.Tensor:
    _, b, c = _NEWTON_SCHULZ
    return tf.cast(b * tf.cast(gram, tf.float32) + c * tf.cast(square, tf.float32), gram.dtype)


@fused
def _with_linear_term(x: tf.Tensor, rest: tf.Tensor) -> tf.Tensor:
    """This largest term is added after the matmul, where 16 bits lose less of the others."""
    return tf.cast(_NEWTON_SCHULZ[0] * tf.cast(x, tf.float32) + tf.cast(rest, tf.float32), x.dtype)


@in_place
def _descend(
    values: list[tf.Tensor],
    step: Step,
    gradient: tf.Tensor,
    direction: tf.Tensor,
    size: float,
    decay: float,
    momentum: float,
) -> list[tf.Tensor]:
    weight, m = values
    m = momentum * m + (1 - momentum) * tf.cast(gradient, tf.float32) * step.scale
    return [weight - step.lr * (size * tf.cast(direction, tf.float32) + decay * weight), m]
