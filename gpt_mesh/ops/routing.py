"""Choosing two experts for each token, and the penalty for choosing unevenly."""

import functools

from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.slicewise import Slicewise

CHOICES = mtf.Dimension("choices", 2)


def route(logits: mtf.Tensor, weight: float) -> tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor]:
    """From float32 [batch, sequence, one for each expert]: the two best, their shares, and a penalty [batch].

    The penalty is `weight` for a sequence that uses all experts alike, and more for any that
    favours some (Fedus et al., 2021). No sequence affects another, so no layout changes it.
    """
    batch, sequence, routes = logits.shape.dims
    per_token = [batch, sequence, CHOICES]
    totals = [batch, mtf.Dimension("totals", 2), routes]
    chosen, shares, sums = Slicewise(
        _top_two, [logits], [(per_token, tf.int32), (per_token, tf.float32), (totals, tf.float32)]
    ).outputs
    imbalance = functools.partial(_imbalance, weight * routes.size / (CHOICES.size * sequence.size**2))
    return chosen, shares, Slicewise(imbalance, [sums], [([batch], tf.float32)]).outputs[0]


def _top_two(logits: tf.Tensor) -> list[tf.Tensor]:
    count = logits.shape[-1]
    first = tf.argmax(logits, -1, tf.int32)
    second = tf.argmax(
        tf.where(tf.equal(tf.range(count), first[..., None]), tf.float32.min, logits), -1, tf.int32
    )
    chosen = tf.stack([first, second], -1)
    marks = tf.one_hot(chosen, count)
    shares = tf.nn.softmax(tf.reduce_sum(marks * logits[:, :, None], -1))
    sums = tf.stack([tf.reduce_sum(marks, [1, 2]), tf.reduce_sum(tf.nn.softmax(logits), 1)], 1)
    return [chosen, shares, sums]


def _imbalance(factor: float, sums: tf.Tensor) -> list[tf.Tensor]:
    tokens, probabilities = tf.unstack(sums, axis=1)
    return [factor * tf.reduce_sum(tokens * probabilities, -1)]
