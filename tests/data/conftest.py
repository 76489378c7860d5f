import pytest

from scatr.data import open_dataset
from tests.data.generated import write_nuscenes


@pytest.fixture(scope="session")
def generated(tmp_path_factory):
    """Four scenes of twelve frames, with sweeps. Shared, so leave it as it is."""
    names = ["scene-0061", "scene-0553", "scene-0103", "scene-0916"]
    return write_nuscenes(tmp_path_factory.mktemp("generated"), names, frames=12, objects=32)


@pytest.fixture(scope="session")
def scenes(generated):
    return open_dataset(generated).select(None)


@pytest.fixture
def small(tmp_path):
    """Two short scenes that a test may damage."""
    return write_nuscenes(tmp_path / "data", ["scene-0061", "scene-0103"], frames=3, objects=6, points=20)
