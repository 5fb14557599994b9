import pytest

from gpt_mesh.mesh import forms, hardware


@pytest.fixture(autouse=True)
def kernels_as_this_cpu_runs_them():
    """Some tests call kernels without a mesh, which is what usually chooses the form."""
    with forms.tracing(forms.Form.KERNELS if hardware.has_cpu_compiler() else forms.Form.NOTHING):
        yield
