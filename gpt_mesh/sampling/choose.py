"""From logits to the next token."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.mesh.jit import JitMode, always_fused, current_mode
from gpt_mesh.mesh.shim import tf
from gpt_mesh.ops import random
from gpt_mesh.sampling.options import SamplingOptions

_NEVER = -1e30
_PRIME = 2**31 - 1
_ENTMAX_ALPHA = 1.3  # gpt-neo's


class Numbers(NamedTuple):
    """The options are fed to the program as one vector, so that no value needs another program."""

    temperature: Any
    top_p: Any
    repetition_penalty: Any
    top_k: Any  # 0 is no limit.
    entmax: Any = 0.0

    @classmethod
    def of(cls, options: SamplingOptions) -> "Numbers":
        top_p = 1.0 if options.top_p is None else options.top_p
        top_k = min(options.top_k or 0, _PRIME)
        return cls(options.temperature, top_p, options.repetition_penalty, top_k, float(options.entmax))


class Stages(NamedTuple):
    """Which of them a draw goes through: booleans, or tensors that the program branches on."""

    penalty: Any
    is_greedy: Any
    top_k: Any
    entmax: Any
    top_p: Any

    @classmethod
    def of(cls, fed: Numbers) -> "Stages":
        is_greedy = (fed.temperature == 0) | (fed.top_p == 0) | (fed.top_k == 1)
        return cls(fed.repetition_penalty != 1, is_greedy, fed.top_k > 0, fed.entmax > 0, fed.top_p < 1)


def choose(
    numbers: tf.Tensor,
    logits: tf.Tensor,
    seen: tf.Tensor,
    keys: tf.Tensor,
    positions: tf.Tensor,
    known: Stages | None = None,
) -> tf.Tensor:
    """`logits` and `seen` are [rows, tokens]. A row's draw depends on its key and its position alone."""
    fed, logits = Numbers(*tf.unstack(numbers)), tf.cast(logits, tf.float32)
    stages = known or Stages.of(fed)
    logits = _only_if(stages.penalty, lambda x: _penalized(x, seen, fed.repetition_penalty), logits)

    def drawn() -> tf.Tensor:
        x = (logits - tf.reduce_max(logits, 1, keepdims=True)) / tf.maximum(fed.temperature, 1e-20)
        x = _only_if(stages.top_k, lambda x: _top(x, tf.cast(tf.minimum(fed.top_k, x.shape[1]), tf.int32)), x)
        x = _only_if(stages.entmax, _entmax, x)
        x = _only_if(stages.top_p, lambda x: _nucleus(x, fed.top_p), x)
        return _draw(x, keys, positions)

    return _either(stages.is_greedy, lambda: tf.argmax(logits, 1, tf.int32), drawn)


def with_seen(
    numbers: tf.Tensor, seen: tf.Tensor, tokens: tf.Tensor, known: Stages | None = None
) -> tf.Tensor:
    """`seen` after each row's new token, if the penalty will read it."""
    stages = known or Stages.of(Numbers(*tf.unstack(numbers)))
    return _only_if(stages.penalty, lambda x: x | tf.equal(tf.range(x.shape[1]), tokens[:, None]), seen)


def key_of(seed: int, index: int, ids: Sequence[int] = ()) -> tuple[int, ...]:
    """A sample's key, as int32: both halves of the seed, and its prompt's hash plus its place among its samples."""
    hashed = int(_hash_terms(np.array(ids, np.int64), np.arange(len(ids), dtype=np.int64)).sum())
    return (*struct.unpack("<ii", struct.pack("<q", seed)), (hashed + index) % _PRIME)


