"""Hardware by name. The rates are makers' peaks: they rank layouts, and predict speed only roughly."""

import re
from dataclasses import dataclass, replace

from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.errors import InputError, suggest
from gpt_mesh.host.accelerators import tpu_generation

GIB = 1 << 30
# Assumed between hosts, in bytes a second: 100 Gb/s for each GPU that has NVLink, and otherwise 10 Gb/s a host.
_NVLINK, _NETWORK, _ETHERNET = 100e9, 12.5e9, 1.25e9


@dataclass(frozen=True)
class Hardware:
    name: str
    kind: str
    memory: float | None  # Bytes a device; None where unknown.
    flops: float  # A second, in `precision`.
    bandwidth: float  # Bytes a second to its own memory.
    link: float  # Bytes a second to other devices.
    precision: str = "bfloat16"
    count: int = 1
    latency: float = 2e-5  # Seconds a collective.
    topology: str | None = None  # As the TPU compiler names it.
    capability: tuple[int, ...] | None = None  # An NVIDIA GPU's.
    per_host: int = 8

    def link_along(self, layout: Layout, axes: Axes) -> float:
        """The bytes a second that a device can send along these axes, which is less where they join hosts."""
        hosts = {number // self.per_host for number in layout.groups(axes)[0]}
        if self.kind == "TPU" or len(hosts) == 1:  # A pod's own links join its hosts.
            return self.link
        return min(self.link, _NETWORK if self.link >= _NVLINK else _ETHERNET / self.per_host)


_GPUS = {
    gpu.name: gpu
    for gpu in [
        Hardware("t4", "GPU", 15 * GIB, 65e12, 320e9, 12e9, "float16", capability=(7, 5)),
        Hardware("v100", "GPU", 16 * GIB, 125e12, 900e9, 120e9, "float16", capability=(7, 0)),
        Hardware("v100-32gb", "GPU", 32 * GIB, 125e12, 900e9, 120e9, "float16", capability=(7, 0)),
        Hardware("l4", "GPU", 22 * GIB, 121e12, 300e9, 24e9, capability=(8, 9)),
        Hardware("rtx3090", "GPU", 24 * GIB, 71e12, 936e9, 24e9, capability=(8, 6)),
        Hardware("rtx4090", "GPU", 24 * GIB, 165e12, 1008e9, 24e9, capability=(8, 9)),
        Hardware("rtx5090", "GPU", 31 * GIB, 209e12, 1792e9, 48e9, capability=(12, 0)),
        Hardware("a100-40gb", "GPU", 40 * GIB, 312e12, 1555e9, 240e9, capability=(8, 0)),
        Hardware("a100-80gb", "GPU", 80 * GIB, 312e12, 2039e9, 240e9, capability=(8, 0)),
        Hardware("h100", "GPU", 79 * GIB, 989e12, 3350e9, 360e9, capability=(9, 0)),
        Hardware("h200", "GPU", 140 * GIB, 989e12, 4800e9, 360e9, capability=(9, 0)),
        Hardware("b200", "GPU", 178 * GIB, 2250e12, 7700e9, 720e9, capability=(10, 0)),
    ]
}
_GPUS["a100"] = _GPUS["a100-40gb"]

# One device of each generation, and how many of the cores in a slice's name make one.
_TPUS = {
    "v2": (Hardware("v2", "TPU", 8 * GIB, 22e12, 350e9, 60e9), 1),
    "v3": (Hardware("v3", "TPU", 16 * GIB, 61e12, 450e9, 80e9), 1),
    "v4": (Hardware("v4", "TPU", 32 * GIB, 275e12, 1200e9, 100e9), 2),
    "v5e": (Hardware("v5e", "TPU", 16 * GIB, 197e12, 819e9, 90e9), 1),
    "v5p": (Hardware("v5p", "TPU", 95 * GIB, 459e12, 2765e9, 180e9), 2),
    "v6e": (Hardware("v6e", "TPU", 32 * GIB, 918e12, 1640e9, 180e9), 1),
    "tpu7x": (Hardware("tpu7x", "TPU", 94 * GIB, 1153e12, 3690e9, 300e9), 1),  # Half a chip.
}


def named_hardware(name: str) -> Hardware:
    """`h100`, `8xa100-80gb`, a TPU slice such as `v5e-256`, or a count and a size such as `4x24gb`."""
    text = name.lower().replace(" ", "").replace("v5litepod", "v5e")
    if (match := re.fullmatch(r"(v\d\w?|tpu7x)-([1-9]\d{0,4})", text)) and match[1] in _TPUS:
        device, cores = _TPUS[match[1]]
        count = max(1, int(match[2]) // cores)
        chips = max(1, count // 2) if match[1] in ("v2", "v3", "tpu7x") else count
        rank = 3 if match[1] in ("v4", "v5p", "tpu7x") else 2
        return replace(device, name=text, count=count, topology=f"{match[1]}:{_grid(chips, rank)}")
    match = re.fullmatch(r"(?:([1-9]\d{0,4})x)?(.*)", text, re.DOTALL)
    assert match
    count, model = int(match[1] or 1), match[2]
    if size := re.fullmatch(r"(\d{1,6}(?:\.\d+)?)gi?b", model):
        return replace(_GPUS["a100"], name=text, count=count, memory=float(size[1]) * GIB)
    if model not in _GPUS:
        raise InputError(
            f'--hardware: "{name}" is not known. {suggest(model, [*_GPUS, "v3-8", "v4-32", "v5e-256", "v6e-8"])} '
            "A count and a size, such as 4x24gb, works too."
        )
    return replace(_GPUS[model], name=text, count=count)


def found_hardware(
    kind: str,
    count: int,
    memory: int | None,
    description: str,
    precision: str,
    cores: float,
    capability: tuple[int, ...] | None,
) -> Hardware:
    """The devices of this run. `cores` is one CPU device's share."""
    if kind.endswith("CPU"):
        flops = cores * (300e9 if precision == "bfloat16" else 150e9)
        return Hardware(
            description, kind, memory, flops, cores * 12e9, cores * 2e9, precision, count, 1e-4 / cores
        )
    if kind == "TPU":
        like = _TPUS[tpu_generation(description) or "v5e"][0]
        return replace(like, name=description, count=count, memory=memory or like.memory)
    text = description.lower().replace(" ", "")
    like = next((gpu for name, gpu in _GPUS.items() if name in text), _GPUS["l4"])
    return replace(
        like,
        name=description,
        kind=kind,
        count=count,
        memory=memory,
        precision=precision,
        capability=capability,
    )


def _grid(chips: int, rank: int) -> str:
    """The squarest arrangement of a slice's chips."""
    sides = [1] * rank
    while chips > 1:
        factor = next(n for n in range(2, chips + 1) if chips % n == 0)
        shortest = (
            sides.index(min(sides[:2])) if min(sides[:2]) < 2 else rank - 1 - sides[::-1].index(min(sides))
        )
        sides[shortest], chips = sides[shortest] * factor, chips // factor
    return "x".join(map(str, sides))
