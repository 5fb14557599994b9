"""An objective that is a TensorFlow function of the tokens' log-probabilities and of the batch's columns.

The head scores the tokens first. The function's gradient then gives each token a coefficient for its cross-entropy.
"""

import abc

from gpt_mesh import ops
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.objectives.objective import Objective, targets_of, weights_of
from gpt_mesh.ops.kernel import kernel
from gpt_mesh.ops.slicewise import Slicewise


class OfLogprobs(Objective):
    @abc.abstractmethod
    def function(self, logprobs: tf.Tensor, columns: dict[str, tf.Tensor]) -> list[tf.Tensor]:
        """Each token's loss and metrics. It gets whole rows, however the layout splits them."""

    def columns(self, graph: ops.Graph, dims: list[mtf.Dimension]) -> dict[str, mtf.Tensor]:
        """With a companion, `reference` has its cross-entropies."""
        names = [*self.declared.token_columns, *["reference"] * bool(self.declared.companion)]
        columns = {name: graph.input(name, dims, tf.float32) for name in names}
        return columns | {name: graph.input(name, dims[:1], tf.float32) for name in self.declared.row_columns}

    def losses(self, graph: ops.Graph, head: ops.Head) -> list[mtf.Tensor]:
        return self._applied(graph, ops.score(head, targets_of(graph, head))[0])[:-1]

    def gradients(self, graph: ops.Graph, head: ops.Head) -> tuple[list[mtf.Tensor], list[mtf.Tensor]]:
        targets, weights, z_loss = targets_of(graph, head), weights_of(graph, head), self.settings.z_loss
        if z_loss or head.trained != [head.hidden]:
            *losses, coefficients = self._applied(graph, ops.score(head, targets)[0])
            return losses, ops.loss_and_gradients(head, targets, weights, z_loss, coefficients)[1]
        # A frozen head's gradient is each token's own, so one pass does, and its coefficient can come afterwards.
        entropies, (gradient,) = ops.loss_and_gradients(head, targets, kernel(tf.ones_like, weights), 0.0)
        *losses, coefficients = self._applied(graph, entropies)
        return losses, [kernel(tf.multiply, gradient, coefficients, dtype=gradient.dtype)]

    def _applied(self, graph: ops.Graph, entropies: mtf.Tensor) -> list[mtf.Tensor]:
        """The loss, the metrics, and the derivative of the weighted losses by each token's cross-entropy."""
        entropies = ops.rename(entropies, "sequence", "whole_sequence")
        dims = entropies.shape.dims
        columns = self.columns(graph, dims)

        def apply(entropies: tf.Tensor, weights: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
            results = self.function(-entropies, dict(zip(columns, values, strict=True)))
            return [*results, *tf.gradients(results[0], entropies, weights, unconnected_gradients="zero")]

        inputs = [entropies, graph.input("weights", dims, tf.float32), *columns.values()]
        outputs = Slicewise(apply, inputs, [(dims, tf.float32)] * (2 + len(self.declared.metrics))).outputs
        return [ops.rename(x, "whole_sequence", "sequence") for x in outputs]