def first_key_of(seed: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """`key_of(seed, 0, ids)` inside a program."""
    terms = _hash_terms(tf.cast(ids, tf.int64), tf.range(tf.size(ids, tf.int64)))
    return tf.concat([tf.bitcast(seed, tf.int32), [tf.cast(tf.reduce_sum(terms) % _PRIME, tf.int32)]], 0)


def _hash_terms(ids: Any, positions: Any) -> Any:
    """Of int64 arrays or tensors alike. The fifth power mixes each id with its position."""
    x = (ids * 1_103_515_245 + positions * 740_729_449 + 1) % _PRIME
    square = x * x % _PRIME
    return square * square % _PRIME * x % _PRIME


def _only_if(condition: Any, function: Callable, x: tf.Tensor) -> tf.Tensor:
    return _either(condition, lambda: function(x), lambda: x)


def _either(condition: Any, first: Callable, second: Callable) -> tf.Tensor:
    return (
        tf.cond(condition, first, second) if tf.is_tensor(condition) else first() if condition else second()
    )


def _penalized(logits: tf.Tensor, seen: tf.Tensor, penalty: tf.Tensor) -> tf.Tensor:
    return tf.where(seen, tf.where(logits > 0, logits / penalty, logits * penalty), logits)


def _top(logits: tf.Tensor, k: tf.Tensor) -> tf.Tensor:
    """Keeps the `k` largest of logits that are at most 0, and those that tie with the last."""
    if current_mode() in (JitMode.KERNELS, JitMode.OFF):
        least = tf.reduce_min(tf.math.top_k(logits, k).values, 1, keepdims=True)
        return tf.where(logits >= least, logits, _NEVER)
    # XLA's top-k needs a constant k. Sizes are ordered as their bits are, so the last one is found bit by bit.
    sizes = tf.bitcast(tf.abs(logits), tf.int32)

    def settle(bit: tf.Tensor, last: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        below = tf.reduce_sum(tf.cast(sizes < last + bit, tf.int32), 1, keepdims=True)
        return bit // 2, tf.where(below < k, last + bit, last)

    start = tf.constant(1 << 30), tf.zeros_like(sizes[:, :1])
    last = tf.while_loop(lambda *_: True, settle, start, maximum_iterations=31)[1]
    return tf.where(sizes <= last, logits, _NEVER)


def _bisect(mass: Callable, target: tf.Tensor | float, low: tf.Tensor, high: tf.Tensor) -> tf.Tensor:
    """The highest threshold at which the falling function `mass` still reaches `target`. Cheaper than a sort."""

    def halve(low: tf.Tensor, high: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        middle = (low + high) / 2
        reaches = tf.reduce_sum(mass(middle), 1, keepdims=True) >= target
        return tf.where(reaches, middle, low), tf.where(reaches, high, middle)

    return tf.while_loop(lambda *_: True, halve, (low, high), maximum_iterations=32)[0]


@always_fused
def _nucleus(logits: tf.Tensor, top_p: tf.Tensor) -> tf.Tensor:
    probabilities, top = tf.nn.softmax(logits), tf.reduce_max(logits, 1, keepdims=True)
    least = _bisect(lambda limit: tf.where(logits >= limit, probabilities, 0.0), top_p, top - 64, top + 1)
    return tf.where(logits >= least, logits, _NEVER)


@always_fused
def _entmax(logits: tf.Tensor) -> tf.Tensor:
    """Log-probabilities (Peters, Niculae and Martins, 2019) of logits whose largest is 0."""
    scaled, power = logits * (_ENTMAX_ALPHA - 1), 1 / (_ENTMAX_ALPHA - 1)
    top = tf.zeros_like(logits[:, :1])
    above = scaled - _bisect(lambda limit: tf.nn.relu(scaled - limit) ** power, 1.0, top - 1, top)
    return tf.where(above > 0, power * tf.math.log(tf.maximum(above, 1e-30)), _NEVER)


@always_fused
def _draw(logits: tf.Tensor, keys: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
    """The Gumbel trick: rounding in one token's logit cannot shift the others' chances, as in a running sum."""
    noise = random.uniform(
        tf.constant(1), *tf.split(keys, 3, 1), positions[:, None], tf.range(logits.shape[1])
    )
    return tf.argmax(logits - tf.math.log(-tf.math.log(noise)), 1, tf.int32)
