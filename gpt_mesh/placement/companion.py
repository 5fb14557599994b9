"""A frozen model that runs in the same program as the one that trains: a reference, or a teacher."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from gpt_mesh import ops
from gpt_mesh.config import Config, ModelSettings
from gpt_mesh.config.layout import fixed_sizes
from gpt_mesh.errors import InputError
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model import Tokens, gpt, parameters_of
from gpt_mesh.objectives import Objective
from gpt_mesh.placement.storage import Storage
from gpt_mesh.placement.weights import DeviceWeights

PREFIX = "companion/"  # Of its variables, among those of a program.


@dataclass(frozen=True)
class Companion:
    settings: ModelSettings  # With as many rows for tokens as the other model.
    storage: Storage
    n_vocab: int  # Its own.
    borrows: bool  # Whether its frozen weights are the other model's very variables.

    @classmethod
    def of(cls, config: Config, storage: Storage, precision: str) -> "Companion | None":
        """`storage` is the other model's."""
        if not (key := config.model.declaration.companion):
            return None
        layout, n_vocab = storage.layout, config.model.vocab_size
        if layout.parts("layers") > 1:
            raise InputError(
                f'layout: a {key} cannot run beside pipeline stages. Split another dimension than "layers".'
            )
        if config.borrows_reference:
            plain = replace(storage.tuning, adapted=frozenset(), token_ids=())
            return cls(
                config.model, storage if config[key] else replace(storage, tuning=plain), n_vocab, True
            )
        own = config.companion or config.model
        settings = replace(
            own, n_vocab=n_vocab, n_positions=own.positions, n_ctx=min(config.model.n_ctx, own.positions)
        )
        # An axis that does not divide its dimension leaves it whole. So is a teacher's width, which the loss needs.
        sizes = fixed_sizes(settings) | {"sequence": config.model.n_ctx, "memory_length": config.model.n_ctx}
        whole = [name for name, size in sizes.items() if size % layout.parts(name)] + ["embd"] * (
            key == "teacher"
        )
        frozen = ops.Tuning(frozenset(parameters_of(settings)), tf.as_dtype(precision))
        return cls(
            settings, replace(storage, layout=layout.without(*whole), tuning=frozen), own.vocab_size, False
        )

    def parameters(self) -> dict[str, ops.Parameter]:
        """Those that need variables of their own."""
        found = parameters_of(self.settings, self.storage.graph(self.settings.vocab_size))
        return {name: one for name, one in found.items() if one.trains or not self.borrows}


class CompanionGraph:
    """Its forward pass on the same tokens. Build it before the objective's own operations."""

    def __init__(
        self, companion: Companion, objective: Objective, beside: ops.Graph, tokens: Tokens, dtype: tf.DType
    ) -> None:
        self.storage, settings = companion.storage, companion.settings
        graph = self.graph = companion.storage.graph(settings.vocab_size)
        if companion.borrows:
            graph.transposed, graph.dtypes = beside.transposed, beside.dtypes
        fed = [name for name in ("starts", "origins", "prefixes") if getattr(tokens, name) is not None]
        rows, length = tokens.ids.shape.to_integer_list
        head, _ = gpt(graph, settings, Tokens.of(graph, rows, length, fed), dtype)
        objective.companion_tokens = companion.n_vocab
        self.outputs: dict[str, mtf.Tensor] = objective.of_companion(graph, head)

    def lower(
        self, device: Device, slices: Mapping[str, Any], feeds: Mapping[str, tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        """More feeds for the other graph."""
        device = replace(device, layout=self.storage.layout.without(*_unsplit(device, self.storage)))
        own = {name.removeprefix(PREFIX): x for name, x in slices.items() if name.startswith(PREFIX)}
        weights = DeviceWeights(device, self.storage, {**slices, **own})
        results = self.graph.lower(device, feeds, weights, list(self.outputs.values()))
        axes = device.layout.axes_of("sequence")  # A graph is fed whole sequences.
        return {
            name: device.gather(x, axes, 1) if "sequence" in output.shape.dimension_names else x
            for (name, output), x in zip(self.outputs.items(), results, strict=True)
        }


def _unsplit(device: Device, storage: Storage) -> set[str]:
    """The dimensions that this program leaves whole, though the mesh splits them."""
    return dict(storage.layout.rules).keys() - dict(device.layout.rules).keys()
