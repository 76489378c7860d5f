"""The box model: its kernels against their twins, what it must not depend on, and its training rules."""

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from scatr.data.inputs import BoxInput
from scatr.data.sampling.clips import ClipStream
from scatr.geometry import relative_pose
from scatr.model.backbones.boxes import BoxBackbone
from scatr.model.boxes.fused import FusedStep
from scatr.model.boxes.network import MIN_CARRIED, BoxScatr
from scatr.model.file import load_model
from scatr.model.queries import NO_ID, Motion
from scatr.ops.neighbours import nearest_boxes, nearest_boxes_twin
from scatr.sim.boxes.scenes import CONVENTIONS, simulated_boxes
from scatr.training.batch import collate
from scatr.training.box_criterion import BoxCriterion
from scatr.training.config import load_config

CONFIG = load_config("boxes-sim")


@pytest.mark.parametrize(("tracks", "detections"), [(0, 0), (0, 5), (3, 0), (1, 1), (40, 70), (900, 301)])
def test_neighbours_equal_their_twin(tracks, detections):
    torch.manual_seed(tracks)
    count = tracks + detections
    states = torch.randn(count, 10) * torch.tensor([8, 8, 1, 0.7, 0.4, 0.3, 1, 1, 3, 3])
    states[:, 6:8] = torch.nn.functional.normalize(states[:, 6:8])
    sets = torch.cat([torch.randint(3, (n,)).sort().values for n in (tracks, detections)])
    arguments = states, torch.randint(3, (count,)), sets, tracks, 4
    torch.testing.assert_close(nearest_boxes(*arguments), nearest_boxes_twin(*arguments), atol=1e-4, rtol=0)


def untrained(**shape):
    torch.manual_seed(0)
    model = BoxScatr(replace(CONFIG.model, **shape), 1)
    for weight in model.parameters():  # so that no output starts as zero, and tracks are carried
        weight.data += 0.05 * torch.randn_like(weight)
    return model


ODD_SHAPE = {"width": 24, "feature_width": 21, "heads": 3, "sample_points": 3, "track_layers": 2}


@pytest.mark.parametrize("shape", [None, ODD_SHAPE])
@pytest.mark.parametrize("number", [0, 1, 2])
@torch.no_grad()
def test_the_fused_step_equals_the_model(shape, number):
    model = untrained(**shape) if shape else load_model("boxes")[1]
    scene, step, state = simulated_boxes(1, number), FusedStep(model), model.initial_state(1, 1)
    carried = 0
    for frame, inputs in zip(range(10), BoxInput(CONFIG).stream(scene), strict=False):
        if frame == 5:
            inputs = inputs._replace(
                states=inputs.states[:0], cues=inputs.cues[:0], classes=inputs.classes[:0]
            )
        before = max(frame - 1, 0)
        pose = relative_pose(scene.world_from_lidar(frame), scene.world_from_lidar(before))
        elapsed = int(scene.times_us[frame] - scene.times_us[before]) / 1e6
        motion = Motion(torch.tensor(pose[None]).float(), torch.tensor([elapsed]), torch.tensor([frame > 0]))
        output = model(BoxBackbone.collate([inputs]), motion, state)
        tracks = (values[state.scores >= MIN_CARRIED].numpy() for values in state.queries)
        fused = step(inputs, *tracks, pose, elapsed)

        present = output.links.classes >= 0
        wanted = *output.queries, output.layers.boxes[-1], output.layers.logits[-1, ..., 0]
        for got, expected in zip(fused, wanted, strict=True):
            np.testing.assert_allclose(got, expected[present], atol=3e-3, rtol=1e-3)
        carried += len(fused.logits) - len(inputs.states)
        state = output.carry(output.scores.topk(model.settings.track_queries).indices)
    assert carried > 10


def follow(steps, **rules):
    """Each frame's tracks before it, and the criterion's result, with the shipped weights."""
    settings = replace(CONFIG.train, batch_size=4, **rules)
    card, shipped = load_model("boxes")
    model = BoxScatr(card.model, 1, 1 + settings.dropout_groups)
    model.decoder = shipped.decoder
    criterion = BoxCriterion(settings, CONFIG.loss, card.class_names, CONVENTIONS)
    scenes = [simulated_boxes(2, number) for number in range(4)]
    stream = ClipStream(
        scenes, card.class_names, BoxInput(card), CONFIG.clips, card.model.point_range, 0, 4, steps
    )
    tracks = criterion.no_tracks(model)
    torch.manual_seed(0)
    for step in range(steps):
        result = criterion(
            model, collate([stream.sample(step, slot) for slot in range(4)], BoxBackbone), tracks
        )
        yield model, result
        tracks = result.tracks


def test_each_object_has_one_query_in_each_group_and_dropout_loses_some():
    held = torch.zeros(2)
    for _, result in follow(6, dropout_groups=1):
        for ids in result.tracks.ids.flatten(0, 1):
            assert len(ids[ids != NO_ID].unique()) == (ids != NO_ID).sum()
        held += (result.tracks.ids != NO_ID).sum((0, 2))
    assert 0.3 * held[0] < held[1] < 0.9 * held[0]


def test_every_weight_gets_a_finite_gradient_with_and_without_tracks():
    for model, result in follow(2):
        model.zero_grad()
        sum(result.losses.values()).backward()
        assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert all(weight.grad.any() for weight in model.parameters())
