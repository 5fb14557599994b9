"""What every part of the model is given: its dimensions, its tokens, and a name for its parameters."""

from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

from gpt_mesh import ops
from gpt_mesh.config import ModelSettings
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.variables import names_in
from gpt_mesh.model.variants import VARIANTS, Variant
from gpt_mesh.ops.kernel import kernel
from gpt_mesh.ops.random import key_of


class Dimensions:
    """The names that a layout can split. `heads` counts key heads; each serves a `group` of query heads."""

    def __init__(self, graph: ops.Graph, settings: ModelSettings) -> None:
        self.vocab = graph.dimension("vocab", settings.vocab_size)
        self.embd = graph.dimension("embd", settings.n_embd)
        self.embed_sequence = graph.dimension("embed_sequence", settings.positions)
        self.heads = graph.dimension("heads", settings.kv_heads)
        self.group = graph.dimension("group", settings.n_head // settings.kv_heads)
        self.features = graph.dimension("features_per_head", settings.features_per_head)
        self.intermediate = graph.dimension("intermediate_expanded", settings.inner_size)


@dataclass(frozen=True)
class Tokens:
    ids: mtf.Tensor  # [batch, sequence]
    positions: mtf.Tensor  # [batch, sequence]
    starts: mtf.Tensor | None = None  # [batch, sequence]: the earliest position that a token may attend to.
    origins: mtf.Tensor | None = None  # [batch, sequence]: the position that counts as the first of its text.
    # [batch, sequence]: where the tokens stand that its text has from `origins` up to `starts`, and shares with others.
    prefixes: mtf.Tensor | None = None
    sequence_ids: mtf.Tensor | None = None  # [batch]: each sequence's place in the step's whole batch.
    lengths: mtf.Tensor | None = (
        None  # [batch]: tokens from this position on leave a recurrent state as it is.
    )
    rng_key: mtf.Tensor | None = None  # The step's random key. Without it there is no dropout.

    @classmethod
    def of(cls, graph: ops.Graph, rows: int, length: int, fed: Container[str] = ()) -> "Tokens":
        """As inputs of the graph, each under its own name. Of the optional ones, it has those that are `fed`."""
        dims = [mtf.Dimension("batch", rows), mtf.Dimension("sequence", length)]
        optional = dict.fromkeys(["starts", "origins", "prefixes"], dims) | {
            "sequence_ids": dims[:1],
            "lengths": dims[:1],
            "rng_key": [],
        }
        chosen = {"ids": dims, "positions": dims} | {name: x for name, x in optional.items() if name in fed}
        return cls(**{name: graph.input(name, x, tf.int32) for name, x in chosen.items()})

    @property
    def bounds(self) -> dict[str, mtf.Tensor]:
        """What limits attention, beside positions."""
        names = ["starts", *["origins", "prefixes"] * (self.prefixes is not None)]
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}


class Cache(Protocol):
    """What sampling keeps of earlier tokens: their keys and values, or a recurrent state."""

    is_empty: bool

    def extend(self, layer: str, k: mtf.Tensor, v: mtf.Tensor) -> tuple[mtf.Tensor, mtf.Tensor]:
        """Takes the new tokens' [batch, heads, memory_length, features], and returns those of all so far."""

    def recall(self, layer: str, dims: Sequence[mtf.Dimension]) -> mtf.Tensor | None:
        """The float32 state [batch, heads, 1, size] after the earlier tokens, if there were any."""

    def remember(self, layer: str, state: mtf.Tensor, result: mtf.Tensor) -> mtf.Tensor:
        """Takes the state after the new tokens. Returns `result`, whose use then stores it."""


@dataclass(frozen=True)
class Scope:
    graph: ops.Graph
    settings: ModelSettings
    dims: Dimensions
    tokens: Tokens
    dtype: tf.DType  # Of matmuls. The residual stream is always float32.
    cache: Cache | None = None
    site: str = ""  # Where in the model this is.
    prefix: str = ""  # The same, except where layers share their parameters.
    layers: tuple[str, ...] = ()  # Inside a loop, the layers that this one stands for.
    penalties: list[mtf.Tensor] = field(default_factory=list)  # [batch]: terms that join each token's loss.

    def child(self, name: str) -> "Scope":
        return replace(self, site=f"{self.site}{name}/", prefix=f"{self.prefix}{name}/")

    def layer(self, indices: range) -> "Scope":
        """The scope of one layer, or of several that are passes of one loop."""
        layers = tuple(f"layer_{index}" for index in indices) if len(indices) > 1 else ()
        site = f"layers_{indices[0]}/" if layers else f"layer_{indices[0]}/"
        prefix = "layer_shared/" if self.settings.share_parameters else site
        return replace(self, site=site, prefix=prefix, layers=layers, penalties=[])

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.settings.architecture]

    @property
    def in_order(self) -> bool:
        """Whether token i is at position i, as it is everywhere but after a sample's prompt."""
        return self.cache is None or self.cache.is_empty

    def matrix(
        self,
        name: str,
        rows: Sequence[mtf.Dimension],
        columns: Sequence[mtf.Dimension],
        std: float,
        dtype: tf.DType | None = None,
    ) -> mtf.Tensor:
        dims, dtype = [*rows, *columns], dtype or self.dtype
        return self.graph.parameter(self.prefix + name, dims, dtype, 0.0, std, len(rows), self._stacked)

    def vector(self, name: str, dims: Sequence[mtf.Dimension], start: float) -> mtf.Tensor:
        return self.graph.parameter(self.prefix + name, dims, tf.float32, start, 0.0, 0, self._stacked)

    def rng_key(self) -> mtf.Tensor:
        """The random key of this site in this step."""
        keys = [key_of(site) for site in names_in(self.site, self.layers)]
        return kernel(tf.bitwise.bitwise_xor, self.tokens.rng_key, self.graph.constant(keys, tf.int32))

    def dropout(self, x: mtf.Tensor, rate: float) -> mtf.Tensor:
        """For [batch, sequence, embd]."""
        if not rate or self.tokens.rng_key is None:
            return x
        coordinates = [
            self.tokens.sequence_ids,
            self.tokens.positions,
            self.graph.coordinates(self.dims.embd),
        ]
        return ops.dropout(x, rate, self.rng_key(), coordinates)

    @property
    def _stacked(self) -> tuple[str, ...]:
        return () if self.settings.share_parameters else self.layers
