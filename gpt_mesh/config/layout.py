"""A mesh of devices, the dimensions that it splits, and the rules for which splits are legal."""

import itertools
import math
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gpt_mesh.config import limits
from gpt_mesh.config.model import ModelSettings
from gpt_mesh.errors import InputError, suggest

# An axis can split only one dimension of a tensor, so these decide which dimensions may share one.
TENSORS = {
    "the attention weights": ("embd", "heads", "features_per_head"),
    "the MLP's weights": ("embd", "intermediate_expanded"),
    "the token embedding": ("vocab", "embd"),
    "the position embedding": ("embed_sequence", "embd"),
    "the residual stream": ("batch", "sequence", "embd"),
    "the queries": ("batch", "sequence", "heads", "features_per_head"),
    "the keys": ("batch", "memory_length", "heads", "features_per_head"),
    "the attention scores": ("batch", "heads", "sequence", "memory_length"),
    "the MLP's activations": ("batch", "sequence", "intermediate_expanded"),
    "the logits": ("batch", "sequence", "vocab"),
    "the experts' weights": ("experts", "embd", "expert_hidden"),
    "the experts' activations": ("batch", "sequence", "expert_hidden"),
}
# A loop over layers stacks their tensors. The embeddings and the head lie outside it.
TENSORS |= {
    f"the stack of {name}": ("layers", *dimensions)
    for name, dimensions in TENSORS.items()
    if not {"vocab", "embed_sequence"}.intersection(dimensions)
}
DIMENSIONS = tuple(dict.fromkeys(itertools.chain(*TENSORS.values())))

