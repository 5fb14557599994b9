"""Tracing a function once and running it on every device of a mesh."""

import contextlib
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpt_mesh.config.layout import Layout
from gpt_mesh.console import note
from gpt_mesh.host import runtime
from gpt_mesh.mesh import jit, probe, traces
from gpt_mesh.mesh.collectives import RuntimeCollectives
from gpt_mesh.mesh.device import Device
from gpt_mesh.mesh.jit import Gpu, JitMode
from gpt_mesh.mesh.shim import abort_collectives, repeatable_names, tf, without_stack_traces
from gpt_mesh.mesh.variables import ShardedVariable, Sharding

# (device, the device's slices by name, its inputs) -> its outputs
Function = Callable[[Device, Mapping[str, Any], Any], Any]
State = Mapping[str, ShardedVariable]

MOST_PROGRAMS = 48


@dataclass(frozen=True)
class Devices:
    kind: str  # CPU, GPU, TPU, XLA-CPU, or a pluggable device's type.
    # This process's, by their number in the mesh. Under PJRT, each has the name of the host's CPU.
    names: dict[int, str]
    count: int  # Over all processes.
    jit_mode: JitMode
    memory: int | None = None  # Bytes that one device can use, where that is known.
    model: str = ""
    replicas: tuple[Any, ...] = ()  # PJRT's devices, of all processes.
    gpu: Gpu | None = None
    capability: tuple[int, ...] | None = None  # The lowest, of NVIDIA's GPUs.

    @property
    def description(self) -> str:
        where = f" in {self.processes} processes" if self.processes > 1 else ""
        return f"{self.count} x {self.kind} ({self.model}){where}"

    @property
    def is_cpu(self) -> bool:
        return self.kind.endswith("CPU")

    @property
    def is_chief(self) -> bool:
        return 0 in self.names

    @property
    def processes(self) -> int:
        return self.count // len(self.names)

    def note(self, message: str) -> None:
        """Prints it once, however many processes there are."""
        if self.is_chief:
            note(message)


class Ref:
    """Stands in for a variable, so that a program can be traced as a pure function."""

    def __init__(self, value: tf.Tensor) -> None:
        self._value = value
        self.assigned = False

    def read_value(self) -> tf.Tensor:
        return self._value

    def assign(self, value: tf.Tensor) -> None:
        self._value, self.assigned = value, True


_verified: set[tuple] = set()  # The collectives that have passed in this process, each with its devices.


