import pytest

from tests.tracking.tiny import save_tiny_model


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))
