"""Compiles the HLO on stdin with JAX's copy of XLA. Arguments: topology, replicas, inputs that become outputs."""

import json
import sys
from typing import Any


def as_mlir(hlo: bytes, donated: int = 0) -> Any:
    """The first `donated` outputs overwrite the first inputs, as variables do."""
    from jax.extend.mlir import hlo_to_stablehlo, ir
    from jax.interpreters.mlir import make_ir_context

    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(hlo_to_stablehlo(hlo))
        entry: Any = ir.SymbolTable(module.operation)["main"]
        aliases: list[Any] = [
            {"tf.aliasing_output": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), i)}
            for i in range(donated)
        ]
        aliases += [{}] * (len(entry.arguments) - donated)
        entry.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(alias) for alias in aliases])
    return module


def compile_arguments(devices: list[Any]) -> tuple[Any, Any]:
    """One replica on each device."""
    import numpy as np
    from jax.extend.backend import get_compile_options
    from jaxlib.xla_client import DeviceList

    assignment = np.array([[device.id] for device in devices])
    options = get_compile_options(num_replicas=len(devices), num_partitions=1, device_assignment=assignment)
    return DeviceList(tuple(devices)), options


def main(topology: str, replicas: str, donated: str) -> None:
    from jax.experimental.topologies import get_topology_desc

    devices: list[Any] = get_topology_desc(topology, "tpu").devices[: int(replicas)]
    module = as_mlir(sys.stdin.buffer.read(), int(donated))
    used = devices[0].client.compile(module, *compile_arguments(devices)).get_compiled_memory_stats()
    buffers = (
        used.argument_size_in_bytes
        + used.output_size_in_bytes
        - used.alias_size_in_bytes
        + used.temp_size_in_bytes
    )
    print(json.dumps({"bytes": buffers + used.generated_code_size_in_bytes}))


if __name__ == "__main__":
    main(*sys.argv[1:])
