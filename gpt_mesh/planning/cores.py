"""Sharing out a CPU's cores. A small model gives each core a micro-batch, since splitting small matmuls is slower."""

import os

from gpt_mesh.config import Config
from gpt_mesh.host import runtime
from gpt_mesh.mesh.cluster import process_place

_SMALL_MATMUL = 1 << 25  # Multiplications in one projection of a step.
_LEAST_ELEMENTS = 1 << 14  # Of the residual stream, in each micro-batch.
_MOST_MICRO_BATCHES = 4  # Limited because each is another copy of the graph.
# On Xeons with AMX, oneDNN shares out larger matmuls badly too: in bfloat16 it often gives them one core.
_SMALL_ON_AMX = 10**7  # Layers times width squared. Limited because each core holds its own gradients.
_ROWS_ON_AMX = range(512, 1025)  # For each core. With fewer, reading the weights dominates.
_ROWS_WITH_LORA = range(128, 1025)  # Adapters' matmuls are thin, and their gradients cost nothing to sum.


def concurrent_micro_batches(config: Config) -> int:
    """The number of parts of a small batch that one CPU device takes side by side."""
    if config.mesh.tokens_per_mb_per_replica or config.model.declaration.has_groups:
        return 1
    width, rows, cores = config.model.n_embd, config.batch_size * config.model.n_ctx, runtime.cores()
    if rows * width**2 <= _SMALL_MATMUL:
        most = min(cores, _MOST_MICRO_BATCHES, rows * width // _LEAST_ELEMENTS)
        return max((count for count in range(1, most + 1) if config.batch_size % count == 0), default=1)
    gainful = _ROWS_WITH_LORA if config.tuning.lora_rank else _ROWS_ON_AMX
    is_small = config.model.n_layer * width**2 <= _SMALL_ON_AMX and rows // cores in gainful
    fills_cores = cores <= _MOST_MICRO_BATCHES and config.batch_size % cores == 0
    return cores if runtime.has_amx() and is_small and fills_cores and process_place()[1] == 1 else 1


def dedicate_process(config: Config) -> None:
    """Sets TensorFlow's threads for training this one model. Call it before TensorFlow starts and fixes them."""
    devices = config.mesh.device_count or 1
    if devices >= runtime.cores() or (devices == 1 and concurrent_micro_batches(config) > 1):
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
