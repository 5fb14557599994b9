"""Choosing the layout and the micro-batch."""

import functools
from dataclasses import dataclass, replace

from gpt_mesh.config import Config
from gpt_mesh.config.layout import Layout, parse_mesh_shape, parse_rules
from gpt_mesh.planning.cores import ENOUGH_TOKENS, concurrent_micro_batches
from gpt_mesh.planning.estimate import Estimate, estimate, training_graph
from gpt_mesh.planning.hardware import Hardware
from gpt_mesh.planning.layouts import candidates
from gpt_mesh.planning.storage import precision_of
from gpt_mesh.step.graph import Batching, TrainingGraph

_ENOUGH_ON_ACCELERATORS = 65536  # Past this many tokens a micro-batch is no faster, only larger.
_FINER_FOR_GROUPS = 8
_MOST_TRIED = 4
# Where the batch allows, a pipeline gets enough micro-batches to idle a ninth of the time.
_BUSY_PER_IDLE_TICK = 8
# From this size of the residual stream, a CPU recomputes norms and activations: it saves memory, and matmuls dominate.
SELECTIVE_RECOMPUTE_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Plan:
    graph: TrainingGraph
    hardware: Hardware
    estimate: Estimate

    @classmethod
    def of(cls, config: Config, hardware: Hardware, layout: Layout, batching: Batching) -> "Plan":
        graph = training_graph(config, layout, batching, precision_of(config, hardware), hardware)
        return cls(graph, hardware, estimate(graph, hardware))

    @property
    def config(self) -> Config:
        return self.graph.config

    @property
    def layout(self) -> Layout:
        return self.graph.storage.layout

    @property
    def batching(self) -> Batching:
        return self.graph.batching

    @property
    def precision(self) -> str:
        return self.graph.precision

    @property
    def fits(self) -> bool:
        return self.hardware.memory is None or self.estimate.memory <= self.hardware.memory


def make_plan(config: Config, hardware: Hardware) -> Plan:
    """The fastest of the allowed layouts that fits, or failing that, the smallest."""
    layouts = candidates(config, hardware.count)
    if len(layouts) > 1:
        layouts = _ranked(config, hardware, layouts)
    plans = []
    for layout in layouts:
        plans.append(_batched(config, hardware, layout))
        if plans[-1].fits:
            return plans[-1]
    if config.run.init_from and "recompute_grad" not in config.given:
        return make_plan(config.replace(recompute_grad=True), hardware)  # It changes no number.
    return min(plans, key=lambda plan: plan.estimate.memory)


def choose_layout(config: Config, hardware: Hardware) -> Layout:
    """For a model that is not trained, and so needs a plan only to choose between layouts."""
    layouts = candidates(config, hardware.count)
    return layouts[0] if len(layouts) == 1 else make_plan(config, hardware).layout


def refit_note(config: Config, layout: Layout) -> str | None:
    axes = parse_mesh_shape(config.mesh.mesh_shape)
    if axes is None or Layout(axes).size == layout.size:
        return None
    return (
        f"mesh_shape {config.mesh.mesh_shape} has {Layout(axes).size} devices and this run {layout.size}: "
        f"refitted to {layout.mesh_shape} with layout {str(layout) or 'none'}. The batch and the numbers stay the same."
    )


def _ranked(config: Config, hardware: Hardware, layouts: list[Layout]) -> list[Layout]:
    """The few fastest layouts, then the few smallest. Costs are extrapolated from one and two layers in each stage."""
    model = config.model

    @functools.cache
    def shallow(n_layer: int) -> Config:
        return config.replace(
            n_layer=n_layer,
            attention_types=["delta"] if model.is_recurrent else None,
            freeze=None,
            lora_targets=None,
            moe_layers=list(range(n_layer)) if model.moe_layers else None,
        )

    costs = {}
    for layout in layouts:
        stages = layout.parts("layers")
        batching = Batching.of(layout.share(config.rows), _most_rows(config, hardware, layout))
        one, two = (Plan.of(shallow(n * stages), hardware, layout, batching).estimate for n in (1, 2))
        pairs = (one.seconds, two.seconds), (one.weights + one.optimizer, two.weights + two.optimizer)
        costs[layout] = [first + (second - first) * (model.n_layer / stages - 1) for first, second in pairs]
    possible = [layout for layout in layouts if hardware.memory is None or costs[layout][1] < hardware.memory]
    fastest = sorted(possible, key=lambda layout: costs[layout][0])[:_MOST_TRIED]
    return list(dict.fromkeys([*fastest, *sorted(layouts, key=lambda layout: costs[layout][::-1])[:2]]))


def _most_rows(config: Config, hardware: Hardware, layout: Layout) -> int | None:
    """The largest micro-batch to consider; None for a device's whole share."""
    if config.mesh.tokens_per_mb_per_replica:
        return max(1, config.mesh.tokens_per_mb_per_replica // config.model.n_ctx)
    if not _accumulates_freely(config, hardware, layout):
        return None
    tokens = ENOUGH_TOKENS if hardware.kind == "CPU" else _ENOUGH_ON_ACCELERATORS
    # Groups leave the last micro-batch half empty, so theirs are small.
    most = max(
        1, tokens // (_FINER_FOR_GROUPS if config.model.declaration.has_groups else 1) // config.model.n_ctx
    )
    if (stages := layout.parts("layers")) > 1:
        return max(1, min(most, layout.share(config.rows) // (_BUSY_PER_IDLE_TICK * (stages - 1))))
    axes, rules = parse_mesh_shape(config.mesh.mesh_shape), parse_rules(config.mesh.layout)
    # Without a memory limit to go by, a device takes no more than on the mesh that the config was written for.
    if axes and rules and (hardware.kind == "CPU" or hardware.memory is None):
        most = min(most, Layout(axes, rules).share(config.rows))
    return most


def _accumulates_freely(config: Config, hardware: Hardware, layout: Layout) -> bool:
    """Whether the config leaves the micro-batch to us: by init_from, stages, a batch in tokens or a refitted mesh."""
    axes = parse_mesh_shape(config.mesh.mesh_shape)
    is_refitted = axes is not None and Layout(axes).size != hardware.count
    is_free = (
        is_refitted
        or bool(config.run.train_batch_tokens or config.run.init_from or config.model.declaration.has_groups)
        or layout.parts("layers") > 1
    )
    return is_free and not config.mesh.tokens_per_mb_per_replica


def _batched(config: Config, hardware: Hardware, layout: Layout) -> Plan:
    most = _most_rows(config, hardware, layout)
    parts = concurrent_micro_batches(config) if hardware.kind == "CPU" and layout.size == 1 else 1
    while True:
        batching = Batching.of(layout.share(config.rows), most)
        if parts > 1:
            batching = Batching(config.batch_size // parts, parts, concurrent=True)
        if hardware.kind == "CPU" and not config.mesh.recompute_grad:
            rows = batching.size if batching.concurrent else batching.micro_batch
            residual = rows * config.model.n_ctx * config.model.n_embd
            batching = replace(batching, selective_recompute=residual >= SELECTIVE_RECOMPUTE_ELEMENTS)
        plan = Plan.of(config, hardware, layout, batching)
        if batching.concurrent and not plan.fits:
            parts = 1
            continue
        if plan.fits or batching.micro_batch == 1 or not _accumulates_freely(config, hardware, layout):
            return plan
        cost = plan.estimate
        fixed = cost.weights + cost.gradients + cost.optimizer
        share = ((hardware.memory or 0) - fixed) / (cost.memory - fixed)
        most = max(1, min(batching.micro_batch - 1, int(batching.micro_batch * share)))
