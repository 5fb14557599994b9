"""Launching programs on a TPU or a pod. One process drives all cores, as TensorFlow intends."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gpt_mesh.config import MeshSettings
from gpt_mesh.config.layout import Layout
from gpt_mesh.errors import InputError
from gpt_mesh.mesh.forms import Form
from gpt_mesh.mesh.programs import Devices, Function, Mesh, State, run_pure
from gpt_mesh.mesh.shim import tf
from gpt_mesh.mesh.variables import ShardedVariable, Sharding

# Each step's batch waits on the device until the call ends.
MAX_STEPS_PER_CALL = 100


@dataclass(frozen=True)
class TpuDevices(Devices):
    strategy: Any = None


def connect(settings: MeshSettings) -> TpuDevices:
    name = settings.tpu or "local"
    if name == "colab":  # Colab's TPUs are attached to the machine; its older ones had an address.
        address = os.environ.get("COLAB_TPU_ADDR")
        name = f"grpc://{address}" if address else "local"
    if name == "local" and not tf.config.list_physical_devices("TPU"):
        raise InputError(
            "TensorFlow finds no TPU on this machine. On a TPU VM, install tensorflow-tpu as docs/hardware.md "
            "describes; for a pod, pass --tpu NAME."
        )
    try:
        strategy = _strategy(name)
    except (ValueError, RuntimeError, ImportError, OSError, tf.errors.OpError) as error:
        raise InputError(f'tpu: cannot connect to "{name}": {error}') from None
    cores = dict(enumerate(strategy.extended.worker_devices))
    if settings.device_count not in (None, len(cores)):
        raise InputError(
            f"device_count: a TPU is used whole, and this one has {len(cores)} cores. Remove the key."
        )
    return TpuDevices("TPU", cores, len(cores), Form.WHOLE, None, f"{len(cores)} x TPU ({name})", strategy)


@functools.cache
def _strategy(name: str) -> Any:
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
    tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


class TpuMesh(Mesh):
    """The strategy numbers its replicas in the order of `worker_devices`, as `XlaReplicaId` does."""

    def __init__(self, devices: TpuDevices, layout: Layout, iterations: int) -> None:
        super().__init__(devices, layout)
        self.steps_per_call = min(iterations, MAX_STEPS_PER_CALL)
        self._strategy = devices.strategy

    def variable(self, sharding: Sharding) -> ShardedVariable:
        with self._strategy.scope():
            # ON_READ is the one kind of distributed variable whose replicas may hold different values.
            whole = tf.Variable(
                lambda: tf.zeros(sharding.slice_shape),
                trainable=False,
                synchronization=tf.VariableSynchronization.ON_READ,
            )
        return _Replicated(sharding, dict(enumerate(self._strategy.experimental_local_results(whole))), whole)

    def launcher(self, function: Function, state: State, layout: Layout, signature: Any) -> Callable:
        variables = {
            name: variable.whole for name, variable in state.items() if isinstance(variable, _Replicated)
        }
        replica = functools.partial(run_pure, function, layout, variables)
        run = tf.function(lambda inputs: self._strategy.run(replica, (inputs,)), autograph=False)

        def launch(inputs: Sequence[Any]) -> list[Any]:
            def mine(context: Any) -> Any:
                return tf.nest.map_structure(tf.convert_to_tensor, inputs[context.replica_id_in_sync_group])

            outputs = run(self._strategy.experimental_distribute_values_from_function(mine))
            return list(self._strategy.experimental_local_results(outputs))

        return launch


@dataclass(frozen=True, eq=False)
class _Replicated(ShardedVariable):
    whole: tf.Variable
