"""Finding this process's devices, and what they can do."""

import importlib.util
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpt_mesh.config import MeshSettings
from gpt_mesh.console import note
from gpt_mesh.errors import InputError
from gpt_mesh.host import accelerators, runtime
from gpt_mesh.mesh import cluster, listening
from gpt_mesh.mesh.jit import Gpu, JitMode
from gpt_mesh.mesh.programs import Devices
from gpt_mesh.mesh.shim import VIRTUAL_CPUS, join_cluster, reserve_virtual_cpus, tf

# The kinds that PJRT launches, each with the modules of which one must be there, and the extra that installs it.
_RUNTIMES = {
    "GPU": (["jax_cuda12_plugin", "jax_cuda13_plugin"], "gpu"),
    "TPU": (["libtpu"], "tpu"),
    "XLA-CPU": (["jaxlib"], "xla"),
}
_USABLE_MEMORY = 0.9  # The share of a host's memory that a run may use; the system needs the rest.
_started: dict[str, Any] = {}


def find_devices(settings: MeshSettings, folder: str) -> Devices:
    """Starts the devices' runtime. Several processes find each other through `folder`."""
    # True float32: by default, recent GPUs and all TPUs round the factors of a matmul.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    with runtime.muted_stderr():
        kind = _device_kind(settings)
    is_first, gpus = not _started, accelerators.visible_gpus() if kind == "GPU" else []
    # A pod's workers find each other by themselves.
    peers = (
        _started["cluster"]
        if _started
        else None
        if kind == "TPU"
        else cluster.find_cluster(folder, gpus=gpus)
    )
    if is_first:
        _start(kind, settings, peers)
    elif peers and ("strategy" in _started) == (kind in _RUNTIMES):
        raise InputError("device: these processes have met for another kind of device. Start new ones.")
    with runtime.muted_stderr():
        if kind in _RUNTIMES:
            devices = _of_pjrt(kind, settings, _replicas(kind, settings, peers, len(gpus)))
        else:
            devices = _of_tensorflow(kind, settings, peers)
    if is_first and peers and peers.rank == 0:
        cluster.leave_meeting(folder)
    if devices.is_cpu:
        sharers = len(devices.names) * (len(peers.neighbours) if peers else 1)
        devices = replace(devices, memory=int(_USABLE_MEMORY * runtime.host_memory()) // sharers)
    return devices


def host_cpu() -> Devices:
    """One CPU device of this process alone, whatever else `find_devices` has started."""
    return Devices("CPU", {0: _own_names("CPU", _started.get("cluster"))[0]}, 1, JitMode.KERNELS)


def fastest_precision(devices: Devices) -> str:
    """Of the types that these devices have natively."""
    if capability := devices.capability:
        return "bfloat16" if capability >= (8, 0) else "float16" if capability >= (7, 0) else "float32"
    is_native = devices.kind == "TPU" or (devices.kind == "CPU" and runtime.has_native_bfloat16())
    return "bfloat16" if is_native else "float32"


def missing_runtime(kind: str) -> str | None:
    """How to install what compiles for and launches on these devices, unless it is there."""
    modules, extra = _RUNTIMES[kind]
    if importlib.util.find_spec("jax") and any(map(importlib.util.find_spec, modules)):
        return None
    return f'In the clone, with Python 3.11 or later, run: pip install ".[{extra}]"'


def _device_kind(settings: MeshSettings) -> str:
    kind = settings.device.upper()
    if settings.tpu and kind not in ("AUTO", "TPU"):
        raise InputError(f'tpu: names a TPU, but device is "{settings.device}". Drop one of them.')
    if settings.tpu or kind == "TPU" or (kind == "AUTO" and accelerators.attached_tpu()):
        accelerators.require_tpu(settings.tpu)
        kind = "TPU"
    elif kind in ("AUTO", "GPU") and accelerators.nvidia_gpu_present():
        kind = "GPU"
    elif kind == "GPU":
        raise InputError("device: NVIDIA's driver shows no GPU here. Check `nvidia-smi`, or set device=cpu.")
    elif kind == "AUTO":
        kind = "CPU"
    if kind in _RUNTIMES and (fix := missing_runtime(kind)):
        raise InputError(f"device: the runtime for the {kind} is not installed. {fix}. Or set device=cpu.")
    present = {device.device_type for device in tf.config.list_physical_devices()} - {"GPU"}
    if kind not in {*present, *_RUNTIMES}:
        kinds = ", ".join(sorted(map(str.lower, present)))
        raise InputError(f'device: there is no "{settings.device}" here, only {kinds}. Use one of those.')
    return kind


def _start(kind: str, settings: MeshSettings, peers: cluster.Cluster | None) -> None:
    """Everything that has to precede TensorFlow's first operation."""
    if peers and peers.rank == 0 and (message := cluster.binding_note(len(peers.neighbours))):
        note(message)
    if kind == "CPU":
        reserve_virtual_cpus(settings.device_count or 1)
        if not peers and (settings.device_count or 1) == 1:
            runtime.run_ops_in_turn()
    # Grappler is turned off: it takes seconds and undoes recomputation, and our graphs are fused by hand.
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    if peers and kind not in _RUNTIMES:

        def join() -> Any:
            seconds = cluster.MEETING_SECONDS, cluster.SILENCE_SECONDS
            with runtime.muted_stderr():
                return join_cluster(list(peers.addresses), peers.rank, *seconds)

        _started["strategy"] = listening.confined(join, peers.interface)
    _started["cluster"] = peers


def _of_tensorflow(kind: str, settings: MeshSettings, peers: cluster.Cluster | None) -> Devices:
    names, rank = _own_names(kind, peers), peers.rank if peers else 0
    count = _count(kind, settings.device_count or (1 if kind == "CPU" else None), len(names))
    mine, total = dict(enumerate(names[:count], rank * count)), count * (len(peers.addresses) if peers else 1)
    if kind == "CPU":
        return Devices(kind, mine, total, JitMode.KERNELS, model=f"{runtime.cores()} cores")
    details = tf.config.experimental.get_device_details(tf.config.list_physical_devices(kind)[0])
    return Devices(kind, mine, total, JitMode.OFF, model=details.get("device_name") or kind)


def _own_names(kind: str, peers: cluster.Cluster | None) -> list[str]:
    names = [device.name for device in tf.config.list_logical_devices(kind)]
    rank = peers.rank if peers and "strategy" in _started else 0
    return [name for name in names if tf.DeviceSpec.from_string(name).task in (None, rank)]


def _replicas(kind: str, settings: MeshSettings, peers: cluster.Cluster | None, gpus: int) -> list[Any]:
    if kind == "GPU":
        if interface := peers.interface if peers else "lo":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        if "XLA_PYTHON_CLIENT_MEM_FRACTION" not in os.environ:  # Its older name.
            os.environ.setdefault("XLA_CLIENT_MEM_FRACTION", "0.95")
    from gpt_mesh.mesh import pjrt

    if kind == "XLA-CPU":
        return pjrt.cpus(settings.device_count or 1, peers)
    own = cluster.own_gpus(peers, gpus) if peers else None
    try:
        return pjrt.accelerators("cuda" if kind == "GPU" else "tpu", peers, own)
    except RuntimeError as error:
        raise InputError(
            f"device: the {kind} does not start ({str(error).splitlines()[0]:.300}). Check its driver, and that no "
            "other process holds it; or set device=cpu."
        ) from None


def _of_pjrt(kind: str, settings: MeshSettings, found: Sequence[Any]) -> Devices:
    from gpt_mesh.mesh import pjrt

    ranks = sorted({device.process_index for device in found})
    groups = [[device for device in found if device.process_index == rank] for rank in ranks]
    fewest = min(map(len, groups))
    if not settings.device_count and any(len(group) > fewest for group in groups):
        raise InputError(
            f"device_count: the processes have different numbers of devices. Set it to {fewest}."
        )
    count = _count(kind, settings.device_count, fewest)
    replicas = tuple(device for group in groups for device in group[:count])
    local = {number: device for number, device in enumerate(replicas) if pjrt.is_local(device)}
    first, host = next(iter(local.values())), host_cpu().names[0]
    cluster.settle(ranks.index(first.process_index), len(ranks))
    memory = (first.memory_stats() or {}).get("bytes_limit")
    model = f"{runtime.cores()} cores" if kind == "XLA-CPU" else first.device_kind
    devices = Devices(kind, dict.fromkeys(local, host), len(replicas), JitMode.WHOLE, memory, model, replicas)
    if kind != "GPU":
        return devices
    capabilities = [tuple(map(int, str(one.compute_capability).split("."))) for one in replicas]
    gpu = Gpu(frozenset(major for major, _ in capabilities), settings.deterministic, first)
    return replace(devices, gpu=gpu, capability=min(capabilities))


def _count(kind: str, asked: int | None, present: int) -> int:
    if asked and asked > present:
        fix = "Lower device_count, or add device=cpu to try the mesh on virtual devices."
        if kind == "CPU":
            fix = (
                "TensorFlow fixes the number at its first use. In a new process, import gpt_mesh.Estimator before "
                f"using TensorFlow; for more than {VIRTUAL_CPUS} devices, run the largest mesh first."
            )
        raise InputError(
            f"device_count: {asked} {kind} devices were asked for, but there are {present}. {fix}"
        )
    return asked or present
