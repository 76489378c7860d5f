import pytest

from scatr.sim import write_dataset


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("sim"), scenes=2, val_scenes=2, frames=4, sweeps=1)
