"""The layouts to choose from, given the devices and whatever the config fixes."""

import itertools
import math
from collections.abc import Iterator

from gpt_mesh.config import Config
from gpt_mesh.config.layout import (
    Layout,
    Rules,
    find_clash,
    find_misfit,
    fixed_sizes,
    parse_mesh_shape,
    parse_rules,
)

# What one axis can be used for. Each group is split together, so that its matmuls need one sum between them.
_ROLES = (
    ("batch",),
    ("batch", "experts"),
    ("heads", "intermediate_expanded", "expert_hidden", "vocab"),
    ("intermediate_expanded", "expert_hidden", "vocab"),
    ("sequence",),
    ("embd",),
    ("layers",),
    ("layers", "vocab"),
    (),
)


def candidates(config: Config, devices: int) -> list[Layout]:
    """One layout if the config gives both strings; if its mesh does not match the devices, the nearest that does."""
    axes, rules = parse_mesh_shape(config.mesh.mesh_shape), parse_rules(config.mesh.layout)
    sizes = fixed_sizes(config.model)
    if axes is not None and rules is not None:
        return [_refitted(Layout(axes, rules), devices, sizes)]
    if rules is not None:
        names = list(dict.fromkeys(axis for _, axis in rules)) or ["x"]
        found = [Layout(mesh, rules) for mesh in _meshes(names, devices)]
        legal = [layout for layout in found if not find_misfit(layout, sizes)]
        return legal or [_refitted(found[0], devices, sizes)]
    # Stages need one loop over like layers.
    if config.tuning.freeze or config.mesh.scan_layers is False or config.model.declaration.companion:
        del sizes["layers"]
    if axes is not None and Layout(axes).size == devices:
        found = [
            Layout(axes, rules) for rules in _assignments([axis for axis, size in axes if size > 1], sizes)
        ]
    else:
        meshes = [
            tuple(axis for axis in mesh if axis[1] > 1) or mesh[:1] for mesh in _meshes(["x", "y"], devices)
        ]
        found = [
            Layout(mesh, rules)
            for mesh in dict.fromkeys(meshes)
            if mesh[0][0] == "x"
            for rules in _assignments([axis for axis, size in mesh if size > 1], sizes)
            if len(mesh) == 1 or {("batch", "x"), ("layers", "x")}.intersection(rules)
        ]
    legal = [layout for layout in found if not find_clash(layout.rules) and not find_misfit(layout, sizes)]
    working = {layout: layout.count({axis for _, axis in layout.rules}) for layout in legal}
    return [layout for layout in legal if working[layout] == max(working.values())]


def _meshes(names: list[str], devices: int) -> Iterator[tuple[tuple[str, int], ...]]:
    """Every way to give these axes sizes whose product is `devices`, the first axis largest first."""
    if len(names) == 1:
        yield ((names[0], devices),)
        return
    for size in range(devices, 0, -1):
        if devices % size == 0:
            yield from (((names[0], size), *rest) for rest in _meshes(names[1:], devices // size))


def _assignments(axes: list[str], sizes: dict[str, int]) -> Iterator[Rules]:
    roles_here = [role for role in _ROLES if "layers" in sizes or "layers" not in role]
    present = [tuple(name for name in role if name in (*sizes, "batch", "vocab")) for role in roles_here]
    for roles in itertools.product(dict.fromkeys(present), repeat=len(axes)):
        rules = tuple((dimension, axis) for axis, role in zip(axes, roles, strict=True) for dimension in role)
        if len(dict(rules)) == len(rules):
            yield rules


def _refitted(layout: Layout, devices: int, sizes: dict[str, int]) -> Layout:
    """Keeps the axes that split the model as near their size as can be; the batch's axis takes the difference."""
    if layout.size == devices and not find_misfit(layout, sizes):
        return layout
    given, rules = dict(layout.axes), layout.rules
    batch_axis = dict(rules).get("batch")
    if batch_axis is None:
        batch_axis = next(name for name in (f"data{'_' * n}" for n in itertools.count()) if name not in given)
        rules = (*rules, ("batch", batch_axis))
    elif any(axis == batch_axis and name in sizes for name, axis in rules):
        rules = tuple(rule for rule in rules if rule[1] != batch_axis or rule[0] == "batch")
    found = [Layout(mesh, rules) for mesh in _meshes(list(dict.fromkeys([*given, batch_axis])), devices)]

    def distance(candidate: Layout) -> float:
        # Splitting the model further than asked costs traffic that the user did not choose.
        ratios = [math.log(size / given[axis]) for axis, size in candidate.axes if axis != batch_axis]
        return round(sum(100 * ratio if ratio > 0 else -ratio for ratio in ratios), 6)

    best = min((candidate for candidate in found if not find_misfit(candidate, sizes)), key=distance)
    if batch_axis not in given and best.parts("batch") == 1:
        return Layout(best.axes[:-1], layout.rules)
    return best
