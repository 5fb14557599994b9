"""All that we use of JAX: PJRT, which is XLA's own runtime. No TensorFlow is imported.

Little of this is a stable interface, so pyproject.toml allows only the versions that have been tried.
"""

import contextlib
import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.backend import get_compile_options
from jax.extend.mlir import hlo_to_stablehlo, ir
from jax.interpreters.mlir import make_ir_context
from jaxlib import _jax, xla_client

from gpt_mesh.host import compile_cache, runtime
from gpt_mesh.mesh import cluster, faults, relay

_NEVER = 10**6  # Seconds. XLA aborts a process that misses another, so `relay` watches instead.
_joined: list[Any] = []  # The client of the processes' common store, once they have met.
_compilations = itertools.count()


def cpus(count: int, peers: cluster.Cluster | None) -> list[Any]:
    """In a client of our own, so that JAX's settings stay the user's."""
    return _in_order(_cpu_client(count, peers).devices())


@functools.cache
def _cpu_client(count: int, peers: cluster.Cluster | None) -> Any:
    if peers is None:
        return xla_client.make_cpu_client(num_devices=count)
    store = _join(peers)
    runtime.mute_cpp_stdout()  # Gloo would announce each connection there, amid the results.
    return xla_client.make_cpu_client(
        distributed_client=store,
        node_id=peers.rank,
        num_nodes=len(peers.addresses),
        collectives=_jax.make_gloo_tcp_collectives(store, hostname=peers.own_ip),
        num_devices=count,
    )


@functools.cache
def accelerators(platform: str, peers: cluster.Cluster | None = None, own: range | None = None) -> list[Any]:
    """Those of all processes. Raises `RuntimeError` if the plug-in does not start."""
    from jax._src.distributed import global_state as state

    if not (peers and own):
        return _in_order(jax.devices(platform))
    jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))
    state.client, state.process_id, state.num_processes = _join(peers), peers.rank, len(peers.addresses)
    try:
        return _in_order(jax.devices(platform))
    finally:
        state.client = None  # Or JAX would wait for the others when this process ends.


def absent(platform: str, topology: str, **description: str) -> list[Any]:
    """Devices that can only be compiled for."""
    from jax.experimental.topologies import get_topology_desc

    jax.devices()  # Loads the plug-ins.
    if description:
        return get_topology_desc("gpu", platform, topology=topology, **description).devices
    return get_topology_desc(topology, platform).devices


def is_local(device: Any) -> bool:
    return device.process_index == device.client.process_index()


def _in_order(devices: Sequence[Any]) -> list[Any]:
    return sorted(devices, key=lambda device: (device.process_index, device.id))


def _join(peers: cluster.Cluster) -> Any:
    waits = {"heartbeat_timeout": _NEVER}

    def serve(address: str) -> None:
        count, seconds = len(peers.addresses), cluster.MEETING_SECONDS
        _keep(_jax.get_distributed_runtime_service(address, count, cluster_register_timeout=seconds, **waits))

    address = relay.connect(peers, serve)
    store = _jax.get_distributed_runtime_client(address, peers.rank, shutdown_on_destruction=False, **waits)
    with _plain_errors():
        _keep(store).connect()
    _joined.append(store)
    return store


def _keep(value: Any) -> Any:
    """Even while Python ends, since XLA takes the end of its service for a fault."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with relay.waiting():
            yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        raise faults.of_xla(error) from error


def put(value: np.ndarray, device: Any) -> Any:
    with _plain_errors():
        return jax.device_put(value, device, may_alias=False)


def get(array: Any) -> np.ndarray:
    # Through another handle, since JAX keeps each array's copy on the host for as long as the array.
    with _plain_errors():
        return np.array(jax.make_array_from_single_device_arrays(array.shape, array.sharding, [array]))


def arguments_of(
    hlo: bytes, aliases: Mapping[int, int], devices: Sequence[Any], flags: Mapping[str, Any]
) -> tuple[Any, Any, Any]:
    """What a client compiles: one replica for each device. `aliases` gives the output that overwrites an input."""
    with make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(hlo_to_stablehlo(hlo))
        entry, int32 = ir.SymbolTable(module.operation)["main"], ir.IntegerType.get_signless(32)
        marks = [
            {"tf.aliasing_output": ir.IntegerAttr.get(int32, aliases[index])} if index in aliases else {}
            for index in range(len(entry.arguments))
        ]
        entry.arg_attrs = ir.ArrayAttr.get(list(map(ir.DictAttr.get, marks)))
    # A flag that the user has set wins.
    ours = {
        name: value for name, value in flags.items() if f"--{name}" not in os.environ.get("XLA_FLAGS", "")
    }
    assignment = np.array([[device.id] for device in devices])
    options = get_compile_options(len(devices), 1, assignment, env_options_overrides=ours)
    return module, xla_client.DeviceList(tuple(devices)), options


def load(
    hlo: bytes, aliases: Mapping[int, int], devices: Sequence[Any], flags: Mapping[str, Any]
) -> Callable[[Sequence[Sequence[Any]]], list[list[Any]]]:
    """Compiles a program, unless it is cached. The result takes each input's local arrays, and gives each output's."""
    client, (module, *placement) = devices[0].client, arguments_of(hlo, aliases, devices, flags)
    kinds = [(device.id, device.device_kind) for device in devices]
    entry = compile_cache.CachedProgram(str(module), kinds, flags, jax.__version__, client.platform_version)
    with _plain_errors():
        # Processes tune their kernels together, so all compile or none does.
        if _in_all_processes((stored := entry.read()) is not None, client):
            executable = client.deserialize_executable(stored, *placement)
        else:
            executable = client.compile_and_load(module, *placement)
            entry.write(executable.serialize)
    # Replicas have values of their own. To JAX they are copies, and it never compares them.
    spread = jax.NamedSharding(jax.sharding.Mesh(devices, "replica"), jax.P())

    failures: list[Exception] = []

    def run(columns: Sequence[Sequence[Any]]) -> list[list[Any]]:
        with _plain_errors():
            arrays = [
                jax.make_array_from_single_device_arrays(each[0].shape, spread, each) for each in columns
            ]
            if not failures:  # A launch that failed may still hold a lock, for which the next would wait.
                try:
                    return executable.execute_sharded(arrays).disassemble_into_single_device_arrays()
                except Exception as error:  # C++'s exceptions come as various of Python's.
                    failures.append(error)
            raise faults.of_xla(failures[0]) from failures[0]

    return run


def _in_all_processes(is_true: bool, client: Any) -> bool:
    if not _joined:
        return is_true
    (store,), name = _joined, f"gpt-mesh/{next(_compilations)}"
    store.key_value_set(f"{name}/{client.process_index()}", str(is_true))
    ranks = {device.process_index for device in client.devices()}
    return all(store.blocking_key_value_get(f"{name}/{rank}", 1000 * _NEVER) == "True" for rank in ranks)


def profiler() -> Any:
    """It records from now until its `stop` or `stop_and_export`."""
    from jaxlib import _profiler

    return _profiler.ProfilerSession()
