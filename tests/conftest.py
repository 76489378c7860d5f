import logging
import os
from pathlib import Path

import pytest
import torch

pytest_plugins = ["tests.backends"]


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests, and the commands they start, out of the user's cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SCATR_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def seeded():
    """So that no test depends on which ones ran before it in its process."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def default_log_level():
    """A command that was run in this process leaves its notices switched on."""
    logging.getLogger("scatr").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def real_data():
    """The read-only folder of real nuScenes data."""
    folder = os.environ.get("SCATR_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("needs real nuScenes data: set SCATR_TEST_DATA")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def mini_cut(real_data):
    """Three scenes of v1.0-mini; only scene-0061 has point files."""
    return real_data / "nuscenes-mini-cut"
