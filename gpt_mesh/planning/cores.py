"""Sharing out a CPU's cores. Where memory allows, each takes a part of the batch: then none waits for another's op."""

import os

from gpt_mesh.config import Config, size
from gpt_mesh.host import runtime
from gpt_mesh.mesh.cluster import process_place

ENOUGH_TOKENS = 4096  # Past this many a micro-batch is no faster, only larger.
_LEAST_TOKENS = 128  # For each core, which reads all the weights for itself.
_SMALL_MATMUL = 1 << 25  # Multiplications in one projection of a step. One core does these as fast as all.
_LEAST_ELEMENTS = 1 << 14  # Of the residual stream, in each part of such a step.
_MOST_MICRO_BATCHES = 4  # Limited because each is another copy of the graph.
_KEPT_PER_FEATURE = 20  # The activations that a layer keeps of a token, in units of the model's width.


def concurrent_micro_batches(config: Config) -> int:
    """The number of parts of the batch that one CPU device takes side by side. The plan and the threads follow it."""
    if config.mesh.tokens_per_mb_per_replica or config.model.declaration.has_groups:
        return 1
    width, tokens, cores = config.model.n_embd, config.batch_size * config.model.n_ctx, runtime.cores()
    if tokens * width**2 <= _SMALL_MATMUL:
        most = min(cores, _MOST_MICRO_BATCHES, tokens * width // _LEAST_ELEMENTS)
        return max((count for count in range(1, most + 1) if config.batch_size % count == 0), default=1)
    is_even = cores <= _MOST_MICRO_BATCHES and config.batch_size % cores == 0
    fills_cores = is_even and _LEAST_TOKENS <= tokens // cores <= ENOUGH_TOKENS and process_place()[1] == 1
    # The threads are fixed before there is a plan, so half the memory is left for what this estimate misses.
    return cores if fills_cores and _bytes_side_by_side(config, cores) <= runtime.host_memory() / 2 else 1


def dedicate_process(config: Config) -> None:
    """Sets TensorFlow's threads for training this one model. Call it before TensorFlow starts and fixes them."""
    devices = config.mesh.device_count or 1
    if devices >= runtime.cores() or (devices == 1 and concurrent_micro_batches(config) > 1):
        os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")


def _bytes_side_by_side(config: Config, parts: int) -> int:
    """The weights, the activations of the whole batch, and without LoRA two slots and each part's gradients."""
    model = config.model
    copies = 1 if config.tuning.lora_rank else 3 + parts
    kept = config.batch_size * model.n_ctx * model.n_layer * model.n_embd * _KEPT_PER_FEATURE
    return 4 * (copies * size.least_parameters(model) + kept)
