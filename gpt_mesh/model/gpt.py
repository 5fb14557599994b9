"""The GPT: embeddings, a stack of residual blocks, and the head that makes logits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

from gpt_mesh import ops
from gpt_mesh.config import ModelSettings
from gpt_mesh.config.model import BRANCHES, LayerType
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model import layers
from gpt_mesh.model.adapters import token_rows
from gpt_mesh.model.attention import attention
from gpt_mesh.model.delta import delta_attention
from gpt_mesh.model.experts import mixture_of_experts
from gpt_mesh.model.layers import NORMS
from gpt_mesh.model.plugin import registered_branch
from gpt_mesh.model.scope import Cache, Dimensions, Scope, Tokens
from gpt_mesh.model.stacking import spans
from gpt_mesh.model.variants import STD

Part = Callable[[Scope, mtf.Tensor], mtf.Tensor]
# The kinds of attention that have projections of their own.
_SUBLAYERS: dict[str, Callable[..., mtf.Tensor]] = {"delta": delta_attention}


def gpt(
    graph: ops.Graph,
    settings: ModelSettings,
    tokens: Tokens,
    dtype: tf.DType,
    *,
    cache: Cache | None = None,
    recompute: bool = False,
    streams: dict[range, mtf.Tensor] | None = None,
) -> tuple[ops.Head, list[mtf.Tensor]]:
    """The head, and the penalties [batch] that some layers add to the loss of each of a sequence's tokens.

    `streams` is given the residual stream after each layer, by the layers that a tensor stands for.
    """
    scope = Scope(graph, settings, Dimensions(graph, settings), tokens, dtype, cache)
    types = settings.layer_types
    penalties: list[mtf.Tensor] = []

    def blocks(period: list[range], x: mtf.Tensor) -> mtf.Tensor:
        for indices in period:
            layer = functools.partial(block, scope, indices, types[indices[0]])
            x, *extra = ops.recompute(graph, layer, x) if recompute else layer(x)
            penalties.extend(extra)
            if streams is not None:
                streams[indices] = x
        return x

    x = embedding(scope)
    kinds = [(kind, graph.tuning.frozen_in(f"layer_{i}/")) for i, kind in enumerate(types)]
    for period in spans(kinds, graph.options):
        body, count = functools.partial(blocks, period), len(period[0])
        x = ops.scan(body, x, count) if count > 1 else body(x)
    return head(scope, x), penalties


def embedding(scope: Scope) -> mtf.Tensor:
    settings, dims = scope.settings, scope.dims
    x = ops.embed(
        scope.matrix("token_embedding", [dims.vocab], [dims.embd], STD, tf.float32), scope.tokens.ids
    )
    if rows := token_rows(scope, "token_embedding"):
        x = ops.add(x, rows.embed(scope.tokens.ids))
    x = functools.reduce(ops.add, layers.ngram_embeddings(scope), x)
    if scope.variant.scales_embedding:
        x = ops.scale(x, settings.n_embd**0.5)
    if settings.axial_pos_emb:
        x = ops.add(x, layers.axial_positions(scope))
    elif not settings.rotary_emb:
        x = ops.add(x, layers.learned_positions(scope))
    return scope.child("embedding").dropout(x, settings.embed_dropout)


def block(scope: Scope, indices: range, layer: LayerType, x: mtf.Tensor) -> list[mtf.Tensor]:
    """A layer, which in a loop stands for all of `indices`. Returns its output, then its penalties."""
    scope, source = scope.layer(indices), x
    for branch in branches(scope, layer):
        source = source if branch.parallel else x
        y = branch.part(scope.child(branch.name), branch.norm(scope.child(f"{branch.name}_norm"), source))
        y = branch.post_norm(scope.child(f"{branch.name}_post_norm"), y)
        y = ops.scale(scope.child(branch.name).dropout(y, branch.dropout), branch.weight)
        if branch.gated:
            y = ops.scale(y, scope.vector(f"{branch.name}_gain", [], 0.0))
        x = ops.add(x, y)
    return [x, *scope.penalties]


def head(scope: Scope, x: mtf.Tensor) -> ops.Head:
    settings, dims, variant = scope.settings, scope.dims, scope.variant
    name, norm, has_bias = "token_embedding", "rms" if settings.rmsnorm else "layer", False
    if settings.no_weight_tie:
        name, norm, has_bias = "output/weight", variant.untied_norm or norm, variant.untied_bias
    bias = scope.vector("output/bias", [dims.vocab], 0.0) if has_bias and settings.bias else None
    x = NORMS[norm](scope.child("final_norm"), x)
    table = scope.matrix(name, [dims.vocab], [dims.embd], STD)
    if rows := token_rows(scope, name):
        table = rows.added_to(table)
    return ops.Head(x, table, bias, settings.vocab_size, settings.logit_softcap)


def _unchanged(scope: Scope, x: mtf.Tensor) -> mtf.Tensor:
    return x


@dataclass(frozen=True)
class Branch:
    """One term of the residual stream: weight * dropout(post_norm(part(norm(x)))), times ReZero's gain if `gated`."""

    name: str
    part: Part
    norm: Part
    dropout: float
    gated: bool
    weight: float = 1.0
    post_norm: Part = _unchanged
    parallel: bool = False  # It reads what the branch before it read.


def branches(scope: Scope, layer: LayerType) -> list[Branch]:
    """A layer's branches. Every variant of the block is chosen here."""
    settings, variant = scope.settings, scope.variant
    norms = [(settings.rezero, "none"), (settings.scalenorm, variant.scale_norm), (settings.rmsnorm, "rms")]
    norm = next((name for chosen, name in norms if chosen), "layer")
    weight = 0.5 if settings.macaron else 1.0
    post_norm = NORMS[norm] if variant.post_norms else _unchanged
    pre_norm = NORMS[norm if variant.pre_norms else "none"]
    mlp = Branch("mlp", layers.mlp, pre_norm, settings.res_dropout, settings.rezero, weight, post_norm)
    chosen = []
    if settings.macaron:
        gated = settings.rezero and variant.macaron_has_gain
        chosen.append(replace(mlp, name="macaron", norm=NORMS[variant.macaron_norm or norm], gated=gated))
    for name in settings.branches or BRANCHES:
        if name == "mlp":
            parallel = settings.parallel_residual and layer.attention != "none"
            chosen.append(
                replace(mlp, part=mixture_of_experts if layer.has_experts else layers.mlp, parallel=parallel)
            )
        elif name != "attention":
            chosen.append(
                replace(mlp, name=name, part=functools.partial(registered_branch, name=name), weight=1.0)
            )
        elif layer.attention != "none":
            part = functools.partial(_SUBLAYERS.get(layer.attention, attention), layer=layer)
            chosen.append(replace(mlp, name=name, part=part, weight=1.0))
        elif variant.no_attention_is_identity:
            chosen.append(Branch(name, _unchanged, _unchanged, 0.0, settings.rezero))
    return chosen


def parameters_of(settings: ModelSettings, graph: ops.Graph | None = None) -> dict[str, ops.Parameter]:
    """Every parameter by name, as in a checkpoint unless `graph` scans its layers. Nothing is allocated."""
    graph = graph or ops.Graph()
    gpt(graph, settings, Tokens.of(graph, 1, 1), tf.float32)
    return graph.parameters
