"""The GPUs and TPUs that this machine has, found without TensorFlow."""

import contextlib
import ctypes
import glob
import os
import re
import shlex
import sys
from pathlib import Path

from gpt_mesh.errors import InputError

_PCI = Path("/sys/bus/pci/devices")
_GOOGLE = "0x1ae0"
_TPU_DEVICES = {
    "0x0027": "v3",
    "0x005e": "v4",
    "0x0062": "v5p",
    "0x0063": "v5e",
    "0x006f": "v6e",
    "0x0076": "tpu7x",
}
_TPU_V2_SUBSYSTEM = "0x004e"  # It shares v3's device id.


def nvidia_gpu_present() -> bool:
    """The driver is asked, since WSL has no device file. A file alone counts too, so that a broken driver shows."""
    is_broken = bool(glob.glob("/dev/nvidia[0-9]*")) and "CUDA_VISIBLE_DEVICES" not in os.environ
    return bool(visible_gpus()) or is_broken


def driver_version() -> int:
    """The latest version of CUDA that NVIDIA's driver supports; 0 without one."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def visible_gpus() -> list[str]:
    """The UUIDs of the GPUs that CUDA shows this process. Their numbers would not do: SLURM calls each task's 0."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for index in range(count.value):
        if cuda.cuDeviceGet(ctypes.byref(device), index) or cuda.cuDeviceGetUuid_v2(uuid, device):
            return []
        found.append(uuid.raw.hex())
    return found


def attached_tpu() -> str | None:
    """The generation of the TPU chips on this machine's bus."""
    for device in _PCI.glob("*"):
        with contextlib.suppress(OSError):
            vendor, model, subsystem = (
                (device / name).read_text().strip() for name in ("vendor", "device", "subsystem_device")
            )
            if vendor == _GOOGLE and model in _TPU_DEVICES:
                return "v2" if (model, subsystem) == ("0x0027", _TPU_V2_SUBSYSTEM) else _TPU_DEVICES[model]
    return None


def require_tpu(name: str | None) -> None:
    """A TPU is driven from its own machines. From any other, the error has the command that starts them."""
    if attached_tpu():
        return
    if name in (None, "local", "colab"):
        raise InputError("There is no TPU on this machine. Run the command on a TPU VM, or set device=cpu.")
    program = os.path.basename(sys.argv[0])
    start = ["gpt-mesh"] if program in ("gpt-mesh", "__main__.py") else ["python", sys.argv[0]]
    raise InputError(
        f'tpu: this machine is not one of "{name}". Install gpt-mesh on its workers, and start them with:\n'
        + on_workers(shlex.quote(str(name)), [*start, *sys.argv[1:]])
    )


def on_workers(quoted_name: str, words: list[str]) -> str:
    """The command that runs another on each of a TPU's machines."""
    return f"gcloud compute tpus tpu-vm ssh {quoted_name} --worker=all --command {shlex.quote(shlex.join(words))}"


def tpu_generation(text: str) -> str | None:
    """From an accelerator type such as `v5litepod-8`, or PJRT's name for a chip, such as `TPU v5 lite`."""
    text = re.sub(r"v([56]) ?lite(pod)?", r"v\1e", text.lower())
    found = re.search(r"\b(v[234]|v5[ep]|v6e|tpu7x)\b", re.sub(r"tpu v5\b", "v5p", text))
    return found[1] if found else None
