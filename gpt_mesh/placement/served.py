"""How a stored model that is only sampled or evaluated holds its matrices."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from gpt_mesh.config import ModelSettings
from gpt_mesh.mesh.jit import JitMode
from gpt_mesh.mesh.programs import Devices
from gpt_mesh.mesh.shim import tf
from gpt_mesh.model import Tokens, gpt
from gpt_mesh.model.adapters import A, B
from gpt_mesh.ops.linear import factors
from gpt_mesh.ops.weights import Read
from gpt_mesh.placement.storage import Storage

LEAST_ELEMENTS = 1 << 16  # A smaller matrix costs little in any form.


class Served(NamedTuple):
    transposed: frozenset[str] = frozenset()  # With few rows, a CPU multiplies by these faster.
    dtypes: Mapping[str, tf.DType] = MappingProxyType({})  # Those that are held in 16 bits.


def served(
    settings: ModelSettings, storage: Storage, devices: Devices, dtype: tf.DType, stored_dtype: tf.DType
) -> Served:
    """No result changes: a matrix is rounded only if each use would round it."""
    graph = storage.graph(settings.vocab_size)
    gpt(graph, settings, Tokens.of(graph, 1, 1), dtype)
    # Adapters may start afresh, and are drawn by the coordinates that they have in training.
    large = {
        name
        for name, p in graph.parameters.items()
        if p.is_matrix
        and not p.packing
        and math.prod(p.layer.shape) >= LEAST_ELEMENTS
        and not name.endswith((A, B))
    }
    reads = [op for op in graph.mesh.graph.operations if isinstance(op, Read)]
    wide = {op.parameter.name for op in reads if op.outputs[0].dtype != dtype and stored_dtype != dtype}
    transposed = {p.name for p in factors(graph) if devices.jit_mode is JitMode.KERNELS}
    return Served(
        frozenset(transposed & large), dict.fromkeys(large - wide, dtype) if dtype.size == 2 else {}
    )
