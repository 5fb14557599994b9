"""LoRA adapters on the layers' projections, and on the rows of some tokens."""

import math
from collections.abc import Sequence

from gpt_mesh import ops
from gpt_mesh.config.tuning import TOKEN_ROWS
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.model.scope import Scope
from gpt_mesh.ops.token_rows import TokenRows

A, B = "lora_a", "lora_b"
PARTS = (A, B, *TOKEN_ROWS.values())  # How the names of all that LoRA adds to a model end.


def token_rows(scope: Scope, table: str) -> TokenRows | None:
    """What is added to a frozen table, if some of its rows train. It starts as zeros."""
    if not (ids := scope.graph.tuning.token_ids):
        return None
    rows = [mtf.Dimension("tuned_token", len(ids))]
    return TokenRows(ids, scope.matrix(TOKEN_ROWS[table], rows, [scope.dims.embd], 0.0, tf.float32))


def adapter(
    scope: Scope, inputs: Sequence[mtf.Dimension], outputs: Sequence[mtf.Dimension]
) -> ops.Adapter | None:
    """The adapter of the projection at `scope`, if it has one. It starts out adding nothing."""
    tuning = scope.graph.tuning
    if scope.site.partition("/")[2].rstrip("/") not in tuning.adapted:
        return None
    rank = [mtf.Dimension("rank", tuning.rank)]
    std = (3 * math.prod(dim.size for dim in inputs)) ** -0.5  # That of peft's uniform initial weights.
    return ops.Adapter(scope.matrix(A, inputs, rank, std), scope.matrix(B, rank, outputs, 0.0), tuning.scale)
