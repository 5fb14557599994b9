"""The GPT: embeddings, a stack of residual blocks, and the head that makes logits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpt_mesh import ops
from gpt_mesh.config import ModelSettings
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model import layers
from gpt_mesh.model.attention import attention
from gpt_mesh.model.experts import mixture_of_experts
from gpt_mesh.model.scope import Cache, Dimensions, Scope, Tokens

Part = Callable[[Scope, mtf.Tensor], mtf.Tensor]


def gpt(
    graph: ops.Graph,
    settings: ModelSettings,
    tokens: Tokens,
    dtype: tf.DType,
    *,
    cache: Cache | None = None,
    recompute: bool = False,
) -> tuple[ops.Head, list[mtf.Tensor]]:
    """The head, and the penalties [batch] that some layers add to the loss of each of a sequence's tokens."""
    scope = Scope(graph, settings, Dimensions(graph, settings), tokens, dtype, cache)
    x = embedding(scope)
    penalties = []
    for index in range(settings.n_layer):
        layer = functools.partial(block, scope, index)
        x, *extra = ops.recompute(graph, layer, x) if recompute else layer(x)
        penalties += extra
    return head(scope, x), penalties


def embedding(scope: Scope) -> mtf.Tensor:
    settings, dims = scope.settings, scope.dims
    x = ops.embed(
        scope.matrix("token_embedding", [dims.vocab], [dims.embd], layers.STD, tf.float32), scope.tokens.ids
    )
    if settings.axial_pos_emb:
        x = ops.add(x, layers.axial_positions(scope))
    elif not settings.rotary_emb:
        x = ops.add(x, layers.learned_positions(scope))
    return scope.child("embedding").dropout(x, settings.embed_dropout)


def block(scope: Scope, index: int, x: mtf.Tensor) -> list[mtf.Tensor]:
    shared_as = "layer_shared" if scope.settings.share_parameters else None
    scope = replace(scope.child(f"layer_{index}", shared_as), penalties=[])
    for branch in branches(scope, index):
        y = branch.part(scope.child(branch.name), branch.norm(scope.child(f"{branch.name}_norm"), x))
        y = ops.scale(scope.child(branch.name).dropout(y, branch.dropout), branch.weight)
        if branch.gated:
            y = ops.scale(y, scope.vector(f"{branch.name}_gain", [], 0.0))
        x = ops.add(x, y)
    return [x, *scope.penalties]


def head(scope: Scope, x: mtf.Tensor) -> ops.Head:
    settings, dims = scope.settings, scope.dims
    norm = layers.rms_norm if settings.rmsnorm else layers.layer_norm
    bias = None
    if settings.no_weight_tie and scope.is_gpt_neo:  # Its untied head has a bias, and no norm.
        norm = layers.no_norm
        bias = scope.vector("output/bias", [dims.vocab], 0.0) if settings.bias else None
    x = norm(scope.child("final_norm"), x)
    name = "output/weight" if settings.no_weight_tie else "token_embedding"
    return ops.Head(x, scope.matrix(name, [dims.vocab], [dims.embd], layers.STD), bias, settings.vocab_size)


@dataclass(frozen=True)
class Branch:
    """One term of the residual stream: x + weight * dropout(part(norm(x))), times ReZero's gain if `gated`."""

    name: str
    part: Part
    norm: Part
    dropout: float
    gated: bool
    weight: float = 1.0


def branches(scope: Scope, index: int) -> list[Branch]:
    """A layer's branches. Every variant of the block is chosen here."""
    settings, kind = scope.settings, scope.settings.layer_kinds[index]
    norms = [
        (settings.rezero, layers.no_norm),
        (settings.scalenorm, layers.scale_norm),
        (settings.rmsnorm, layers.rms_norm),
    ]
    norm = next((norm for chosen, norm in norms if chosen), layers.layer_norm)
    mlp = Branch(
        "mlp", layers.mlp, norm, settings.res_dropout, settings.rezero, 0.5 if settings.macaron else 1.0
    )
    chosen = []
    if settings.macaron:
        extra = replace(mlp, name="macaron")
        chosen.append(replace(extra, norm=layers.no_norm, gated=False) if scope.is_gpt_neo else extra)
    if kind != "none":
        chosen.append(
            replace(mlp, name="attention", part=functools.partial(attention, kind=kind), weight=1.0)
        )
    elif scope.is_gpt_neo:  # There the missing sublayer returns its input, which doubles the stream.
        chosen.append(Branch("attention", _unchanged, _unchanged, 0.0, settings.rezero))
    if index in (settings.moe_layers or ()):
        mlp = replace(mlp, part=mixture_of_experts)
    return [*chosen, mlp]


def _unchanged(scope: Scope, x: mtf.Tensor) -> mtf.Tensor:
    return x


def parameters_of(settings: ModelSettings, graph: ops.Graph | None = None) -> dict[str, ops.Parameter]:
    """Every parameter by name. Nothing is allocated."""
    graph = graph or ops.Graph()
    ids = graph.input("ids", [mtf.Dimension("batch", 1), mtf.Dimension("sequence", 1)], tf.int32)
    gpt(graph, settings, Tokens(ids, ids), tf.float32)
    return graph.parameters
