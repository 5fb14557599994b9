import pytest

from gpt_mesh.mesh import jit


@pytest.fixture(autouse=True)
def kernels_as_this_cpu_runs_them():
    """Some tests call kernels without a mesh, which is what usually chooses the form."""
    with jit.targeting(jit.JitMode.KERNELS):
        yield
