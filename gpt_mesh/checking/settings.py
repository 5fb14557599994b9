"""The models that the checks train. Imports no TensorFlow, so that a mistake shows at once."""

import dataclasses
import math
from typing import Any

from gpt_mesh.config import Config, Layout, MeshSettings, ModelSettings, OptimizerSettings
from gpt_mesh.errors import InputError

_GROUPS = MeshSettings, ModelSettings, OptimizerSettings
_KEYS = {field.name for group in _GROUPS for field in dataclasses.fields(group)}
_KEYS |= {"model_path", "train_batch_size", "train_batch_tokens", "peak_tflops"}
_DEVICE_KEYS = "device", "device_count", "tpu", "deterministic", "model_path"
PLACEMENT_KEYS = "mesh_shape", "layout", "shard_state", "recompute_grad", "tokens_per_mb_per_replica"


def device_config(overrides: dict[str, Any]) -> Config:
    """A config that is enough to find the devices. Refuses the keys that no check would use."""
    for key, value in overrides.items():
        if key.partition(".")[0] not in _KEYS:
            Config({key: value})  # A misspelled key gets its own message.
            raise InputError(
                f"{key}: has no effect on a check, which trains on made-up data. Drop it. Keys of the mesh, "
                "the model, the optimizer and the batch apply."
            )
    return Config({"model_path": "."} | {key: overrides[key] for key in _DEVICE_KEYS if key in overrides})


def timed_config(overrides: dict[str, Any], kind: str, devices: int) -> Config:
    """The model to time: GPT-2 124M on accelerators, and `tiny` on a CPU."""
    if kind.endswith("CPU"):
        config = Config.load("tiny", n_vocab=257, train_batch_size=12 * devices)
    else:
        config = Config.load("gpt2_small", train_batch_tokens=32768 * devices)
    return config.replace(**overrides)


def small_config(base: Config, devices: int, layout: Layout) -> Config:
    """A model that `layout` divides, as do the standard ones, with a length that cuDNN takes."""
    parts = math.lcm(*(layout.parts(name) for name, _ in layout.rules if name != "batch"))
    heads = math.lcm(2, tensor_parts(devices), parts)
    inner = math.lcm(heads, devices)
    return base.replace(
        architecture="gpt2",
        n_layer=1,
        n_head=heads,
        n_embd=math.lcm(16, parts) * heads,
        n_inner=inner * -(-128 // inner),
        n_ctx=math.lcm(128, parts),
        n_vocab=257,
        res_dropout=0.1,
        train_batch_size=2 * devices,
        lr=0.003,
        log_grads=True,
        mesh_shape=f"x:{devices}",
        layout="batch:x",
    )


def standard_placements(config: Config, devices: int) -> dict[str, dict[str, Any]]:
    """The layouts to check besides data parallelism, which the checks of precision use."""
    placements: dict[str, dict[str, Any]] = {}
    if devices > 1:
        placements["sharded_optimizer"] = {"shard_state": "optimizer"}
    if (parts := tensor_parts(devices)) > 1:
        placements["tensor_parallel"] = {
            "mesh_shape": f"x:{devices // parts},y:{parts}",
            "layout": "batch:x,heads:y,intermediate_expanded:y,vocab:y",
        }
    frugal = {"shard_state": "all", "recompute_grad": True, "tokens_per_mb_per_replica": config.model.n_ctx}
    return placements | {"sharded_state" if devices > 1 else "accumulation": frugal}


def tensor_parts(devices: int) -> int:
    return next((parts for parts in (2, 3, 5, 7) if devices % parts == 0), 1)
