"""The command that starts a run on named hardware."""

import shlex
from collections.abc import Sequence

from gpt_mesh.config import MeshSettings
from gpt_mesh.host import accelerators
from gpt_mesh.planning.hardware import Hardware

_GPUS_PER_HOST = 8
_TPUS_PER_HOST = {"v4": 4, "v5p": 4}  # Others have 8.


def command(arguments: Sequence[str], settings: MeshSettings, hardware: Hardware | None) -> str:
    """`arguments` are the config and its overrides. Without `hardware`, the run is on this machine."""
    words = ["gpt-mesh", "train", *arguments]
    if hardware is None:
        return shlex.join(words)
    hosts = hosts_of(hardware)
    own = hardware.count // hosts
    # Keys that were written for another machine would stop the run, or leave devices idle.
    if settings.device.upper() not in ("AUTO", hardware.kind):
        words.append("device=auto")
    if settings.device_count not in (None, own):
        words.append(f"device_count={own}")
    if settings.tpu and hardware.kind != "TPU":
        words.append("tpu=null")
    if is_pod(hardware):
        name = shlex.quote(settings.tpu) if settings.tpu else '"$TPU_NAME"'
        return accelerators.on_workers(name, words)
    if hosts > 1:
        words[:0] = ["srun", "--nodes", str(hosts), "--ntasks-per-node", "1", "--gpus-per-node", str(own)]
    return shlex.join(words)


def hosts_of(hardware: Hardware) -> int:
    """GPUs are taken to be on the fewest machines over which they divide evenly."""
    if hardware.kind == "TPU":
        return -(-hardware.count // _TPUS_PER_HOST.get(hardware.name.partition("-")[0], 8))
    if hardware.kind == "GPU":
        return hardware.count // max(n for n in range(1, _GPUS_PER_HOST + 1) if hardware.count % n == 0)
    return 1


def is_pod(hardware: Hardware) -> bool:
    return hardware.kind == "TPU" and hosts_of(hardware) > 1
