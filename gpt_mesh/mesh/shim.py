"""Mesh TensorFlow on today's TensorFlow, and every private TensorFlow import."""

import collections
import contextlib
import ctypes
import functools
import itertools
import sys
import threading
import types
import zlib
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from gpt_mesh.host import runtime

runtime.tensorflow()

import tensorflow as tf  # noqa: E402
import tensorflow.compat.v1 as tf1  # noqa: E402
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla_ops  # noqa: E402
from tensorflow.compiler.xla import xla_data_pb2  # noqa: E402
from tensorflow.core.framework import tensor_pb2  # noqa: E402
from tensorflow.python.eager import context  # noqa: E402
from tensorflow.python.framework import ops as private_ops  # noqa: E402

# Mesh TensorFlow needs two names at import that TensorFlow has since moved.
if not hasattr(tf1, "estimator"):
    tf1.estimator = types.SimpleNamespace(
        CheckpointSaverListener=tf1.train.CheckpointSaverListener, SessionRunHook=tf1.train.SessionRunHook
    )
if not hasattr(private_ops, "register_tensor_conversion_function"):
    private_ops.register_tensor_conversion_function = tf.register_tensor_conversion_function

with runtime.importing():
    import mesh_tensorflow as mtf

__all__ = ["mtf", "tf", "xla_ops"]

# The number of virtual devices freezes at TensorFlow's first use, which may be the user's own
# `tf.data` code. Idle ones cost nothing, so a pool is set aside now for any later mesh.
VIRTUAL_CPUS = 16


def reserve_virtual_cpus(count: int) -> None:
    """Has no effect once TensorFlow has started."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or []) < count:
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * count)


with runtime.muted_stderr():
    reserve_virtual_cpus(VIRTUAL_CPUS)
    with contextlib.suppress(RuntimeError):  # Raised if the user's own code has started TensorFlow.
        # They are PJRT's, and TensorFlow would take all their memory.
        tf.config.set_visible_devices([], "GPU")


def join_cluster(addresses: list[str], rank: int, meeting_seconds: int, silence_seconds: int) -> Any:
    """Connects the processes for as long as the result is kept. The strategy itself runs nothing."""
    context.context().configure_coordination_service(
        service_type="standalone",
        service_leader="/job:worker/replica:0/task:0",
        cluster_register_timeout_in_ms=1000 * meeting_seconds,
        heartbeat_timeout_in_ms=1000 * silence_seconds,
    )
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": addresses}), task_type="worker", task_id=rank, rpc_layer="grpc"
    )
    if sys.platform == "linux":
        context.pywrap_tfe.TFE_EnableCollectiveOps = _start_server
    return tf.distribute.MultiWorkerMirroredStrategy(resolver)


def _start_server(capsule: Any, definition: bytes) -> None:
    """As TensorFlow's own binding, which stops all other threads until the hosts have met. `listening` needs one."""
    library, pointer = ctypes.CDLL("libtensorflow_cc.so.2"), ctypes.c_void_p
    unwrap = ctypes.PYFUNCTYPE(pointer, ctypes.py_object, pointer)(("PyCapsule_GetPointer", ctypes.pythonapi))
    library.TF_NewStatus.restype, library.TF_Message.restype = pointer, ctypes.c_char_p
    status, size = pointer(library.TF_NewStatus()), ctypes.c_size_t(len(definition))
    library.TFE_EnableCollectiveOps(pointer(unwrap(capsule, b"TFE_Context")), definition, size, status)
    if code := library.TF_GetCode(status):
        raise tf1.errors.exception_type_from_error_code(code)(None, None, library.TF_Message(status).decode())


def abort_collectives(reason: str) -> None:
    """Wakes the devices that wait for one that has failed."""
    context.context().abort_collective_ops(tf.errors.ABORTED, reason)


_traced: collections.Counter[int] = collections.Counter()


@contextlib.contextmanager
def repeatable_names(program: str) -> Iterator[None]:
    """Numbers the functions that are traced inside by their program, whatever else the process has done.

    Their names are part of the key under which a compiled program is cached.
    """
    slot = zlib.crc32(program.encode()) % 1000 + 1
    _traced[slot] += 1
    usual, private_ops.uid = private_ops.uid, itertools.count(slot * 10**15 + _traced[slot] * 10**8).__next__
    try:
        yield
    finally:
        private_ops.uid = usual


