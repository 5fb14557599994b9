"""Finding this process's devices, and what they can do."""

import contextlib
import functools
import os
import sys
from pathlib import Path
from typing import Any

from gpt_mesh import accelerators, environment, runtime
from gpt_mesh.config import MeshSettings
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.mesh import cluster, listening, tpu
from gpt_mesh.mesh.jit import Gpu, JitMode
from gpt_mesh.mesh.programs import Devices
from gpt_mesh.mesh.shim import VIRTUAL_CPUS, device_memory, join_cluster, reserve_virtual_cpus, tf

_GPU_HELP = (
    "This machine has an NVIDIA GPU, but TensorFlow cannot load its CUDA libraries. "
    'Install them with: pip install "tensorflow[and-cuda]"'
)
_TPU_HELP = (
    "This machine has a TPU, but TensorFlow does not find it. Install its TPU build, as docs/hardware.md describes, "
    "and end any other process that holds the TPU"
)
_USABLE_MEMORY = 0.9  # The share of a host's memory that a run may use; the system needs the rest.
_started: dict[str, Any] = {}


def find_devices(settings: MeshSettings, folder: str) -> Devices:
    """Starts TensorFlow's runtime. Several processes find each other through `folder`."""
    # True float32: by default, recent GPUs and all TPUs round the factors of a matmul.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    with runtime.muted_stderr():
        kind = _device_kind(settings)
        if kind == "TPU":
            return tpu.connect(settings)
    if not _started:
        _start(kind, settings, folder)
    if kind == "GPU" and settings.deterministic and not _started["deterministic"]:
        raise InputError(
            "deterministic: was false for an earlier model in this process, and XLA keeps to that. "
            "Start a new process, or set deterministic=false."
        )
    peers: cluster.Cluster | None = _started["cluster"]
    with runtime.muted_stderr():
        names = [device.name for device in tf.config.list_logical_devices(kind)]
    rank, processes, neighbours = (
        (peers.rank, len(peers.addresses), len(peers.neighbours)) if peers else (0, 1, 1)
    )
    names = [name for name in names if tf.DeviceSpec.from_string(name).task in (None, rank)]
    count = settings.device_count or (1 if kind == "CPU" else len(names))
    if count > len(names):
        fix = "Lower device_count, or add device=cpu to try the mesh on virtual devices."
        if kind == "CPU":
            fix = (
                "TensorFlow fixes the number at its first use. In a new process, import gpt_mesh.Estimator before "
                f"using TensorFlow; for more than {VIRTUAL_CPUS} devices, run the largest mesh first."
            )
        raise InputError(
            f"device_count: {count} {kind} devices were asked for, but there are {len(names)}. {fix}"
        )
    total = count * processes
    memory: int | None
    if kind == "CPU":
        jit_mode, memory = (
            _cpu_jit_mode(),
            int(_USABLE_MEMORY * host_memory()) // (count * neighbours),
        )
    elif kind == "GPU":
        jit_mode, memory = JitMode.WHOLE if total == 1 else JitMode.CLUSTERS, device_memory(kind)
    else:
        jit_mode, memory = JitMode.OFF, None
    model = _details(kind).get("device_name") or (f"{runtime.cores()} cores" if kind == "CPU" else kind)
    description = f"{total} x {kind} ({model})" + (f" in {processes} processes" if processes > 1 else "")
    gpu = Gpu(names[0], _generations()) if kind == "GPU" else None
    mine = {rank * count + i: names[i] for i in range(count)}
    return Devices(
        kind, mine, total, jit_mode, memory, description, gpu, kind != "GPU" or _started["deterministic"]
    )


def host_cpu() -> Devices:
    """One CPU device of this process alone, whatever else `find_devices` has started."""
    rank = _started["cluster"].rank if _started.get("cluster") else 0
    names = [device.name for device in tf.config.list_logical_devices("CPU")]
    name = next(name for name in names if tf.DeviceSpec.from_string(name).task in (None, rank))
    return Devices("CPU", {0: name}, 1, _cpu_jit_mode())


