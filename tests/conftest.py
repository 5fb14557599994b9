import os

import pytest

# Tests compile hundreds of tiny kernels and run each a few times.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
)

# Before any test touches TensorFlow, which fixes the number of virtual devices.
import gpt_mesh.mesh.shim  # noqa: F401


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    """Each test starts as a new user does."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPT_MESH_CACHE", str(tmp_path.with_name(tmp_path.name + "-cache")))
