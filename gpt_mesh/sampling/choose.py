"""From logits to the next token."""

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.mesh.jit import JitMode, always_fused, current_mode
from gpt_mesh.mesh.shim import tf
from gpt_mesh.ops import random
from gpt_mesh.sampling.options import ALTERNATIVES, SamplingOptions

SCORES = 1 + 2 * ALTERNATIVES
_NEVER = -1e30
_PRIME = 2**31 - 1
_ENTMAX_ALPHA = 1.3  # gpt-neo's


class Numbers(NamedTuple):
    """A row's options are fed to the program as one vector, so that no value needs another program."""

    temperature: Any = 0.0
    top_p: Any = 1.0
    repetition_penalty: Any = 1.0
    top_k: Any = 0.0  # 0 is no limit.
    entmax: Any = 0.0
    logprobs: Any = 0.0  # The factor of the logits that they are taken from; 0 if they are not wanted.
    alternatives: Any = 0.0

    @classmethod
    def of(cls, options: SamplingOptions, alternatives: int = 0, is_tempered: bool = False) -> "Numbers":
        top_p, top_k = 1.0 if options.top_p is None else options.top_p, min(options.top_k or 0, _PRIME)
        flags = options.entmax, options.logprobs / (options.temperature if is_tempered else 1), alternatives
        return cls(options.temperature, top_p, options.repetition_penalty, top_k, *map(float, flags))


class Stages(NamedTuple):
    """Which of them a draw goes through."""

    penalty: Any
    draws: Any  # Otherwise it takes the likeliest token.
    top_k: Any
    entmax: Any
    top_p: Any
    logprobs: Any
    alternatives: Any

    @classmethod
    def of_rows(cls, fed: Numbers) -> "Stages":
        draws = (fed.temperature != 0) & (fed.top_p != 0) & (fed.top_k != 1)
        filters = draws & (fed.top_k > 0), draws & (fed.entmax > 0), draws & (fed.top_p < 1)
        return cls(fed.repetition_penalty != 1, draws, *filters, fed.logprobs > 0, fed.alternatives > 0)

    @classmethod
    def of_any(cls, numbers: Any) -> "Stages":
        """Those that any row of `numbers` needs: booleans of an array, or tensors that a program branches on."""
        if tf.is_tensor(numbers):
            return cls(*map(tf.reduce_any, cls.of_rows(Numbers(*tf.unstack(numbers, axis=1)))))
        return cls(*(bool(is_on.any()) for is_on in cls.of_rows(Numbers(*numbers.T))))


class Chooser:
    """Each row is drawn by its own `numbers`, and is left as it is by the stages that only others need."""

    def __init__(self, numbers: tf.Tensor, known: Stages | None = None) -> None:
        self._fed = Numbers(*tf.split(numbers, len(Numbers._fields), 1))
        self._rows, self._any = Stages.of_rows(self._fed), known or Stages.of_any(numbers)

    def choose(self, logits: tf.Tensor, seen: tf.Tensor, keys: tf.Tensor, positions: tf.Tensor) -> tf.Tensor:
        """`logits` and `seen` are [rows, tokens]. A row's draw depends on its key and its position alone."""
        fed, rows, needed = self._fed, self._rows, self._any
        logits = _only_if(needed.penalty, lambda x: _penalized(x, seen, fed.repetition_penalty), logits)

        def drawn() -> tf.Tensor:
            x = (logits - tf.reduce_max(logits, 1, keepdims=True)) / tf.maximum(fed.temperature, 1e-20)
            k = tf.cast(tf.clip_by_value(fed.top_k, 1, x.shape[1]), tf.int32)
            x = _only_if(needed.top_k, lambda x: tf.where(rows.top_k, _top(x, k), x), x)
            x = _only_if(needed.entmax, lambda x: tf.where(rows.entmax, _entmax(x), x), x)
            x = _only_if(needed.top_p, lambda x: tf.where(rows.top_p, _nucleus(x, fed.top_p), x), x)
            return tf.where(rows.draws[:, 0], _draw(x, keys, positions), tf.argmax(logits, 1, tf.int32))

        return _either(needed.draws, drawn, lambda: tf.argmax(logits, 1, tf.int32))

    def with_seen(self, seen: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        """`seen` after each row's new token, if the penalty will read it."""
        return _only_if(
            self._any.penalty, lambda x: x | tf.equal(tf.range(x.shape[1]), tokens[:, None]), seen
        )

    def scores(self, logits: tf.Tensor, tokens: tf.Tensor) -> tf.Tensor:
        """By the model alone, [rows, SCORES]: the token's log-probability, the likeliest ids, and theirs."""

        def likeliest(logprobs: tf.Tensor) -> tf.Tensor:
            values, ids = tf.math.top_k(logprobs, count := min(ALTERNATIVES, logits.shape[1]))
            padding = [(0, 0), (0, ALTERNATIVES - count)]
            return tf.concat([tf.pad(tf.cast(ids, tf.float32), padding), tf.pad(values, padding)], 1)

        def found() -> tf.Tensor:
            logprobs, none = (
                tf.nn.log_softmax(logits * self._fed.logprobs),
                tf.zeros([logits.shape[0], SCORES - 1]),
            )
            others = _either(self._any.alternatives, lambda: likeliest(logprobs), lambda: none)
            return tf.concat([tf.gather(logprobs, tokens[:, None], batch_dims=1), others], 1)

        return _either(self._any.logprobs, found, lambda: tf.zeros([logits.shape[0], SCORES]))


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
    """Keeps each row's `k` [rows, 1] largest of logits that are at most 0, and those that tie with the last."""
    if current_mode() in (JitMode.KERNELS, JitMode.OFF):
        least = tf.gather(tf.math.top_k(logits, tf.reduce_max(k)).values, k - 1, batch_dims=1)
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
