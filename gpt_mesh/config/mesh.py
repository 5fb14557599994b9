"""The settings that place a model on devices. They change speed and memory, and only `precision` the numbers."""

from dataclasses import dataclass
from typing import Any

from gpt_mesh.config.declare import of_kind, setting
from gpt_mesh.config.layout import parse_mesh_shape, parse_rules
from gpt_mesh.errors import InputError


def _mesh_shape(key: str, value: Any) -> str:
    parse_mesh_shape(of_kind(key, value, str))
    return value


def _layout(key: str, value: Any) -> str:
    parse_rules(of_kind(key, value, str))
    return value


@dataclass(frozen=True)
class MeshSettings:
    device: str = setting(
        "auto",
        "`auto`, `cpu`, `gpu`, `tpu`, a pluggable device such as `xpu`, or `xla-cpu` to launch as on a GPU.",
    )
    device_count: int | None = setting(
        None, "Devices per process; when absent, all accelerators, or one on a CPU.", least=1, most=4096
    )
    tpu: str | None = setting(
        None, "A TPU's name, `local` or `colab`. Away from that TPU, it prints the command that starts it."
    )
    mesh_shape: str = setting(
        "auto", "Named axes and their sizes, such as `x:4,y:2`, or `auto`.", parse=_mesh_shape
    )
    layout: str = setting(
        "auto", "The axis that splits each dimension, such as `batch:x,heads:y`, or `auto`.", parse=_layout
    )
    shard_state: str = setting(
        "none",
        "What is also split over the batch's axis: `optimizer` is ZeRO-1, `all` is FSDP.",
        choices=("none", "optimizer", "all"),
    )
    tokens_per_mb_per_replica: int | None = setting(
        None, "Tokens that a device takes at once; a larger batch is accumulated.", least=1
    )
    recompute_grad: bool = setting(
        False, "Keep only each layer's input, and recompute the rest for its gradient."
    )
    scan_layers: bool | None = setting(
        None, "Compile layers that repeat once, and run them in a loop; when absent, where that pays."
    )
    precision: str = setting(
        "float32",
        "The type of matmuls. Weights that train and the optimizer's state are always float32.",
        choices=("float32", "bfloat16", "float16", "auto"),
    )
    deterministic: bool = setting(
        True, "The same bits on every run and resume; `false` allows a GPU kernels that do not repeat."
    )
    check_memory: bool = setting(True, "Stop a run that is not expected to fit; `false` tries anyway.")

    def __post_init__(self) -> None:
        if self.scan_layers is False and "layers" in dict(parse_rules(self.layout) or ()):
            raise InputError(
                'scan_layers: a layout that splits "layers" needs the loop. Drop one of the two.'
            )
