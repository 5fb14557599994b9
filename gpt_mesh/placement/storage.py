"""Where each parameter is stored, which `shard_state` separates from where it is used."""

from dataclasses import dataclass

from gpt_mesh import ops
from gpt_mesh.config.layout import Axes, Layout
from gpt_mesh.mesh.variables import Sharding


@dataclass(frozen=True)
class Storage:
    layout: Layout
    shard_state: str = "none"
    scan_layers: bool = False  # Layers that repeat have their parameters in stacks, and run in a loop.
    tuning: ops.Tuning = ops.Tuning()

    @property
    def batch_axes(self) -> Axes:
        return self.layout.axes_of("batch")

    def graph(self, n_vocab: int, selective_recompute: bool = False) -> ops.Graph:
        """An empty graph whose `vocab` is padded for this layout, and if it is large, for matmul tiles."""
        multiple = self.layout.parts("vocab") * (64 if n_vocab >= 4096 else 1)
        rereads = (
            self.scan_layers
            or bool(self.tuning.bits)
            or (self.shard_state == "all" and bool(self.batch_axes))
        )
        options = ops.GraphOptions(
            self.scan_layers, rereads, selective_recompute, self.layout.parts("layers")
        )
        return ops.Graph({"vocab": multiple}, options, self.tuning, self.layout)

    def compute(self, parameter: ops.Parameter) -> Sharding:
        axes = tuple(self.layout.axes_of(dim.name) for dim in parameter.dims)
        return Sharding(
            self.layout,
            parameter.shape,
            tuple(dim.size for dim in parameter.dims),
            axes,
            parameter.layers,
            parameter.dtype,
        )

    def optimizer(self, parameter: ops.Parameter) -> Sharding:
        """Also that of the summed gradient."""
        along = self.along(parameter)
        return (
            self.compute(parameter)
            if along is None
            else self.compute(parameter).split_further(self.batch_axes, along)
        )

    def weights(self, parameter: ops.Parameter) -> Sharding:
        return self.optimizer(parameter) if self.shard_state == "all" else self.compute(parameter)

    def along(self, parameter: ops.Parameter) -> int | None:
        """The dimension that the batch's axis splits, if any. Vectors are too small to be worth a collective."""
        sharding = self.compute(parameter)
        if (
            self.shard_state == "none"
            or not parameter.is_matrix
            or not set(self.batch_axes) - set(sharding.all_axes)
        ):
            return None
        parts = self.layout.count(self.batch_axes)
        sizes = enumerate(sharding.layer.slice_shape, 1 if parameter.layers else 0)
        return next((along for along, size in sizes if size % parts == 0), None)

    def is_gathered(self, parameter: ops.Parameter) -> bool:
        """Whether each use has to gather the weights first."""
        return self.shard_state == "all" and self.along(parameter) is not None

    def deferred_axes(self, parameter: ops.Parameter) -> Axes:
        """The axes over which the gradient is summed once, after the last micro-batch."""
        held = self.weights(parameter).all_axes
        return tuple(axis for axis in self.layout.axes_of("batch", "sequence") if axis not in held)
