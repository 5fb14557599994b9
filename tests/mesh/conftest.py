import pytest
from mesh.draws import OneDevice


@pytest.fixture(scope="session")
def one_device(tmp_path_factory):
    return OneDevice(tmp_path_factory.mktemp("one-device"))
