import pytest

from scatr.data import open_dataset
from scatr.sim import write_dataset


@pytest.fixture(scope="package")
def simulated(tmp_path_factory):
    """Five scenes of the default length, with a sweep before each keyframe."""
    return write_dataset(tmp_path_factory.mktemp("simulated"), scenes=2, val_scenes=3, sweeps=2)


@pytest.fixture(scope="package")
def scenes(simulated):
    return open_dataset(simulated).select(None, need_points=True, need_labels=True)
