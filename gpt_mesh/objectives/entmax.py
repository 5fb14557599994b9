"""The Fenchel-Young loss of entmax (Peters, Niculae and Martins, 2019), a chunk of tokens at a time.

A token's probability is its height to the power 1 / (alpha - 1). Its height is 1 + (alpha - 1) (logit - top) - level,
or 0 if that is less, at the level at which the probabilities sum to 1.
"""

from dataclasses import replace
from typing import ClassVar

from gpt_mesh import ops
from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import fused
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.objectives.next_token import NextToken
from gpt_mesh.objectives.objective import targets_of, weights_of
from gpt_mesh.ops.elementwise import soft_cap_slope
from gpt_mesh.ops.loss import HeadLoss, Logits, finished, statistics
from gpt_mesh.ops.operation import Cost

ALPHA = 1.3  # gpt-neo's
_POWER = 1 / (ALPHA - 1)
_STEPS = 7  # Of Newton's method. Six reach float32's precision on 262,144 logits.


class Entmax(NextToken):
    protocol = "the entmax loss of the next tokens, in {}"
    has_perplexity = False
    sampling: ClassVar = {"entmax": True}

    def losses(self, graph: ops.Graph, head: ops.Head) -> list[mtf.Tensor]:
        return _EntmaxLoss(head, targets_of(graph, head)).outputs[:1]

    def gradients(self, graph: ops.Graph, head: ops.Head) -> tuple[list[mtf.Tensor], list[mtf.Tensor]]:
        losses, _, *gradients = _EntmaxLoss(head, targets_of(graph, head), weights_of(graph, head)).outputs
        return [losses], gradients


class _EntmaxLoss(HeadLoss):
    def of_logits(
        self, device: Device, axes: Axes, logits: Logits, targets: tf.Tensor, *weights: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        top, _, chosen = statistics(logits, targets)
        top, chosen = device.max(top, axes), device.sum(chosen, axes)

        def sums(level: tf.Tensor) -> list[tf.Tensor]:
            return tf.unstack(device.sum(tf.stack(_sums(logits, top, level)), axes))

        # The heights' norm is convex in the level and nearly straight, so Newton's method rises to it in a few
        # steps and never overshoots. Bisection would take 24, each a collective if the vocabulary is split.
        level = tf.zeros_like(top)
        for _ in range(_STEPS):
            slope, mass, _ = sums(level)
            level += (mass - mass ** (2 - ALPHA)) / slope
        _, mass, moment = sums(level)
        # The dual form of the loss, in which an error in the level counts only squared.
        losses = level * _POWER + (moment - 1) / ALPHA + (top - chosen)
        scores = [losses, tf.cast(chosen >= top, tf.float32)]
        return scores, _gradient(logits, targets, top, level, mass, *weights) if weights else None

    def cost(self, layout: Layout) -> Cost:
        """Each step reads the logits once more, where cross-entropy touches them six times in all."""
        cost, passes = super().cost(layout), _STEPS + 1
        sums = passes * self.rounds(layout) * (layout.parts("vocab") > 1)
        return replace(cost, touched=cost.touched * (1 + passes / 6), collectives=cost.collectives + sums)


def _heights(x: tf.Tensor, top: tf.Tensor, level: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The heights, and the probabilities divided by them."""
    heights = tf.nn.relu((x - top[:, None]) * (ALPHA - 1) + (1 - level)[:, None])
    # XLA's CPU code has vector forms of exp and log, but not of pow. The floor keeps clear of slow denormals.
    return heights, tf.exp((_POWER - 1) * tf.math.log(tf.maximum(heights, 1e-8)))


@fused
def _sums(logits: Logits, top: tf.Tensor, level: tf.Tensor) -> list[tf.Tensor]:
    """Each row's sums of the probabilities over their heights, as they are, and times their heights."""
    heights, ratios = _heights(finished(logits), top, level)
    return [tf.reduce_sum(x, 1) for x in (ratios, ratios * heights, ratios * heights * heights)]


@fused
def _gradient(
    logits: Logits, targets: tf.Tensor, top: tf.Tensor, level: tf.Tensor, mass: tf.Tensor, weights: tf.Tensor
) -> tf.Tensor:
    x = finished(logits)
    heights, ratios = _heights(x, top, level)
    pull = tf.where(tf.equal(tf.range(x.shape[1]), targets[:, None]), weights[:, None], 0.0)
    dx = heights * ratios * (weights / mass)[:, None] - pull
    return tf.cast(dx * soft_cap_slope(x, logits.cap) if logits.cap else dx, logits.raw.dtype)
