"""The model file."""

import pytest
import safetensors.torch
import torch
from msgspec.structs import replace

from scatr.errors import ScatrError
from scatr.model.file import MODEL_FILE, VERSION, ModelCard, load_model, save_model
from tests.training.tiny import CLASSES, build, tiny_config


@pytest.fixture
def card():
    config = tiny_config()
    return ModelCard(config.model, config.points, config.tracking, CLASSES, CLASSES[:1], 3, 0.5)


def test_a_model_comes_back_from_its_file_its_folder_or_a_checkpoint(card, tmp_path):
    model, _ = build()
    save_model(tmp_path / MODEL_FILE, card, model, {"step": torch.tensor(3)})
    for place in (tmp_path, str(tmp_path / MODEL_FILE)):
        loaded_card, loaded = load_model(place)
        assert loaded_card == card
        assert not loaded.training
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": VERSION + 1, "model": "of another form"}, f"has format version {VERSION + 1}"),
        ({"class_names": ("car",)}, "weights do not fit"),
        ({"groups": -1}, "is damaged"),
    ],
)
def test_a_newer_or_inconsistent_file_is_refused(card, changes, message, tmp_path):
    save_model(tmp_path / MODEL_FILE, replace(card, **changes), build()[0])
    with pytest.raises(ScatrError, match=message):
        load_model(tmp_path)


def test_files_that_are_no_model_are_named(card, tmp_path):
    path, (model, _) = tmp_path / MODEL_FILE, build()
    with pytest.raises(ScatrError, match="no such model"):
        load_model(tmp_path)
    next(model.parameters()).data.fill_(float("nan"))
    save_model(path, card, model)
    whole = path.read_bytes()
    torch.save(model.state_dict(), path)
    foreign = safetensors.torch.save({"weight": torch.ones(1)})
    for content in (b"", whole, whole[:100], whole[:-1], path.read_bytes(), foreign):
        path.write_bytes(content)
        with pytest.raises(ScatrError, match=f"{MODEL_FILE} is damaged"):
            load_model(path)
