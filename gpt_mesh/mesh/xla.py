"""A mesh whose programs TensorFlow lowers whole, and PJRT launches: on GPUs, TPUs and `xla-cpu`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt_mesh.config.layout import Layout
from gpt_mesh.host import compile_cache
from gpt_mesh.mesh import jit
from gpt_mesh.mesh.collectives import XlaCollectives
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import Gpu, JitMode
from gpt_mesh.mesh.programs import Function, Mesh, Ref, State, signature_of
from gpt_mesh.mesh.shim import repeatable_names, tf, xla_ops
from gpt_mesh.mesh.variables import ShardedVariable, Sharding


class Lowered(NamedTuple):
    """One replica's program. It takes the slices, then the flattened inputs; it gives the changed, then its outputs."""

    hlo: bytes
    changed: list[str]
    outputs: Any  # Their structure.
    aliases: dict[int, int]  # For each input that is overwritten, by which result.


def lower(
    function: Function,
    layout: Layout,
    state: Mapping[str, tf.TensorSpec],
    signature: Any,
    gpu: Gpu | None = None,
    spent: Sequence[int] = (),
) -> Lowered:
    """Nothing is allocated. The flattened inputs at `spent` may be overwritten by outputs of their shape."""
    traced: list[Any] = []

    def program(*arguments: tf.Tensor) -> list[tf.Tensor]:
        refs = {name: Ref(value) for name, value in zip(state, arguments, strict=False)}
        with jit.targeting(JitMode.WHOLE, gpu):
            number = xla_ops.xla_replica_id() if layout.size > 1 else tf.constant(0)
            inputs = tf.nest.pack_sequence_as(signature, arguments[len(state) :])
            outputs = function(Device(layout, number, XlaCollectives(layout)), refs, inputs)
        traced[:] = [name for name, ref in refs.items() if ref.assigned], signature_of(outputs)
        return [*(refs[name].read_value() for name in traced[0]), *tf.nest.flatten(outputs)]

    specs = [*state.values(), *tf.nest.flatten(signature)]
    with repeatable_names(getattr(function, "__qualname__", "")):
        compiled = tf.function(program, jit_compile=True, autograph=False)
        traced_for = compiled.experimental_get_compiler_ir(*specs)
        with tf.device("CPU:0"):
            hlo = traced_for(stage="hlo_serialized")
    changed, outputs = traced
    places = {name: index for index, name in enumerate(state)}
    aliases, free = {places[name]: index for index, name in enumerate(changed)}, list(spent)
    for index, spec in enumerate(tf.nest.flatten(outputs), len(changed)):
        if (taken := next((at for at in free if specs[len(state) + at] == spec), None)) is not None:
            free.remove(taken)
            aliases[len(state) + taken] = index
    return Lowered(hlo, changed, outputs, aliases)


def flags_of(gpu: Gpu | None, replicas: int) -> dict[str, Any]:
    """XLA's flags for a program."""
    if gpu is None:
        return {}
    return {
        "xla_gpu_enable_triton_gemm": False,  # cuBLAS can add biases and apply GELU.
        "xla_gpu_enable_latency_hiding_scheduler": replicas > 1,  # Collectives run beside matmuls.
        "xla_gpu_enable_analytical_sol_latency_estimator": False,  # It would hide most behind a small kernel.
        "xla_gpu_exclude_nondeterministic_ops": gpu.deterministic,
    }


class Buffer:
    """An array on one device. It stands in for a TensorFlow variable, or for a program's output."""

    device = "/job:localhost/replica:0/task:0/device:CPU:0"  # Where `read_value` puts its copy.

    def __init__(self, spec: tf.TensorSpec, place: Any, array: Any = None) -> None:
        """Without an `array` it is zeros, which take no memory until they are used."""
        self.shape, self.dtype, self.place, self.array = spec.shape, spec.dtype, place, array

    def assign(self, value: Any) -> None:
        from gpt_mesh.mesh import pjrt

        self.array = None  # Or the device would hold both.
        self.array = pjrt.put(np.asarray(value, self.dtype.as_numpy_dtype), self.place)

    def filled(self) -> Any:
        if self.array is None:
            self.assign(np.zeros(self.shape, self.dtype.as_numpy_dtype))
        return self.array

    def numpy(self) -> np.ndarray:
        from gpt_mesh.mesh import pjrt

        return pjrt.get(self.filled())

    def read_value(self) -> tf.Tensor:
        return tf.constant(self.numpy())


class XlaMesh(Mesh):
    """Variables are updated in place. So is an output that goes into another program, which uses it up."""

    def variable(self, sharding: Sharding) -> ShardedVariable:
        replicas = self.devices.replicas
        return ShardedVariable(sharding, {n: Buffer(sharding.slice_spec, replicas[n]) for n in self.local})

    def launcher(self, function: Function, state: State, layout: Layout, example: Any) -> Callable:
        from gpt_mesh.mesh import pjrt

        gpu, places = self.devices.gpu, [self.devices.replicas[number] for number in self.local]
        specs = {name: variable.sharding.slice_spec for name, variable in state.items()}
        spent = [index for index, x in enumerate(tf.nest.flatten(example)) if isinstance(x, Buffer)]
        lowered = lower(function, layout, specs, signature_of(example), gpu, spent)
        flags = flags_of(gpu, layout.size) | (compile_cache.tuning_flags() if gpu else {})
        run = pjrt.load(lowered.hlo, lowered.aliases, self.devices.replicas, flags)
        held = {name: list(variable.slices.values()) for name, variable in state.items()}
        output_specs = tf.nest.flatten(lowered.outputs)

        def on_device(x: Any, place: Any) -> Any:
            return x.filled() if isinstance(x, Buffer) else pjrt.put(np.asarray(x), place)

        def launch(inputs: Sequence[Any]) -> list[Any]:
            columns = [*held.values(), *zip(*map(tf.nest.flatten, inputs), strict=True)]
            results = run([list(map(on_device, column, places)) for column in columns])
            for name, arrays in zip(lowered.changed, results, strict=False):
                for buffer, array in zip(held[name], arrays, strict=True):
                    buffer.array = array
            outputs = list(zip(output_specs, results[len(lowered.changed) :], strict=True))
            return [
                tf.nest.pack_sequence_as(
                    lowered.outputs, [Buffer(spec, place, xs[n]) for spec, xs in outputs]
                )
                for n, place in enumerate(places)
            ]

        return launch