class Mesh:
    """Devices with a layout, in TensorFlow's runtime."""

    def __init__(self, devices: Devices, layout: Layout) -> None:
        self.devices, self.layout = devices, layout
        self.local = list(devices.names)
        if devices.kind == "CPU" and devices.processes == 1:
            traces.release_kernels()
        self._threads = ThreadPoolExecutor(len(self.local), "device")
        # One thread launches queued calls, and another awaits them.
        self._launching, self._reading = ThreadPoolExecutor(1, "launch"), ThreadPoolExecutor(1, "read")
        self._tokens: dict[int, tf.Variable] = {}
        self._sum: dict[int, Program] = {}

    @property
    def has_queue(self) -> bool:
        """Whether calls run ahead of the host. A CPU would gain nothing, since it is the host."""
        return self.devices.kind != "CPU"

    def variable(self, sharding: Sharding) -> ShardedVariable:
        """A new variable, all zeros."""
        return ShardedVariable(
            sharding, {number: self._zeros(number, sharding.slice_spec) for number in self.local}
        )

    def unset_variable(self, sharding: Sharding) -> ShardedVariable:
        """A new variable that must be filled before it is read. On a CPU it takes no memory until then."""
        if self.devices.kind != "CPU":
            return self.variable(sharding)
        slices = {}
        for number, name in self.devices.names.items():
            with tf.device(name):
                untouched = tf.raw_ops.Empty(shape=sharding.slice_shape, dtype=sharding.dtype)
                slices[number] = tf.Variable(untouched, trainable=False)
        return ShardedVariable(sharding, slices)

    def program(self, function: Function, state: State, layout: Layout | None = None) -> "Program":
        """`layout` may leave out rules for dimensions that `state` does not have."""
        return Program(self, function, state, layout or self.layout)

    def targeted(self) -> contextlib.AbstractContextManager:
        """A graph that is built inside chooses its operations for this mesh's devices."""
        return jit.targeting(self.devices.jit_mode, self.devices.gpu)

    def queue(self, program: "Program", inputs: Sequence[Any]) -> "Future[tuple[np.ndarray, float]]":
        """Runs a call after those queued before. Gives the first device's output, and the time when it came."""

        def read(outputs: list[Any]) -> tuple[np.ndarray, float]:
            return outputs[0].numpy(), time.perf_counter()

        if not self.has_queue:
            return runtime.finished(read(program(inputs)))
        launched = self._launching.submit(program, inputs)
        # The output is requested at once, since a later request would also wait for the next call.
        return self._reading.submit(lambda: read(launched.result()))

    def verify_collectives(self, uses: Iterable[probe.Use], layout: Layout) -> None:
        """Sends known values through each new collective. All processes must call it, and all fail if one does."""
        place = type(self), self.devices.jit_mode, tuple(self.devices.names.items()), layout.axes
        if new := [use for use in uses if (place, use) not in _verified]:
            inputs = [probe.inputs(new, layout, number) for number in self.local]
            launch = self.launcher(probe.program(new), {}, layout, inputs[0])
            probe.judge(new, layout, dict(zip(self.local, launch(inputs), strict=True)))
            _verified.update((place, use) for use in new)

    def sum_over_processes(self, *values: float) -> list[float]:
        """Returns once every process has called it, so it is also a barrier."""
        if self.devices.processes == 1:
            return list(values)
        if len(values) not in self._sum:
            axes = self.layout.split_axes
            self._sum[len(values)] = self.program(lambda device, _, x: device.sum(x, axes), {})
        inputs = [np.array(values, np.float32) * (number == self.local[0]) for number in self.local]
        return self.queue(self._sum[len(values)], inputs).result()[0].tolist()

    def launcher(self, function: Function, state: State, layout: Layout, example: Any) -> Callable:
        """Traces `function`, and returns what runs it on a list of inputs like `example`, one for each local device."""
        signature, first = signature_of(example), self.local[0]
        self._tokens = self._tokens or {
            number: self._zeros(number, tf.TensorSpec([])) for number in self.local
        }
        slices = {number: {name: v.slices[number] for name, v in state.items()} for number in self.local}

        def traced(number: tf.Tensor, token: tf.Variable, variables: dict, inputs: Any) -> Any:
            with jit.targeting(self.devices.jit_mode):
                collectives = RuntimeCollectives(layout, number, token)
                return function(Device(layout, number, collectives), variables, inputs)

        with repeatable_names(function.__qualname__):
            shared = tf.function(traced, autograph=False).get_concrete_function(
                tf.TensorSpec([], tf.int32), self._tokens[first], slices[first], signature
            )

        def bind(number: int) -> Callable:
            # The variables are captured, since passing them as arguments costs milliseconds a call.
            def bound(inputs: Any) -> Any:
                # They get fixed names, since their serial numbers would change the key of a cached program.
                for index, variable in enumerate([self._tokens[number], *slices[number].values()]):
                    tf.compat.v1.get_default_graph().capture(variable.handle, f"variable_{index}")
                with tf.device(self.devices.names[number]):
                    return shared(tf.constant(number), self._tokens[number], slices[number], inputs)

            concrete = tf.function(bound, autograph=False).get_concrete_function(signature)

            def call(inputs: Any) -> Any:
                with tf.device(self.devices.names[number]):
                    return concrete(tf.nest.map_structure(tf.convert_to_tensor, inputs))

            return call

        with repeatable_names(function.__qualname__):
            calls = [bind(number) for number in self.local]
        return lambda inputs: self._launch(calls, inputs)

    def _launch(self, calls: list[Callable], inputs: Sequence[Any]) -> list[Any]:
        if len(calls) == 1:
            return [calls[0](inputs[0])]
        # One thread a device: called from inside one function, the devices deadlock.
        futures = [self._threads.submit(call, mine) for call, mine in zip(calls, inputs, strict=True)]
        for future in wait(futures, return_when=FIRST_EXCEPTION).done:
            if error := future.exception():
                abort_collectives("Another device failed.")
                raise error
        return [future.result() for future in futures]

    def _zeros(self, number: int, spec: tf.TensorSpec) -> tf.Variable:
        with tf.device(self.devices.names[number]):
            return tf.Variable(tf.zeros(spec.shape, spec.dtype), trainable=False)


class Program:
    """Takes and returns one structure of arrays for each local device, and is traced at its first call."""

    def __init__(self, mesh: Mesh, function: Function, state: State, layout: Layout) -> None:
        self._mesh, self._function, self._state, self._layout = mesh, function, state, layout
        self._launch: Callable | None = None

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        self._launch = self._launch or self._prepared(inputs[0])
        return self._launch(inputs)

    def _prepared(self, example: Any) -> Callable:
        uses: dict[probe.Use, None] = {}

        def recorded(device: Device, slices: Mapping[str, Any], inputs: Any) -> Any:
            collectives = probe.Recorder(device.collectives, uses)
            return self._function(replace(device, collectives=collectives), slices, inputs)

        recorded.__qualname__ = getattr(self._function, "__qualname__", type(self._function).__name__)
        with runtime.paused_collector(), without_stack_traces():
            launch = self._mesh.launcher(recorded, self._state, self._layout, example)
            self._mesh.verify_collectives(uses, self._layout)
        return launch


class Programs:
    """A program for each purpose and shape of inputs. Only the latest are kept, since each holds megabytes."""

    def __init__(self) -> None:
        self._programs: dict[Hashable, Program] = {}

    def run(self, purpose: Hashable, inputs: Sequence[Any], make: Callable[[], Program]) -> list[Any]:
        key = purpose, tuple(tuple(x.shape) for x in tf.nest.flatten(inputs[0]))
        program = self._programs[key] = self._programs.pop(key) if key in self._programs else make()
        if len(self._programs) > MOST_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program(inputs)


def signature_of(inputs: Any) -> Any:
    return tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs)
