"""The cross-entropy of each next token."""

from gpt_mesh import ops
from gpt_mesh.mesh.shim import mtf
from gpt_mesh.objectives.objective import Objective, targets_of, weights_of


class NextToken(Objective):
    has_perplexity = True

    def losses(self, graph: ops.Graph, head: ops.Head) -> list[mtf.Tensor]:
        return ops.score(head, targets_of(graph, head))[:1]

    def gradients(self, graph: ops.Graph, head: ops.Head) -> tuple[list[mtf.Tensor], list[mtf.Tensor]]:
        targets, weights = targets_of(graph, head), weights_of(graph, head)
        losses, gradients = ops.loss_and_gradients(head, targets, weights, self.settings.z_loss)
        return [losses], gradients
