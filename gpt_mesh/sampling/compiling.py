"""How much of a CPU's sampling loop XLA compiles. With few rows, starting ops takes as long as reading the weights."""

from collections.abc import Mapping

from gpt_mesh.host import runtime
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.shim import is_compiling, tf
from gpt_mesh.ops.linear import FEW_ROWS, times_transposed
from gpt_mesh.placement import PlacedModel


def compiles_whole(model: PlacedModel, rows: int, cache: Mapping[str, tf.Tensor]) -> bool:
    """Whether the loop over tokens is one kernel, which keeps all cores busy.

    It copies each layer's weights, keys and values out of their stacks. That is cheap only while source and copy
    both fit the processor's cache.
    """
    stacks = [p.layer for p in model.parameters.values() if p.layers]
    is_all_looped = not any(name.startswith("layer_") for name in model.parameters)
    if not (_is_few_on_a_cpu(rows) and model.mesh.layout.size == 1 and is_all_looped):
        return False
    size, weights = model.dtype.size, sum(p.count for p in stacks)
    touched = weights * (size + (4 if rows == 1 else size))  # For one row the copy is float32.
    touched += 2 * sum(x.shape[1:].num_elements() * x.dtype.size for x in cache.values())
    # For several rows it would repack float32 weights, which a fusion avoids.
    keeps_up = not runtime.has_amx() and (rows == 1 or model.dtype == tf.bfloat16)
    is_large = any(jit.is_worth_compiling(p.count) for p in stacks)
    return keeps_up and is_large and touched <= runtime.last_level_cache()


def fuses(model: PlacedModel, rows: int) -> bool:
    """Whether the ops between two writes to the cache are one. For one row XLA would widen 16-bit weights first."""
    keeps_up = model.dtype == tf.float32 or (rows > 1 and not runtime.has_amx())
    return _is_few_on_a_cpu(rows) and keeps_up


def times_table(model: PlacedModel, hidden: tf.Tensor, table: tf.Tensor) -> tf.Tensor:
    """The head's product. In a CPU's kernel one row goes in twice, or XLA would make a float32 copy of the table."""
    if model.mesh.devices.is_cpu and is_compiling() and hidden.shape[0] == 1 and table.dtype == tf.bfloat16:
        (twice,) = jit.barrier([tf.tile(hidden, [2, 1])])
        return jit.barrier([times_transposed(twice, table)])[0][:1]
    return times_transposed(hidden, table)


def _is_few_on_a_cpu(rows: int) -> bool:
    return jit.current_mode() is jit.JitMode.KERNELS and rows <= FEW_ROWS
