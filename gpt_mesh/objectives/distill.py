"""Distillation: the divergence between a teacher's and the student's next tokens, a chunk of tokens at a time.

At `distill_beta` 0 it is KL(teacher, student), and at 1 KL(student, teacher). Between, it is the generalized
Jensen-Shannon divergence (Agarwal et al., 2024), in which both are compared with their mixture.
"""

import math
from dataclasses import replace

from gpt_mesh import ops
from gpt_mesh.config.layout import Axes
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import fused
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.objectives.objective import Objective, targets_of, weights_of
from gpt_mesh.ops.elementwise import soft_cap_slope
from gpt_mesh.ops.loss import HeadLoss, Logits, finished

_NAMES = ("teacher_hidden", "teacher_table", "teacher_bias")


class Distill(Objective):
    protocol = "the divergence from the teacher, in {}"
    _teacher: ops.Head  # In its own graph, which is built first.

    def of_companion(self, graph: ops.Graph, head: ops.Head) -> dict[str, mtf.Tensor]:
        self._teacher = head
        return dict(zip(_NAMES, head.tensors, strict=False))

    def losses(self, graph: ops.Graph, head: ops.Head) -> list[mtf.Tensor]:
        return self._divergence(graph, head).outputs

    def gradients(self, graph: ops.Graph, head: ops.Head) -> tuple[list[mtf.Tensor], list[mtf.Tensor]]:
        outputs = self._divergence(graph, head, weights_of(graph, head)).outputs
        return outputs[:2], outputs[2:]

    def _divergence(self, graph: ops.Graph, head: ops.Head, *weights: mtf.Tensor) -> "_Divergence":
        hidden, table, bias, *_ = (
            *(
                graph.input(name, [_apart(dim) for dim in x.shape.dims], x.dtype)
                for name, x in zip(_NAMES, self._teacher.tensors, strict=False)
            ),
            None,
        )
        teacher = replace(self._teacher, hidden=hidden, table=table, bias=bias)
        # Ids that only one of them has are in no text, and are left out of both.
        head = replace(head, n_vocab=min(head.n_vocab, self.companion_tokens))
        operation = _Divergence(head, targets_of(graph, head), *weights, beside=teacher)
        operation.beta, operation.temperature = self.settings.distill_beta, self.settings.distill_temperature
        return operation


def _apart(dim: mtf.Dimension) -> mtf.Dimension:
    return mtf.Dimension("teacher_embd", dim.size) if dim.name == "embd" else dim


class _Divergence(HeadLoss):
    """Its second output is the student's cross-entropy."""

    beta: float
    temperature: float

    def of_logits(
        self, device: Device, axes: Axes, logits: Logits, targets: tf.Tensor, *weights: tf.Tensor
    ) -> tuple[list[tf.Tensor], tf.Tensor | None]:
        tops, totals, chosen = _statistics(logits, targets, self.temperature)
        top = device.max(tops, axes)
        log_sums = top + tf.math.log(device.sum(totals * tf.exp(tops - top), axes))
        sums = device.sum(tf.stack([*_sums(logits, log_sums, self.temperature, self.beta), chosen]), axes)
        forward, reverse, chosen = tf.unstack(sums)
        shares = (1 - self.beta, self.beta) if self.beta in (0, 1) else (self.beta, 1 - self.beta)
        scores = [shares[0] * forward + shares[1] * reverse, log_sums[2] - chosen]
        if not weights:
            return scores, None
        return scores, _gradient(logits, log_sums, reverse, weights[0], self.temperature, self.beta)


@fused
def _statistics(logits: Logits, targets: tf.Tensor, temperature: float) -> list[tf.Tensor]:
    """Maxima and sums of exponentials [3, tokens]: of both at the temperature, and of the student as it is."""
    x = finished(logits)
    rows = [x / temperature, finished(logits.beside) / temperature, x]
    tops = [tf.reduce_max(one, 1) for one in rows]
    totals = [tf.reduce_sum(tf.exp(one - top[:, None]), 1) for one, top in zip(rows, tops, strict=True)]
    chosen = tf.reduce_sum(tf.where(tf.equal(tf.range(x.shape[1]), targets[:, None]), x, 0.0), 1)
    return [tf.stack(tops), tf.stack(totals), chosen]


def _logprobs(logits: Logits, log_sums: tf.Tensor, temperature: float, beta: float) -> list[tf.Tensor]:
    """The student's, the teacher's, and those that each is compared with."""
    student, teacher = (
        finished(x) / temperature - log_sums[i, :, None] for i, x in enumerate([logits, logits.beside])
    )
    if beta in (0, 1):
        return [student, teacher, student if beta == 0 else teacher]
    a, b = student + math.log(1 - beta), teacher + math.log(beta)
    return [student, teacher, tf.maximum(a, b) + tf.math.log1p(tf.exp(-tf.abs(a - b)))]


@fused
def _sums(logits: Logits, log_sums: tf.Tensor, temperature: float, beta: float) -> list[tf.Tensor]:
    """The teacher's divergence, and the student's."""
    student, teacher, other = _logprobs(logits, log_sums, temperature, beta)
    return [tf.reduce_sum(tf.exp(x) * (x - other), 1) for x in (teacher, student)]


@fused
def _gradient(
    logits: Logits,
    log_sums: tf.Tensor,
    reverse: tf.Tensor,
    weights: tf.Tensor,
    temperature: float,
    beta: float,
) -> tf.Tensor:
    student, teacher, other = _logprobs(logits, log_sums, temperature, beta)
    if beta == 0:
        dx = tf.exp(student) - tf.exp(teacher)
    else:
        dx = (1 - beta or 1) * tf.exp(student) * (student - other - reverse[:, None])
    dx *= weights[:, None] / temperature
    return tf.cast(dx * soft_cap_slope(finished(logits), logits.cap) if logits.cap else dx, logits.raw.dtype)
