"""One device's memory, traffic and time, from a walk over the very graph that training would run."""

import contextlib
from collections import defaultdict
from dataclasses import dataclass

from gpt_mesh.config import Config
from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.config.objective import PROMPTS
from gpt_mesh.mesh.jit import Gpu, JitMode, current_gpu, current_mode, targeting
from gpt_mesh.mesh.shim import mtf
from gpt_mesh.ops.join import Rearrangement
from gpt_mesh.ops.linear import LookupGradient
from gpt_mesh.ops.operation import Cost, Operation, PassThrough, slice_bytes, slice_size, sum_traffic
from gpt_mesh.ops.rename import Rename
from gpt_mesh.ops.scan import LayerLoop, grouped
from gpt_mesh.ops.weights import AccumulateGrad, Read
from gpt_mesh.placement import Storage
from gpt_mesh.planning.hardware import Hardware
from gpt_mesh.planning.storage import storage_of
from gpt_mesh.step.graph import Batching, TrainingGraph
from gpt_mesh.step.pipeline import in_flight, shares_ends

MIB = 1 << 20


@dataclass(frozen=True)
class Estimate:
    """Bytes are for one device. Gradients reuse the room of activations, which count only beyond that."""

    parameters: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    runtime: int
    traffic: int  # Bytes that a device sends in a step.
    flops: float  # Of a device in a step.
    seconds: float
    idle: float  # The share of them in which a stage waits for the pipeline to fill or drain.

    @property
    def memory(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.runtime


def training_graph(
    config: Config, layout: Layout, batching: Batching, precision: str, hardware: Hardware
) -> TrainingGraph:
    with _targeting(hardware, config):
        return TrainingGraph(config, storage_of(config, layout, hardware), batching, precision)


def estimate(training: TrainingGraph, hardware: Hardware) -> Estimate:
    storage, batching, precision = training.storage, training.batching, training.precision
    layout, parameters = storage.layout, training.trained.values()
    stages = layout.parts("layers")
    with _targeting(hardware, training.config):
        operations = training.graph.needed(training.outputs)
        accumulates = stages > 1 or (batching.count > 1 and not batching.concurrent)
        walk = _Walk(storage, operations, accumulates, in_flight(stages, batching.count))
        if beside := training.beside:
            walk.add(_Walk(beside.storage, beside.graph.needed(list(beside.outputs.values())), False, 1))

    held = training.weights | training.companion_weights, training.slots
    weights, slots = (sum(x.slice_bytes for x in part.values()) for part in held)
    updated = sum(4 * storage.optimizer(p).slice_size for p in parameters)
    summed = sum(
        sum_traffic(4 * storage.weights(p).slice_size, layout.count(storage.deferred_axes(p)))
        for p in parameters
    )

    transient = max(walk.peak * (batching.count if batching.concurrent else 1), _cache_of_rollouts(training))
    # TensorFlow's runtime reaches a neighbour only by gathering from all.
    exchanged: float = walk.handed_on * (stages - 1 if hardware.kind == "CPU" else stages > 1)
    if shares_ends(layout):
        exchanged += sum_traffic(walk.handed_on, stages)
    else:
        summed += sum_traffic(
            sum(4 * storage.weights(p).slice_size for p in parameters if not p.layers), stages
        )
    traffic, flops = (walk.traffic + exchanged) * batching.count + summed, walk.flops * batching.count
    matmul_rate = hardware.flops / (2 if precision == "float32" != hardware.precision else 1)
    # Within a micro-batch the batch's axis carries something only if it also splits the weights.
    quiet = ("layers",) if storage.shard_state == "all" else ("layers", "batch")
    busy = layout.axes_of(*(name for name, _ in layout.rules if name not in quiet))
    micro_batch = (
        walk.flops / matmul_rate
        + walk.touched / hardware.bandwidth
        + walk.traffic / hardware.link_along(layout, busy)
        + exchanged / hardware.link_along(layout, layout.axes_of("layers"))
        + (walk.collectives + 2 * (stages > 1)) * hardware.latency
    )
    update = (3 * updated + 2 * slots) / hardware.bandwidth
    update += summed / hardware.link_along(layout, layout.axes_of("batch", "sequence"))
    seconds = micro_batch * (batching.count + stages - 1) + update
    return Estimate(
        parameters=sum(p.count for p in training.parameters.values()),
        weights=weights,
        gradients=walk.gradients,
        optimizer=slots,
        activations=transient - walk.gradients,
        runtime=_runtime(hardware, len(operations), weights + slots, transient),
        traffic=round(traffic),
        flops=flops,
        seconds=seconds,
        idle=micro_batch * (stages - 1) / seconds,
    )


def _cache_of_rollouts(training: TrainingGraph) -> int:
    """Its bytes. It is gone before the step begins, and for a moment is there twice as it changes its size."""
    config, layout, model = training.config, training.storage.layout, training.config.model
    if model.declaration.records != PROMPTS:
        return 0
    rows = layout.share(min(config.rows, config.run.predict_batch_size))
    per_token = (
        2
        * model.n_layer
        * model.kv_heads
        * model.features_per_head
        // layout.count(layout.axes_of("heads", "layers"))
    )
    return round(1.5 * rows * model.n_ctx * per_token * (4 if training.precision == "float32" else 2))


def gpu_of(hardware: Hardware, config: Config) -> Gpu | None:
    generations = frozenset({(hardware.capability or (0, 0))[0]})
    return Gpu(generations, config.mesh.deterministic) if hardware.kind == "GPU" else None


def _targeting(hardware: Hardware, config: Config) -> contextlib.AbstractContextManager:
    return targeting(JitMode.KERNELS if hardware.kind == "CPU" else JitMode.WHOLE, gpu_of(hardware, config))


def _runtime(hardware: Hardware, operations: int, state: int, transient: int) -> int:
    """TensorFlow itself, the compiled program, and what the allocator loses between buffers."""
    if hardware.kind.endswith("CPU"):
        return round(1040 * MIB / hardware.count + operations * 0.1 * MIB + 0.25 * state + 0.15 * transient)
    if hardware.kind == "GPU":
        return round(400 * MIB + 0.03 * transient)
    return 1280 * MIB


class _Walk:
    """Follows the operations in the order in which they run, holding each result until its last use."""

    def __init__(
        self, storage: Storage, operations: list[mtf.Operation], accumulates: bool, in_flight: int
    ) -> None:
        self._storage, self._layout = storage, storage.layout
        self.flops = self.touched = self.traffic = self.collectives = 0.0
        self._passes = 1  # How often the operation at hand runs.
        self.peak = 0  # Of activations and gradients together.
        self._unsummed: dict[mtf.Tensor, Axes] = {}
        self._gradients: dict[str, int] = {}
        if accumulates:
            accumulated = (op.parameter for op in operations if isinstance(op, AccumulateGrad))
            self._gradients = {p.name: 4 * storage.weights(p).slice_size for p in accumulated}

        loops = [item for item in grouped(operations, []) if isinstance(item, LayerLoop)]
        passes = {op: loop.count(self._layout) for loop in loops for op in loop.body}
        self.handed_on = sum(slice_bytes(self._layout, loop.exit.outputs[0]) for loop in loops)
        buffers: dict[mtf.Tensor, mtf.Tensor] = {}
        last_use: dict[mtf.Tensor, int] = {}
        first_reads: dict[tuple, mtf.Operation] = {}
        for index, op in enumerate(operations):
            sources = op.inputs[-len(op.outputs) :] if self._is_view(op) else op.outputs
            if (
                isinstance(op, Read)
                and current_mode() is JitMode.WHOLE
                and not storage.is_gathered(op.parameter)
                and op not in passes
            ):
                # XLA casts a weight once, and keeps the result for the recomputation.
                sources = first_reads.setdefault((op.parameter, op.outputs[0].dtype), op).outputs
            buffers |= {y: buffers.get(source, source) for y, source in zip(op.outputs, sources, strict=True)}
            last_use |= {buffers[x]: index for x in op.inputs + op.outputs}
        # A loop holds what it takes from outside until it ends, and what it saves once for each pass.
        for loop in loops:
            end = operations.index(loop.exit)
            last_use |= {buffers[x]: max(end, last_use[buffers[x]]) for x in loop.captured}
        copies = {buffers[y]: loop.count(self._layout) * in_flight for loop in loops for y in loop.saved}
        if current_gpu():  # It copies what a loop saves into a stack, and out again.
            self.touched += (
                4 * sum(slice_bytes(self._layout, y) for y in copies) * max(passes.values(), default=0)
            )
        if in_flight > 1:  # Other micro-batches' activations are there all the time.
            last_use |= dict.fromkeys(copies, len(operations))
        freed_at = defaultdict(list)
        for x, index in last_use.items():
            freed_at[index].append(x)
        sizes: dict[mtf.Tensor, int] = {}
        live = 0
        for index, op in enumerate(operations):
            sizes |= {y: self._bytes(op, y) * copies.get(y, 1) for y in op.outputs if buffers[y] is y}
            live += sum(sizes[y] for y in op.outputs if buffers[y] is y)
            self._passes = passes.get(op, 1)
            workspace = self._count(op)
            self.peak = max(self.peak, round(live + workspace) + self.gradients)
            live -= sum(sizes[x] for x in freed_at[index])

    def add(self, earlier: "_Walk") -> None:
        """Counts a graph that runs before this one."""
        for name in "flops", "touched", "traffic", "collectives":
            setattr(self, name, getattr(self, name) + getattr(earlier, name))
        self.peak = max(self.peak, earlier.peak + self.gradients)

    @property
    def gradients(self) -> int:
        return sum(self._gradients.values())

    def _is_view(self, op: mtf.Operation) -> bool:
        return isinstance(op, PassThrough) or (isinstance(op, Rename) and not op.moves_data(self._layout))

    def _bytes(self, op: mtf.Operation, y: mtf.Tensor) -> int:
        if (
            isinstance(op, Read)
            and y.dtype == op.parameter.dtype
            and not self._storage.is_gathered(op.parameter)
        ):
            return 0  # The variable itself.
        return slice_bytes(self._layout, op.inputs[0] if isinstance(op, LookupGradient) else y)

    def _count(self, op: mtf.Operation) -> float:
        """Adds up the operation's work, and returns the bytes that it needs while it runs."""
        layout, storage = self._layout, self._storage
        pending = [self._unsummed.get(x, ()) for x in op.inputs]
        if isinstance(op, Read | AccumulateGrad):
            size = storage.compute(op.parameter.layer).slice_size * (op.outputs or op.inputs)[0].dtype.size
            if storage.is_gathered(op.parameter):
                self._send(sum_traffic(size, layout.count(storage.batch_axes)) / 2)
            if isinstance(op, AccumulateGrad):
                self._accumulate(op)
            return 0
        # Partial sums pass through a sum of gradients, and through whatever only moves elements.
        if not isinstance(op, Operation) or isinstance(op, Rearrangement) or self._is_view(op):
            if len(set(pending)) == 1:
                self._unsummed |= dict.fromkeys(op.outputs, pending[0])
                return 0
            cost = Cost()
        else:
            cost = op.cost(layout)
            self._unsummed |= {y: op.summed_over(layout, y) for y in op.outputs}
        staging = 0
        for x in op.inputs:
            if axes := self._unsummed.pop(x, ()):
                # NCCL sums a float32 copy.
                staging += 4 * slice_size(layout, x.shape.dims) * bool(current_gpu())
                self._send(sum_traffic(slice_bytes(layout, x), layout.count(axes)))
        self.flops += self._passes * cost.flops
        self.touched += self._passes * (
            cost.touched + sum(slice_bytes(layout, x) for x in op.inputs + op.outputs)
        )
        self.traffic += self._passes * cost.traffic
        self.collectives += self._passes * cost.collectives
        return cost.workspace + staging

    def _accumulate(self, op: AccumulateGrad) -> None:
        """Counts a gradient's memory. A parameter's only one keeps its type; a sum of several is float32."""
        name, stored = op.parameter.name, self._storage.weights(op.parameter).slice_size
        self.touched += 8 * stored * (name in self._gradients)
        self._gradients[name] = stored * (4 if name in self._gradients else op.inputs[0].dtype.size)

    def _send(self, size: float) -> None:
        self.traffic += self._passes * size
        self.collectives += self._passes
