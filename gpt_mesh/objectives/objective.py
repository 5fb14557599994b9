"""What every objective declares, and what it computes."""

import abc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from gpt_mesh import ops
from gpt_mesh.config import ModelSettings
from gpt_mesh.config.objective import Declaration
from gpt_mesh.mesh.shim import mtf, tf

DeviceBatch = Mapping[str, Any]  # By name, tensors or arrays with one entry for each row of a batch.


class Objective(abc.ABC):
    """The loss of a batch is the mean of its tokens' losses, each by its weight. So is each metric."""

    protocol = "{}"  # What `eval` says that it measured. The braces stand for its windows.
    has_perplexity = False  # Whether the loss is a cross-entropy.
    needs_whole_rows = False  # Otherwise an evaluation cuts off the padding.
    sampling: ClassVar[dict[str, Any]] = {}  # The options that samples of such a model need.

    def __init__(self, settings: ModelSettings) -> None:
        self.settings = settings
        self.companion_tokens = settings.n_vocab or 0  # The ids that the model beside it has.

    @property
    def declared(self) -> Declaration:
        """Its columns, its normalizer and its metrics."""
        return self.settings.declaration

    def head(self, head: ops.Head) -> ops.Head:
        """The head whose logits it judges."""
        return head

    def of_companion(self, graph: ops.Graph, head: ops.Head) -> dict[str, mtf.Tensor]:
        """What it needs of the model that runs beside. Each comes back as an input of this name."""
        return {"reference": ops.score(counted(graph, self.head(head)), targets_of(graph, head))[0]}

    def prepare(self, batch: DeviceBatch, key: tf.Tensor) -> DeviceBatch:
        """From rows of n_ctx + 1 `ids` to the `ids` that the model reads, their `targets` and the tokens' `weights`.

        Whatever is random must follow from `key` and the column `sequence_ids` alone.
        """
        return {**batch, "ids": batch["ids"][:, :-1], "targets": batch["ids"][:, 1:]}

    @abc.abstractmethod
    def losses(self, graph: ops.Graph, head: ops.Head) -> list[mtf.Tensor]:
        """Each token's loss, and then each of its metrics. The prepared columns are the graph's inputs."""

    @abc.abstractmethod
    def gradients(self, graph: ops.Graph, head: ops.Head) -> tuple[list[mtf.Tensor], list[mtf.Tensor]]:
        """The same, and for `head.trained` the gradient of the losses' sum, each times its entry in `weights`."""


def counted(graph: ops.Graph, head: ops.Head) -> ops.Head:
    """The head, which may leave out the tokens that have no weight."""
    return replace(head, counted=weights_of(graph, head))


def targets_of(graph: ops.Graph, head: ops.Head) -> mtf.Tensor:
    return graph.input("targets", head.hidden.shape.dims[:-1], tf.int32)


def weights_of(graph: ops.Graph, head: ops.Head) -> mtf.Tensor:
    return graph.input("weights", head.hidden.shape.dims[:-1], tf.float32)
