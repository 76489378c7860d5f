"""A run on a CPU replays tapes after its first steps, and learns the same bits as one that does not."""

import pytest

from scatr.runtime.graphs import Graphed
from tests.training.tiny import DENOISING, assert_same_state, train_tiny

FUSED = "model.encoder_widths=16", "model.level_ground=true", "model.fit_points=8", "train.optimizer=muon"
RECIPES = {
    "plain": (),
    "every kernel": (*FUSED, "train.fixed_norms=0.3", "train.batch_size=2"),
    "denoising": (
        *DENOISING,
        "train.accumulate=2",
        "model.decoder=sparse4d",
        "model.decoupled_attention=true",
        "model.position_embedding=true",
    ),
    "bf16": (*FUSED, "train.precision=bf16", "model.width=160"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_run_learns_the_same_with_and_without_tapes(data, tmp_path, monkeypatch, caplog, name):
    recorded, record = [], Graphed._record
    monkeypatch.setattr(Graphed, "_record", lambda self, given: record(self, given) or recorded.append(self))
    monkeypatch.setattr("scatr.training.compiled.STEPS_BEFORE_TAPE", 1)
    train_tiny(data, tmp_path / "taped", "train.steps=7", *RECIPES[name])
    assert len(recorded) == (2 if name == "every kernel" else 1)  # again once the norms are fixed
    assert "without a tape" not in caplog.text

    monkeypatch.setattr("scatr.training.compiled.STEPS_BEFORE_TAPE", 100)
    train_tiny(data, tmp_path / "plain", "train.steps=7", *RECIPES[name])
    assert_same_state(tmp_path / "taped", tmp_path / "plain")
