import logging
from copy import deepcopy

import numpy as np
import pytest
import torch

from scatr import Tracker, ops
from scatr.ops.fused.linear import linear
from scatr.ops.tape import TapeRecorder
from scatr.runtime.graphs import Graphed
from scatr.tracking.model_step import FRAMES_BEFORE_TAPE
from tests.tracking.tiny import assert_same_tracks

CALLS = FRAMES_BEFORE_TAPE + 4


def drive(count):
    """Clouds of changing size, one of them empty, and a gap before the last."""
    random = np.random.default_rng(0)
    for index in range(count):
        points = random.uniform([-20, -20, -2, 0], [20, 20, 1, 90], (index % 5 * 900, 4)).astype("f4")
        pose = np.eye(4)
        pose[1, 3] = 0.4 * index
        yield points, pose, 0.1 * index + 5 * (index == count - 1)


@pytest.mark.parametrize("shipped", [False, True])
def test_a_tracker_gives_the_same_bits_with_and_without_its_tape(tiny_run, shipped, monkeypatch):
    def load():
        tracker = Tracker.load("general" if shipped else tiny_run, "cpu", check_mounting=False)
        tracker.threshold = 0
        return tracker

    taped = load()
    monkeypatch.setenv("SCATR_GRAPHS", "0")
    plain = load()
    assert_same_tracks(*([each.step(*sweep) for sweep in drive(CALLS + 2)] for each in (taped, plain)))
    assert taped._queries.model_step.tape.recording
    assert not plain._queries.model_step.tape


def test_a_copy_of_a_running_tracker_goes_on_by_itself(tiny_run):
    tracker, sweeps = Tracker.load(tiny_run, "cpu", check_mounting=False), list(drive(CALLS + 3))
    for sweep in sweeps[:CALLS]:
        tracker.step(*sweep)
    copy = deepcopy(tracker)
    expected = [tracker.step(*sweep) for sweep in sweeps[CALLS:]]
    del tracker
    assert_same_tracks([copy.step(*sweep) for sweep in sweeps[CALLS:]], expected)


def test_a_hook_that_is_added_later_sees_every_frame(tiny_run):
    tracker, seen = Tracker.load(tiny_run, "cpu", check_mounting=False), []
    for index, sweep in enumerate(drive(CALLS + 2)):
        if index == CALLS:
            tracker._queries.model.detection_layer.register_forward_hook(lambda *_: seen.append(1))
        tracker.step(*sweep)
    assert len(seen) == 2


WEIGHT = torch.randn(4, 4, generator=torch.Generator().manual_seed(0))


def written_in_place(x):
    total = torch.tensor([1.0, 2.0, 3.0, 4.0])
    total += x[0]
    padded = x.new_zeros(5, 4)
    padded[1:] = x
    return total, padded.t_().unsqueeze_(0).relu_()


def early_result(x):
    """Its memory must not go to the later values of its size."""
    first = x + 1
    return first[1:], (first * 2 + 3).sin().cos()


FUNCTIONS = {
    "views of the input": lambda x: (x[1:].T * 2, x[2], None),
    "kernels": lambda x: (linear(linear(x, WEIGHT, None, relu=True), WEIGHT, None, x.sin()),),
    "several results": lambda x: (*x.sort(), *x.max(0), *(part.exp() for part in x.split(2))),
    "indices and types": lambda x: (x[x[:, 0].argsort()].double(), x.long() // 2, x.where(x > 0, 2.0)),
    "nothing": lambda x: (x[:0] + 1, x[:0].sum(0) + x[0]),
    "written in place": written_in_place,
    "an early result": early_result,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@torch.inference_mode()
def test_a_tape_follows_its_inputs_and_leaves_earlier_results_alone(name):
    taped, function = Graphed(FUNCTIONS[name], "It", recorder_type=TapeRecorder), FUNCTIONS[name]
    inputs = [*torch.randn(CALLS, 4, 4, generator=torch.Generator().manual_seed(1))]  # at many offsets
    inputs += [inputs[0].T, inputs[1][:1].expand(4, 4)]
    results = [taped(x) for x in inputs]
    assert taped.recording
    for x, result in zip(inputs, results, strict=True):
        torch.testing.assert_close(result, function(x), rtol=0, atol=0)


UNFIT = {
    "a number": lambda x: x * x.sum().item(),
    "a branch": lambda x: x if x[0] > 0 else -x,
    "numpy": lambda x: torch.from_numpy(np.sin(x.numpy())),
    "a list": lambda x: x * max(x.tolist()),
    "a mask": lambda x: x[x > 0],
    "nonzero": lambda x: torch.where(x > 0)[0],
    "unique": lambda x: x.long().unique(),
    "voxels": lambda x: ops.voxelize(x.view(3, 3), (1, 1, 1), (-1, -1, -1, 1, 1, 1)).features,
    "repeats": lambda x: x.repeat_interleave((x > 0).long()),
}


@pytest.mark.parametrize("name", UNFIT)
@torch.inference_mode()
def test_code_that_depends_on_values_runs_as_it_is(name, caplog):
    taped = Graphed(UNFIT[name], "It", recorder_type=TapeRecorder)
    with caplog.at_level(logging.WARNING):
        for x in torch.randn(CALLS, 9, generator=torch.Generator().manual_seed(2)):
            assert torch.equal(taped(x), UNFIT[name](x))
    assert caplog.text.count("It runs without a tape") == 1