def fastest_precision(kind: str) -> str:
    """Of the types that these devices have natively."""
    if kind == "GPU":
        capability = compute_capability(kind) or (0, 0)
        return "bfloat16" if capability >= (8, 0) else "float16" if capability >= (7, 0) else "float32"
    return "bfloat16" if kind == "TPU" or (kind == "CPU" and runtime.has_native_bfloat16()) else "float32"


def compute_capability(kind: str) -> tuple[int, int] | None:
    return _details(kind).get("compute_capability") if kind == "GPU" else None


@functools.cache
def has_cpu_compiler() -> bool:
    """Whether XLA can compile for a CPU, which it cannot in TensorFlow's TPU build."""
    try:
        with tf.device("CPU:0"):
            tf.function(lambda x: x, jit_compile=True, autograph=False)(tf.zeros([]))
    except tf.errors.OpError:
        return False
    return True


def host_memory() -> int:
    """Bytes of memory, or the container's limit if that is less."""
    limits = []
    with contextlib.suppress(AttributeError, ValueError, OSError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for path in "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits, default=sys.maxsize)


def _cpu_jit_mode() -> JitMode:
    return JitMode.KERNELS if has_cpu_compiler() else JitMode.OFF


def _generations() -> frozenset[int]:
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return frozenset((each.get("compute_capability") or (0, 0))[0] for each in details)


def _device_kind(settings: MeshSettings) -> str:
    asked = settings.device.upper()
    if settings.tpu and asked not in ("AUTO", "TPU"):
        raise InputError(f'tpu: names a TPU, but device is "{settings.device}". Drop one of them.')
    if settings.tpu or asked == "TPU":
        return "TPU"
    present = {device.device_type for device in tf.config.list_physical_devices()}
    if asked in ("AUTO", "GPU") and "GPU" not in present and accelerators.nvidia_gpu_present():
        raise InputError(f"{_GPU_HELP}, or set device=cpu to run without it.")
    if asked == "AUTO" and "TPU" not in present and accelerators.attached_tpu():
        raise InputError(f"{_TPU_HELP}, or set device=cpu to run without it.")
    if asked == "AUTO":
        return next(kind for kind in ("TPU", "GPU", "CPU") if kind in present)
    if asked not in present:
        kinds = ", ".join(sorted(kind.lower() for kind in present))
        raise InputError(
            f'device: TensorFlow finds no "{settings.device}" here, only {kinds}. Use one of those.'
        )
    return asked


def _start(kind: str, settings: MeshSettings, folder: str) -> None:
    """Everything that has to precede TensorFlow's first operation."""
    peers = cluster.find_cluster(folder, gpus=accelerators.visible_gpus() if kind == "GPU" else ())
    if peers and peers.rank == 0 and (message := cluster.binding_note(len(peers.neighbours))):
        note(message)
    if kind == "CPU":
        reserve_virtual_cpus(settings.device_count or 1)
        if not peers and (settings.device_count or 1) == 1:
            runtime.run_ops_in_turn()
    if not settings.deterministic:
        environment.allow_nondeterminism()
    gpus = tf.config.list_physical_devices("GPU")
    with contextlib.suppress(RuntimeError):  # Raised if the user's own code has started TensorFlow.
        if peers:
            gpus = [gpus[index] for index in cluster.own_gpus(peers, len(gpus))] if kind == "GPU" else []
            tf.config.set_visible_devices(gpus, "GPU")
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)
    # Grappler is turned off: it takes seconds and undoes recomputation, and our graphs are fused by hand.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    if peers:
        with listening.confined(peers), runtime.muted_stderr():
            _started["strategy"] = join_cluster(
                list(peers.addresses), peers.rank, cluster.MEETING_SECONDS, cluster.SILENCE_SECONDS
            )
        if peers.rank == 0:
            cluster.leave_meeting(folder)
    _started.update(cluster=peers, deterministic=settings.deterministic)


@functools.cache
def _details(kind: str) -> dict[str, Any]:
    devices = tf.config.list_physical_devices(kind)
    return tf.config.experimental.get_device_details(devices[0]) if devices else {}