Axes = tuple[str, ...]
Rules = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Layout:
    """Devices are numbered through the axes in order, the last axis fastest."""

    axes: tuple[tuple[str, int], ...] = (("x", 1),)
    rules: Rules = ()

    @property
    def size(self) -> int:
        return math.prod(size for _, size in self.axes)

    @property
    def mesh_shape(self) -> str:
        return ",".join(f"{axis}:{size}" for axis, size in self.axes)

    def __str__(self) -> str:
        return ",".join(f"{dimension}:{axis}" for dimension, axis in self.rules)

    @property
    def split_axes(self) -> Axes:
        """Those with more than one device."""
        return tuple(axis for axis, size in self.axes if size > 1)

    def axes_of(self, *dimensions: str) -> Axes:
        """The axes, in mesh order, that really split any of these dimensions."""
        named = {axis for dimension, axis in self.rules if dimension in dimensions}
        return tuple(axis for axis, size in self.axes if axis in named and size > 1)

    def count(self, axes: Iterable[str]) -> int:
        sizes = dict(self.axes)
        return math.prod(sizes[axis] for axis in axes)

    def share(self, batch_size: int) -> int:
        """The rows of a batch that each device takes. Padding fills what the last ones lack."""
        return -(-batch_size // self.parts("batch"))

    def parts(self, dimension: str) -> int:
        return self.count(self.axes_of(dimension))

    def index(self, device: int, axes: Axes) -> int:
        """Which of the `count(axes)` parts a device holds. `device` may be a tensor."""
        index = 0
        names = [axis for axis, _ in self.axes]
        for axis in axes:
            stride = self.count(names[names.index(axis) + 1 :])
            index = index * self.count([axis]) + device // stride % self.count([axis])
        return index

    def groups(self, axes: Axes) -> list[list[int]]:
        """The sets of devices that differ only along `axes`."""
        others = tuple(axis for axis, _ in self.axes if axis not in axes)
        groups: list[list[int]] = [[] for _ in range(self.count(others))]
        for device in range(self.size):
            groups[self.index(device, others)].append(device)
        return groups

    def without(self, *dimensions: str) -> "Layout":
        return Layout(self.axes, tuple(rule for rule in self.rules if rule[0] not in dimensions))


def _pairs(key: str, text: str, example: str) -> list[tuple[str, str]]:
    pairs: dict[str, str] = {}
    for item in filter(None, re.split(r"[,;\s]+", re.sub(r"\s*:\s*", ":", text))):
        match = re.fullmatch(r"([A-Za-z_]\w*):(\w+)", item, re.ASCII)
        if not match:
            raise InputError(f'{key}: cannot read "{item}". Write it like "{example}", or "auto".')
        if match[1] in pairs:
            raise InputError(f'{key}: "{match[1]}" is given twice. Keep one.')
        pairs[match[1]] = match[2]
    return list(pairs.items())


def parse_mesh_shape(text: str) -> tuple[tuple[str, int], ...] | None:
    """The axes and their sizes; None for `auto`."""
    if text == "auto":
        return None
    pairs = _pairs("mesh_shape", text, "x:4,y:2")
    for axis, size in pairs:
        if not size.isdigit() or len(size) > 5 or int(size) < 1:
            raise InputError(
                f'mesh_shape: the size of "{axis}" must be a whole number from 1 to 99999, not "{size}".'
            )
    if len(pairs) > 6:
        raise InputError(f"mesh_shape: has {len(pairs)} axes; use at most 6.")
    if math.prod(int(size) for _, size in pairs) > limits.DEVICES:
        raise InputError(f"mesh_shape: has over {limits.DEVICES:,} devices. Use smaller sizes, or auto.")
    return tuple((axis, int(size)) for axis, size in pairs) or Layout().axes


def parse_rules(text: str) -> Rules | None:
    """The (dimension, axis) pairs; None for `auto`."""
    if text == "auto":
        return None
    rules = tuple(_pairs("layout", text, "batch:x,heads:y"))
    for dimension, _ in rules:
        if dimension not in DIMENSIONS:
            raise InputError(f'layout: no dimension is named "{dimension}". {suggest(dimension, DIMENSIONS)}')
    if clash := find_clash(rules):
        raise InputError(clash)
    return rules


def find_clash(rules: Rules) -> str | None:
    for (first, axis), (second, other_axis) in itertools.combinations(rules, 2):
        for tensor, dimensions in TENSORS.items():
            if axis == other_axis and first in dimensions and second in dimensions:
                return (
                    f'layout: "{first}" and "{second}" are both split over "{axis}", but both are dimensions '
                    f"of {tensor} [{', '.join(dimensions)}]. Give them different axes, or drop one."
                )
    return None


def fixed_sizes(model: ModelSettings) -> dict[str, int]:
    """The sizes that an axis must divide. `batch` and `vocab` are absent because they are padded."""
    experts = {"experts": model.experts.moe_num_experts, "expert_hidden": model.expert_size}
    return {
        "layers": 1 if model.share_parameters else repeats_of(model.layer_types),
        "sequence": model.n_ctx,
        "memory_length": model.n_ctx,
        "embed_sequence": model.positions,
        "embd": model.n_embd,
        "heads": math.gcd(model.kv_heads, model.delta.heads),
        "features_per_head": model.features_per_head,
        "intermediate_expanded": model.inner_size,
        **(experts if model.moe_layers else {}),
    }


def repeats_of(kinds: Sequence[Hashable]) -> int:
    """The most equal parts that the layers fall into."""
    size = len(kinds)
    return next(size // n for n in range(1, size + 1) if size % n == 0 and kinds[n:] == kinds[: size - n])


def find_misfit(layout: Layout, sizes: Mapping[str, int]) -> str | None:
    """Why these axes cannot split a model of these sizes, if they cannot."""
    axes = dict(layout.axes)
    for dimension, axis in layout.rules:
        if axis not in axes:
            return f'layout: mesh_shape "{layout.mesh_shape}" has no axis "{axis}". {suggest(axis, axes)}'
        if dimension in sizes and sizes[dimension] % axes[axis]:
            common = math.gcd(
                *(sizes[name] for name, other in layout.rules if other == axis and name in sizes)
            )
            working = [str(size) for size in range(1, min(common, 4096) + 1) if common % size == 0]
            unit = " (counted in like groups, each with weights of its own)" * (dimension == "layers")
            return (
                f'layout: "{dimension}" has size {sizes[dimension]}{unit}, which "{axis}:{axes[axis]}" '
                f'does not divide. Sizes of "{axis}" that would work: {", ".join(working)}.'
            )
    return None
