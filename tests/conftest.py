import atexit
import dataclasses
import gc
import importlib
import os
import shutil
import tempfile

import pytest

# Tests expect virtual CPU devices on any machine. Only the test of `check` on real GPUs gets those back.
os.environ.setdefault("GPT_MESH_TEST_GPUS", os.environ.get("CUDA_VISIBLE_DEVICES", "all"))
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
# PyTorch's threads spin, which on a busy machine costs minutes.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")  # Test models are too small to share out.
# Tests compile hundreds of tiny kernels and run each a few times.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)
if "TF_XLA_FLAGS" not in os.environ:  # Otherwise each virtual device compiles each kernel for itself.
    kernels = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, kernels, ignore_errors=True)
    os.environ["TF_XLA_FLAGS"] = f"--tf_xla_persistent_cache_directory={kernels}"
os.environ["JAX_PLATFORMS"] = "cpu"  # Or it would look for a TPU.


def pytest_collectstart():
    """Before any test touches TensorFlow, which fixes the number of virtual devices. xdist's controller skips it."""
    importlib.import_module("gpt_mesh.mesh.shim")


def pytest_collection_finish():
    gc.freeze()  # Or each collection would visit all of PyTorch, JAX and TensorFlow.


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Each test starts as a new user does."""
    monkeypatch.setattr("gpt_mesh.plugins._registered", {})
    monkeypatch.setattr("gpt_mesh.console._said", set())
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPT_MESH_CACHE", str(tmp_path.with_name(tmp_path.name + "-cache")))


@pytest.fixture(scope="session")
def one_device(tmp_path_factory):
    from support import OneDevice

    return OneDevice(tmp_path_factory.mktemp("one-device"))


@pytest.fixture
def compiled_kernels(monkeypatch):
    """Treats a test's small tensors as a real model's are treated."""
    from gpt_mesh.mesh import jit
    from gpt_mesh.ops.attention import blockwise

    monkeypatch.setattr(jit, "PLAIN_ELEMENTS", 0)
    blockwise._traced_once.cache_clear()
    yield
    blockwise._traced_once.cache_clear()


@pytest.fixture
def wholes(compiled_kernels, monkeypatch):
    """For each program that draws, whether it was compiled whole. The processor has 32 MiB of cache."""
    from gpt_mesh.host import runtime
    from gpt_mesh.sampling import compiling

    seen, decide = [], compiling.compiles_whole
    monkeypatch.setattr(runtime, "has_amx", lambda: False)
    monkeypatch.setattr(runtime, "last_level_cache", lambda: 32 << 20)
    monkeypatch.setattr(compiling, "compiles_whole", lambda *args: seen.append(decide(*args)) or seen[-1])
    return seen


@pytest.fixture
def small_tiles(monkeypatch):
    """Once called, a small model's head leaves out the tokens that do not count, as a real model's does."""

    def start():
        monkeypatch.setattr("gpt_mesh.ops.loss._TILE_LOGITS", 1)
        monkeypatch.setattr("gpt_mesh.ops.loss._ALIGNED_ROWS", 7)

    return start


@pytest.fixture
def as_gpus(monkeypatch):
    """Once called, runs take `device=xla-cpu`, with the operations of GPUs that have no cuDNN."""
    from gpt_mesh.mesh import hardware
    from gpt_mesh.mesh.jit import Gpu
    from gpt_mesh.mesh.shim import tf

    def worst_memory(shape, dtype):
        return tf.fill(shape, tf.constant(float("nan") if dtype.is_floating else -1, dtype))

    def find_devices(settings, folder):
        devices = hardware.find_devices(dataclasses.replace(settings, device="xla-cpu"), folder)
        return dataclasses.replace(devices, gpu=Gpu(frozenset({7})))

    def start():
        monkeypatch.setattr("gpt_mesh.planning.machine.find_devices", find_devices)
        monkeypatch.setattr("gpt_mesh.planning.estimate.gpu_of", lambda *_: Gpu(frozenset({7})))
        # So that a small model joins its projections, and has several buckets and chunks.
        monkeypatch.setattr("gpt_mesh.ops.linear.FEW_ROWS", 8)
        monkeypatch.setattr("gpt_mesh.placement.buckets.LEAST_BUCKET_ELEMENTS", 4096)
        monkeypatch.setattr("gpt_mesh.ops.loss._GPU_CHUNK_LOGITS", 8192)
        monkeypatch.setattr("gpt_mesh.ops.loss._GPU_TILE", 8)
        monkeypatch.setattr("gpt_mesh.mesh.stacks.uninitialized", worst_memory)

    return start
