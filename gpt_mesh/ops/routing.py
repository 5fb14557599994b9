"""Choosing the experts for each token, and the penalty for choosing unevenly."""

import functools

from gpt_mesh.config.experts import Experts
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.ops.slicewise import Slicewise


def route(logits: mtf.Tensor, settings: Experts) -> tuple[mtf.Tensor, mtf.Tensor, mtf.Tensor]:
    """From float32 [batch, sequence, one for each expert]: the best, their shares, and a penalty [batch].

    The penalty is `moe_loss_coef` for a sequence that uses all experts alike, and more for any that
    favours some (Fedus et al., 2021). No sequence affects another, so no layout changes it.
    """
    batch, sequence, routes = logits.shape.dims
    per_token = [batch, sequence, mtf.Dimension("choices", settings.moe_top_k)]
    totals = [batch, mtf.Dimension("totals", 2), routes]
    specs = [(per_token, tf.int32), (per_token, tf.float32), (totals, tf.float32)]
    chosen, shares, sums = Slicewise(functools.partial(_best, settings), [logits], specs).outputs
    factor = settings.moe_loss_coef * routes.size / (settings.moe_top_k * sequence.size**2)
    imbalance = functools.partial(_imbalance, factor)
    return chosen, shares, Slicewise(imbalance, [sums], [([batch], tf.float32)]).outputs[0]


def _best(settings: Experts, logits: tf.Tensor) -> list[tf.Tensor]:
    """Of equal ones, the first. A device's own top-k need not agree with another's on that."""
    count, rest, picks = logits.shape[-1], tf.stop_gradient(logits), []
    for _ in range(settings.moe_top_k):
        picks.append(tf.argmax(rest, -1, tf.int32))
        rest = tf.where(tf.equal(tf.range(count), picks[-1][..., None]), tf.float32.min, rest)
    chosen, probabilities = tf.stack(picks, -1), tf.nn.softmax(logits)
    marks = tf.one_hot(chosen, count)
    shares = tf.reduce_sum(marks * (logits if settings.moe_normalize else probabilities)[:, :, None], -1)
    sums = tf.stack([tf.reduce_sum(marks, [1, 2]), tf.reduce_sum(probabilities, 1)], 1)
    return [chosen, tf.nn.softmax(shares) if settings.moe_normalize else shares, sums]


def _imbalance(factor: float, sums: tf.Tensor) -> list[tf.Tensor]:
    tokens, probabilities = tf.unstack(sums, axis=1)
    return [factor * tf.reduce_sum(tokens * probabilities, -1)]