@contextlib.contextmanager
def without_stack_traces() -> Iterator[None]:
    """Ops that are made inside do not record their Python stack, which XLA copies and never frees."""
    usual = private_ops._create_c_op
    private_ops._create_c_op = functools.partial(usual, extract_traceback=False)
    try:
        yield
    finally:
        private_ops._create_c_op = usual


# TensorFlow's `Hash64` of the mangled name of the C++ type `DeviceCompiler<LocalExecutable, LocalClient>`.
_COMPILER_TYPE = 0x6B406BD7CBE180FF


def drop_compiled_kernels(devices: Iterable[str]) -> int:
    """Frees what XLA has compiled for CPU devices, and returns how many had any. Nothing may be running on them.

    TensorFlow never evicts from that cache. It is a resource, though, which the next kernel makes again.
    """
    dropped = 0
    for device in devices:
        with contextlib.suppress(tf.errors.OpError), tf.device(device):
            handle, full_name = (
                tensor_pb2.TensorProto(dtype=tf.resource.as_datatype_enum),
                tf.zeros([]).device,
            )
            handle.resource_handle_val.add(
                device=full_name, container="localhost", name="xla_device_compiler", hash_code=_COMPILER_TYPE
            )
            resource = tf.io.parse_tensor(handle.SerializeToString(), tf.resource)
            tf.raw_ops.DestroyResourceOp(resource=resource, ignore_lookup_error=False)
            dropped += 1
    return dropped


def is_only_busy_thread() -> bool:
    """Whether no other thread could be running a kernel: each is a pool's worker that waits for work."""
    pool = sys.modules[ThreadPoolExecutor.__module__].__file__
    return all(
        thread == threading.get_ident()
        or (frame.f_code.co_filename, frame.f_code.co_name) == (pool, "_worker")
        for thread, frame in sys._current_frames().items()
    )


def drop_eager_kernels() -> None:
    """TensorFlow keeps one for each shape of variable that it has ever made."""
    context.context().clear_kernel_cache()


def is_compiling() -> bool:
    """Whether the function that is being traced is one that XLA compiles whole."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def widening_matmul(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """`a` transposed times `b`, in float32 whatever their type. Only for XLA."""
    numbers = xla_data_pb2.DotDimensionNumbers(lhs_contracting_dimensions=[0], rhs_contracting_dimensions=[0])
    # TensorFlow's switch for TF32 does not reach this op.
    exactness = (
        xla_data_pb2.PrecisionConfig.HIGHEST
        if a.dtype == tf.float32
        else xla_data_pb2.PrecisionConfig.DEFAULT
    )
    precision = xla_data_pb2.PrecisionConfig(operand_precision=[exactness] * 2)
    return xla_ops.xla_dot_v2(a, b, numbers.SerializeToString(), precision.SerializeToString(), tf.float32)


def stablehlo_type(shape: Iterable[int], dtype: tf.DType) -> str:
    element = {tf.float32: "f32", tf.bfloat16: "bf16", tf.float16: "f16", tf.int32: "i32"}[dtype]
    return f"tensor<{'x'.join(map(str, [*shape, element]))}>"


def call_stablehlo(text: str, operands: Sequence[tf.Tensor], results: Sequence[tf.TensorSpec]) -> Any:
    """Applies a StableHLO module, which reaches the XLA operations that TensorFlow has no op for."""
    from tensorflow.compiler.mlir.stablehlo import stablehlo

    module = stablehlo.serialize_portable_artifact_str(text, stablehlo.get_minimum_version())
    return xla_ops.xla_call_module(
        list(operands),
        version=9,
        module=module,
        Sout=[result.shape for result in results],
        Tout=[result.dtype for result in results],
        platforms=["CPU"],
        disabled_checks=["platform"],
    )


def uninitialized(shape: Sequence[int], dtype: tf.DType) -> tf.Tensor:
    """Memory that no kernel has written. Only XLA's back end for GPUs has this."""
    return xla_ops.xla_custom_call([], "AllocateBuffer", "", dtype, shape)
