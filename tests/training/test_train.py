"""Whole runs: what they start from, what they are fed, and what they leave."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.cluster.vq import kmeans2
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import scatr.train
from scatr.cli import run
from scatr.data import open_dataset
from scatr.data.conventions import Conventions
from scatr.errors import ScatrError
from scatr.metrics import read_submission, score_tracking
from scatr.model.backbones.pretrained import backbone_tensors
from scatr.model.file import load_model, read_model_file
from scatr.runtime.distributed import Distributed
from scatr.training.initial import initial_model, kmeans
from scatr.training.plan import make_plan
from scatr.training.run_folder import METRICS_FILE, RESUME_FILE, TRACKS_FILE
from scatr.training.settings import TrainSettings
from scatr.training.trainer import Trainer
from scatr.training.validation import QueryMeasures, Validation
from tests.training.processes import train_command
from tests.training.tiny import PAPER, after_step, build, terminate, tiny_config, train_tiny

VALIDATED = "data.val_split=sim_val"


def command(data, folder, *overrides):
    run(scatr.train.main, [str(word) for word in train_command(data, folder, *overrides)[1:]])


def exit_status(*arguments):
    with pytest.raises(SystemExit) as stop:
        command(*arguments)
    return stop.value.code


def test_an_untrained_model_scores_zero_and_the_command_ends_with_what_to_do_next(data, tmp_path, capsys):
    assert not exit_status(data, tmp_path, VALIDATED, "train.validations=2", "tracking.threshold=1")
    metrics = json.loads((tmp_path / METRICS_FILE).read_bytes())
    assert (metrics["amota"], metrics["step"]) == (0, 4)
    assert {"label_metrics", "mean_ap", "nd_score", *QueryMeasures.NAMES} <= set(metrics)
    assert (tmp_path / "tracks.gif").stat().st_size
    assert f"scatr track --model {tmp_path} --data {data} --split sim_val" in capsys.readouterr().out


def test_tensorboard_holds_each_step_once_though_some_were_learned_twice(data, tmp_path, monkeypatch):
    overrides = (VALIDATED, "train.steps=6", "train.validations=2")
    after_step(6, lambda trainer: 1 / 0, monkeypatch.setattr)
    with pytest.raises(ZeroDivisionError):
        train_tiny(data, tmp_path, *overrides)
    train_tiny(data, tmp_path, *overrides)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    trained = ("loss", "newborn_confidence", "track_confidence", "frames_per_second", "learning_rate")
    for name in (*(f"train/{name}" for name in trained), "loss/class", "loss/box"):
        assert [event.step for event in board.Scalars(name)] == [1, 2, 3, 4, 5, 6]
    for name in ("AMOTA", "mAP", "newborn_confidence", "track_confidence", "track_query_recall"):
        assert [event.step for event in board.Scalars(f"val/{name}")] == [3, 6]


def test_the_best_model_is_kept_even_across_a_resume(data, tmp_path, monkeypatch):
    overrides, scores, best = (VALIDATED, "train.validations=4"), {1: 0.1, 2: 0.5, 3: 0.2, 4: 0.3}, {}
    learn = Trainer.train_step

    def learn_and_rig(trainer, batches):
        reports = learn(trainer, batches)
        monkeypatch.setattr(Validation, "figures", lambda _: {"AMOTA": scores[trainer.state.step]})
        if trainer.state.step == 2:
            best.update({name: value.clone() for name, value in trainer.model.state_dict().items()})
        return reports

    monkeypatch.setattr(Trainer, "train_step", learn_and_rig)
    after_step(3, terminate, monkeypatch.setattr)
    with pytest.raises(ScatrError, match="stopped"):
        train_tiny(data, tmp_path, *overrides)
    train_tiny(data, tmp_path, *overrides)
    assert json.loads((tmp_path / METRICS_FILE).read_bytes())["step"] == 2
    torch.testing.assert_close(read_model_file(tmp_path)[1], best, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (None, [0.25, 0.4, 1 / 3]),
        (TrainSettings(follow_ids=False), [0.175, 0.8, 1 / 2]),
        (TrainSettings(), [0.275, 0.45, 1]),
    ],
    ids=["free", "authors' on the detection loss", "authors'"],
)
def test_the_query_measures_of_a_worked_case(rules, expected):
    def cheapest(*queries):
        return 1 - torch.eye(4)[list(queries)]

    measures = QueryMeasures(rules)
    measures.add(np.array([7, 8, 9]), cheapest(2, 0, 1), np.full(4, 0.9), carried=np.array([2, 0]))
    # 7 stays with its query, now the first; 8 moves to another; 9's was not carried; 5 is new.
    measures.add(np.array([7, 8, 9, 5]), cheapest(0, 3, 1, 2), np.array([0.8, 0.1, 0.25, 0.3]), np.arange(2))
    assert measures.totals[:, 0] / measures.totals[:, 1] == pytest.approx(expected)


@pytest.mark.parametrize("objects", [0, 2])
def test_the_query_measures_pass_over_a_frame_without_queries(objects):
    """As a box model has, until its detector reports something."""
    measures = QueryMeasures()
    measures.add(np.arange(objects), torch.zeros(objects, 0), np.zeros(0), np.arange(0))
    measures.add(np.array([1]), torch.zeros(1, 1), np.array([0.7]), np.arange(1))
    assert measures.totals.tolist() == [[0.7, 1], [0, 0], [0, 0]]


def test_a_recipe_of_fewer_classes_pastes_those_and_scores_as_evaluate_does(data, tmp_path):
    overrides = ("data.classes=pedestrian,car", "clips.paste={car=2, bus=2}", "tracking.threshold=0")
    plan = train_tiny(data, tmp_path, VALIDATED, "model.anchors=learned", *overrides)
    assert (plan.card.class_names, plan.clips.paste) == (("pedestrian", "car"), {"car": 2})
    tracks = read_submission(tmp_path / TRACKS_FILE)
    assert len(tracks.boxes)
    scores = score_tracking(tracks, plan.val_scenes).summary()
    assert json.loads((tmp_path / METRICS_FILE).read_bytes())["fn"] == scores["fn"]


def test_a_recipe_that_pastes_nuscenes_classes_serves_a_dataset_of_other_classes(data, monkeypatch):
    dataset = open_dataset(data)
    monkeypatch.setattr(dataset, "conventions", Conventions(("car", "forklift")))
    config = tiny_config(f"data.root={data}", "clips.paste={bus=1, car=2, forklift=3}")
    assert make_plan(config, 1, dataset).clips.paste == {"car": 2, "forklift": 3}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.classes=cra", "data.classes: the dataset has no 'cra'. Did you mean 'car'?"),
        ("clips.paste={buss=1}", "clips.paste: the dataset has no 'buss'. Did you mean 'bus'?"),
        ("data.val_split=sim_vall", "Did you mean 'sim_val'?"),
        ("model.backbone_checkpoint=a.pth", "'pillars' takes none"),
        ("model.pillar_size=20", "fewer heatmap cells"),
        ("model.backbone=pilars", "Did you mean 'pillars'"),
        ("train.start_from=nowhere", "nowhere: no such model"),
    ],
)
def test_a_mistake_is_found_before_a_folder_is_made(override, message, data, tmp_path):
    assert message in exit_status(data, tmp_path / "run", override)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("train_split", "val_split", "counts"),
    [("", "", (2, 2)), ("sim_train", "", (2, 2)), ("", "none", (2, 0)), ("", "sim-val-0001", (3, 1))],
)
def test_splits_that_are_left_unset(train_split, val_split, counts, data):
    config = tiny_config(
        f"data.root={data}", f"data.train_split={train_split}", f"data.val_split={val_split}"
    )
    plan = make_plan(config, 1)
    assert (len(plan.train_scenes), len(plan.val_scenes)) == counts


def test_epochs_count_the_frames_of_all_processes(data):
    config = tiny_config(f"data.root={data}", "train.steps=0", "train.epochs=9", "train.accumulate=2")
    assert make_plan(config, 3).steps == 9 * 8 // 6


@pytest.mark.parametrize("recipe", [(), PAPER])
def test_files_with_no_point_one_point_or_none_in_range_train_and_track(recipe, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    clouds = [np.zeros((0, 5)), np.full((1, 5), 2.0), np.full((9, 5), 200.0), np.full((9, 5), np.nan)]
    for scene in open_dataset(copy).select(None):
        for file, cloud in zip(scene.sweeps.files, clouds, strict=True):
            cloud.astype("f4").tofile(copy / file)
    train_tiny(copy, tmp_path / "run", VALIDATED, "train.steps=8", *recipe)
    assert (tmp_path / "run" / METRICS_FILE).exists()


def test_a_file_that_goes_missing_under_a_worker_is_named_in_one_line(data, tmp_path, monkeypatch):
    copy = shutil.copytree(data, tmp_path / "data")
    after_step(1, lambda trainer: shutil.rmtree(copy / "samples"), monkeypatch.setattr)
    message = exit_status(copy, tmp_path / "run", "data.workers=1", "train.steps=20")
    assert ".pcd.bin" in message
    assert "\n" not in message


def test_running_out_of_memory_names_the_cure_which_then_works_in_the_same_folder(
    data, tmp_path, monkeypatch
):
    def exhaust(trainer):
        raise torch.OutOfMemoryError("CUDA out of memory")

    after_step(1, exhaust, monkeypatch.setattr)
    assert "out of memory at train.batch_size=2" in exit_status(data, tmp_path, "train.batch_size=2")
    assert not exit_status(data, tmp_path, "train.accumulate=2", "train.steps=1")


def test_pasting_stops_in_live_workers_and_stays_off_after_a_resume(data, tmp_path, monkeypatch):
    learn, counts = Trainer.train_step, []
    monkeypatch.setattr(
        Trainer, "train_step", lambda *a: counts.append(len(a[1][0].inputs.points)) or learn(*a)
    )
    train_tiny(data, tmp_path / "plain", "train.steps=12")
    after_step(8, terminate, monkeypatch.setattr)
    pasting = ("train.steps=12", "clips.paste={car=5}", "clips.paste_until=0.5", "data.workers=1")
    with pytest.raises(ScatrError, match="stopped"):
        train_tiny(data, tmp_path / "pasted", *pasting)
    train_tiny(data, tmp_path / "pasted", *pasting)
    plain, pasted = counts[:12], counts[12:]
    assert plain[:6] != pasted[:6]
    assert plain[6:] == pasted[6:]


def test_accumulation_averages_the_gradients_of_micro_batches_with_memories_of_their_own(data):
    def trainer_of(accumulate):
        config = tiny_config(f"data.root={data}", f"train.accumulate={accumulate}", "train.dropout_groups=0")
        plan = make_plan(config, 1)
        trainer = Trainer(config, plan, Path("unused"), torch.device("cpu"), Distributed())
        trainer.state.optimizer.step = lambda step: torch.zeros(())  # so that gradients add up over the steps
        return trainer

    both, *singles = trainer_of(2), trainer_of(1), trainer_of(1)
    for batches in both.batches():
        assert not torch.equal(batches[0].inputs.points, batches[1].inputs.points)
        both.train_step(batches)
        for single, batch in zip(singles, batches, strict=True):
            single.train_step([batch])
    torch.testing.assert_close(both.state.tracks, [single.state.tracks[0] for single in singles])
    for weight, first, second in zip(*(one.model.parameters() for one in (both, *singles)), strict=True):
        torch.testing.assert_close(weight.grad, (first.grad + second.grad) / 2, rtol=1e-3, atol=1e-4)


def test_interleaved_sets_take_turns_with_memories_of_their_own(data):
    def trainer_of(*overrides):
        config = tiny_config(f"data.root={data}", "train.dropout_groups=0", "clips.length=4", *overrides)
        trainer = Trainer(config, make_plan(config, 1), Path("unused"), torch.device("cpu"), Distributed())
        trainer.state.optimizer.step = lambda step: torch.zeros(())
        return trainer

    both = trainer_of("train.interleave=2", "train.steps=8", "train.batch_size=2", "data.workers=2")
    singles = [trainer_of("train.batch_size=2") for _ in range(2)]
    continues = []
    for step, batches in enumerate(both.batches()):
        continues.append(batches[0].motion.continues.tolist())
        both.train_step(batches)
        singles[step % 2].train_step(batches)
    torch.testing.assert_close(both.state.tracks, [single.state.tracks[0] for single in singles])
    assert continues[:2] == [[False, False]] * 2
    assert [second for _, second in continues[4:6]] == [False, False]  # it began halfway through a clip
    assert any(any(step) for step in continues[2:4])


def test_kmeans_ends_where_scipy_has_nothing_to_improve():
    torch.manual_seed(0)
    points = torch.randn(300, 3) + 8 * torch.randint(3, (300, 3))
    centres = kmeans(points, 7).numpy()
    np.testing.assert_allclose(kmeans2(points.numpy(), centres, minit="matrix")[0], centres, atol=1e-4)
    assert kmeans(torch.ones(5, 3), 3).tolist() == [[1, 1, 1]] * 3


def test_learned_anchors_start_among_the_labels(data):
    config = tiny_config(
        f"data.root={data}", "model.anchors=learned", "model.point_range=-50,-50,-3,50,50,90"
    )
    centres = initial_model(config, make_plan(config, 1)).anchors.boxes[:, :3]
    assert centres[:, 2].abs().max() < 3
    assert len(centres.unique(dim=0)) == len(centres)


def test_a_frozen_backbone_needs_its_checkpoint_and_then_keeps_every_bit(data, tmp_path, monkeypatch):
    def backbone(model):
        return backbone_tensors(model.backbone.encoder, model.backbone.second)

    frozen, file = (*PAPER, "model.freeze_backbone=true"), tmp_path / "detector.pth"
    assert "add model.backbone_checkpoint=FILE" in exit_status(data, tmp_path / "run", *frozen)
    given = backbone(build(*PAPER)[0])
    torch.save({"state_dict": given}, file)
    after_step(2, terminate, monkeypatch.setattr)
    assert "stopped" in exit_status(data, tmp_path / "run", *frozen, f"model.backbone_checkpoint={file}")
    file.unlink()
    assert not exit_status(data, tmp_path / "run", *frozen, f"model.backbone_checkpoint={file}")
    torch.testing.assert_close(backbone(load_model(tmp_path / "run")[1]), given, rtol=0, atol=0)

    scratch = build(*frozen, "model.backbone_checkpoint=none")[0].train()
    assert all(weight.requires_grad for weight in scratch.parameters())
    assert all(module.training for module in scratch.modules())


def test_fine_tuning_takes_the_shape_and_classes_by_name_and_outlives_its_source(data, tmp_path, monkeypatch):
    source, tuned = tmp_path / "source", tmp_path / "tuned"
    train_tiny(data, source, "model.width=32", "data.classes=car,pedestrian", "train.dropout_groups=0")
    old = read_model_file(source)[1]
    overrides = (f"train.start_from={source}", "data.classes=pedestrian,bus,car", "train.learning_rate=1e-9")
    assert "do not fit" in exit_status(data, tuned, *overrides, "model.width=16")
    after_step(2, terminate, monkeypatch.setattr)
    assert "stopped" in exit_status(data, tuned, *overrides, "model.dropout=0.1")
    shutil.rmtree(source)
    assert not exit_status(data, tuned, *overrides, "model.dropout=0.1")

    card, new, _ = read_model_file(tuned / RESUME_FILE)
    assert (card.model.width, card.model.dropout, card.groups) == (32, 0.1, 3)
    for name in [name for name in old if name.endswith("classify.weight")]:
        torch.testing.assert_close(new[name], torch.stack([old[name][1], old[name].mean(0), old[name][0]]))


def test_a_command_exits_without_a_list_of_leaks():
    """Triton, which torch's optimisers import, reports every object that the last collection left."""
    pytest.importorskip("triton")
    code = "import scatr.cli, triton; scatr.cli.run(lambda: None, [])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stderr == b""
