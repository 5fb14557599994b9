"""Compiles the HLO on stdin with JAX's copy of XLA. The argument is `main`'s, as JSON."""

import json
import sys
from typing import Any

from gpt_mesh.mesh import pjrt
from gpt_mesh.planning.kernels import kernels_of, overlapped_share

# By compute capability, for a typical chip: multiprocessors, threads on each, and KiB of shared memory for a block.
_CHIPS = {
    (7, 0): (80, 2048, 96),
    (7, 5): (40, 1024, 64),
    (8, 0): (108, 2048, 163),
    (8, 6): (82, 1536, 99),
    (8, 9): (128, 1536, 99),
    (9, 0): (132, 2048, 227),
    (10, 0): (148, 2048, 227),
    (12, 0): (170, 1536, 99),
}


def _described(gpu: dict[str, Any]) -> str:
    """XLA's `GpuTargetConfigProto`, as text."""
    major, minor = gpu["capability"]
    cores, threads, shared = _CHIPS[major, minor]
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    device = {
        "cuda_compute_capability": f"{{ major: {major} minor: {minor} {features} }}",
        "core_count": cores,
        "fpus_per_core": 128 if (major, minor) > (8, 0) else 64,
        "clock_rate_ghz": 1.98 if major >= 9 else 1.5,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": threads,
        "registers_per_block_limit": 1 << 16,
        "registers_per_core_limit": 1 << 16,
        "shared_memory_per_block": 48 << 10,
        "shared_memory_per_block_optin": shared << 10,
        "shared_memory_per_core": (shared + (major >= 8)) << 10,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
        "l2_cache_size": {7: 6, 8: 40, 9: 50, 10: 126, 12: 96}[major] << 20,
        "memory_bandwidth": round(gpu["bandwidth"]),
        "device_memory_size": round(gpu["memory"]),
    }
    fields = " ".join(f"{name}: {value}" for name, value in device.items())
    return f'platform_name: "CUDA" dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {fields} }}'


def main(hardware: dict[str, Any], replicas: int, aliases: list[Any], flags: dict[str, Any]) -> None:
    if is_gpu := hardware["kind"] == "GPU":
        devices = pjrt.absent("cuda", f"1x1x{replicas}", target_config=_described(hardware))
    else:
        devices = pjrt.absent("tpu", hardware["topology"])[:replicas]
    arguments = pjrt.arguments_of(sys.stdin.buffer.read(), dict(aliases), devices, flags)
    executable = devices[0].client.compile(*arguments)
    result: dict[str, float] = {"bytes_compiled": memory_of(executable)}
    if is_gpu:
        kernels = kernels_of(text := executable.hlo_modules()[0].to_string())
        if replicas > 1:
            result["overlapped"] = round(overlapped_share(text), 3)
        result["bytes_moved"] = sum(kernel.bytes for kernel in kernels)
        for kind in "matmul", "attention", "other":
            result[f"bytes_moved_{kind}"] = sum(kernel.bytes for kernel in kernels if kernel.kind == kind)
    print(json.dumps(result))


def memory_of(executable: Any) -> int:
    used = executable.get_compiled_memory_stats()
    buffers = used.argument_size_in_bytes + used.output_size_in_bytes - used.alias_size_in_bytes
    return buffers + used.temp_size_in_bytes + used.generated_code_size_in_bytes


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
