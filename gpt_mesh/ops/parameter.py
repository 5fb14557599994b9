"""A model's parameters, and where a lowered graph finds them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from gpt_mesh.config.layout import Axes
from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.variables import names_in

# A quantized matrix is three parameters: its codes under its own name, and these below it.
BLOCK_SCALES, INPUT_SCALES = SCALES = "/block_scales", "/input_scales"


@dataclass(frozen=True)
class Packing:
    """How a matrix is quantized, in blocks along one dimension. Only the last two depend on the layout."""

    bits: int
    shape: tuple[int, ...]  # Of the matrix itself, in one layer.
    along: int
    per_word: int  # Codes in an int32.
    per_scale: int  # Codes for each stored scale. It is less than a block where slices would cut through one.


@dataclass(frozen=True)
class Parameter:
    name: str
    dims: tuple[mtf.Dimension, ...]
    shape: tuple[int, ...]  # The sizes of `dims` without padding.
    mean: float
    std: float
    row_dims: int  # How many of a layer's dimensions index the matrix's rows; 0 for gains and biases.
    layers: tuple[str, ...] = ()  # For a stack, the layers whose parameters lie along its first dimension.
    trains: bool = True
    dtype: tf.DType = tf.float32  # As it is stored.
    packing: Packing | None = None

    @property
    def count(self) -> int:
        """How many of the model's parameters it stands for."""
        if not self.packing:
            return math.prod(self.shape)
        return math.prod(self.packing.shape) * len(self.names) * (not self.name.endswith(SCALES))

    @property
    def is_matrix(self) -> bool:
        return self.row_dims > 0

    @property
    def layer(self) -> "Parameter":
        """One layer's part of a stack; otherwise itself."""
        return replace(self, dims=self.dims[1:], shape=self.shape[1:], layers=()) if self.layers else self

    @property
    def names(self) -> list[str]:
        """What checkpoints call it: one name for each layer of a stack."""
        return names_in(self.name, self.layers)


@dataclass(frozen=True)
class Tuning:
    """Which parameters train, by their names in checkpoints. The default is all of them, with no adapters."""

    frozen: frozenset[str] = frozenset()
    frozen_dtype: tf.DType = tf.float32  # How frozen matrices are stored.
    adapted: frozenset[str] = frozenset()  # The projections of a layer that have a LoRA adapter.
    rank: int = 0
    scale: float = 0.0
    token_ids: tuple[int, ...] = ()  # The tokens whose rows of a frozen table train, ascending.
    bits: int | None = None  # Of the layers' frozen projections and experts, if they are quantized.

    def frozen_in(self, layer: str) -> frozenset[str]:
        return frozenset(name.removeprefix(layer) for name in self.frozen if name.startswith(layer))


class Weights(Protocol):
    """Gives a lowered graph its parameters, and collects their gradients."""

    gradients: dict[str, tf.Tensor]  # The totals so far.

    def slice_shape(self, parameter: Parameter) -> list[int]:
        """Of what this device stores, which is also that of its total."""

    def read(self, parameter: Parameter, dtype: tf.DType) -> tf.Tensor: ...

    def accumulate_grad(
        self, parameter: Parameter, gradient: Any, unsummed: Axes
    ) -> tf.Tensor | tf.Operation:
        """Returns what the next operation waits for."""

    def set_grad(self, parameter: Parameter, total: tf.Tensor) -> tf.Tensor | tf.Operation:
        """The same, for a total to which one more use of the parameter has been added already."""

    def after_gradients(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        """The same values, which XLA may use only once it has finished the gradients accumulated so far."""

    def for_layer(self, index: tf.Tensor, gradients: Mapping[str, tf.Tensor]) -> "Weights":
        """For one pass of a loop over layers: it reads that row of each stack, and starts from these totals."""
