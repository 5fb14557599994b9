"""The operations that read a parameter and that hand over its gradient."""

from gpt_mesh.mesh.shim import mtf, tf
from gpt_mesh.mesh.spmd import Slice
from gpt_mesh.ops.operation import DeviceContext, Operation
from gpt_mesh.ops.parameter import Parameter


class Weight(Operation):
    """An operation whose result can be made again from the stored parameters."""

    is_recent = False  # Made in the backward pass itself, so that keeping it costs one layer's weights.

    def reread(self) -> mtf.Tensor:
        raise NotImplementedError


class Read(Weight):
    def __init__(self, anchor: mtf.Tensor, parameter: Parameter, dtype: tf.DType) -> None:
        super().__init__([anchor], [(parameter.layer.dims, dtype)])
        self.parameter = parameter

    def reread(self) -> mtf.Tensor:
        return Read(self.inputs[0], self.parameter, self.outputs[0].dtype).outputs[0]

    def gradient(self, grad_ys: list[mtf.Tensor]) -> list[None]:
        if self.parameter.trains:
            AccumulateGrad(grad_ys[0], self.parameter)
        return [None]

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self)
        with run.in_order():
            lowering.set_tensor_lowering(
                self.outputs[0], Slice(run.weights.read(self.parameter, self.outputs[0].dtype))
            )


class AccumulateGrad(Operation):
    """Adds a gradient to its parameter's total. It is not summed over devices yet, so that they meet once a step."""

    def __init__(self, gradient: mtf.Tensor, parameter: Parameter) -> None:
        super().__init__([gradient], [])
        self.parameter = parameter

    def lower(self, lowering: mtf.Lowering) -> None:
        run: DeviceContext = lowering.mesh_impl(self)
        total = run.weights.accumulate_grad(self.parameter, *run.unsummed(lowering.tensors[self.inputs[0]]))
        run.previous = [*run.previous, total]


def for_backward(x: mtf.Tensor) -> mtf.Tensor:
    """`x`, or a fresh read of it where keeping it would undo its sharding or copy its stack."""
    made = x.operation
    rereads = isinstance(made, Weight) and x.mesh.options.reread_weights and not made.is_recent
    return made.reread() if rereads else x


def is_frozen(x: mtf.Tensor) -> bool:
    """Whether `x` is made of frozen parameters alone, so that its gradient would be thrown away."""
    if isinstance(x.operation, Read):
        return not x.operation.parameter.trains
    return isinstance(x.operation, Weight) and all(map(is_frozen, x.operation.inputs))


def as_stored(x: mtf.Tensor) -> mtf.Tensor:
    """A parameter without the cast that `x` has; any other tensor as it is."""
    read = x.operation
    if not isinstance(read, Read) or read.parameter.dtype == x.dtype:
        return x
    return Read(read.inputs[0], read.parameter, read.parameter.dtype).outputs[0]
