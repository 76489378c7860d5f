"""What inference folds and caches changes no result, whatever happens to the weights in between."""

from copy import deepcopy

import pytest
import torch

from bench.stock import stock_model, stock_ops
from scatr.training.batch import collate
from tests.training.tiny import PAPER, build, frame

POSITIONED = ("model.position_embedding=true",)
POINTS = collate([frame()]).seen


def pyramid(model):
    with torch.inference_mode():
        return model.eval().backbone(POINTS).sample.value


def assert_current(model):
    """The stock route neither folds nor caches."""
    with stock_ops():
        expected = pyramid(stock_model(model))
    torch.testing.assert_close(pyramid(model), expected, rtol=0, atol=1e-5 * float(expected.abs().max()))


def learn(model, track_in_between=False):
    model.backbone(POINTS).sample.value.square().sum().backward()
    if track_in_between:
        pyramid(model)
    torch.optim.AdamW(model.backbone.parameters(), lr=0.1, fused=True).step()


def gather_statistics(model):
    with torch.no_grad():
        model.train().backbone(POINTS)


def doubled(model):
    return {name: 2 * value for name, value in model.state_dict().items()}


CHANGES = {
    "training": lambda model: learn(model.train()),
    "training on fixed statistics": learn,
    "tracking before the optimiser steps": lambda model: learn(model, track_in_between=True),
    "new statistics": gather_statistics,
    "loading": lambda model: model.load_state_dict(doubled(model)),
    "assigning": lambda model: model.load_state_dict(doubled(model), assign=True),
    "rounding": lambda model: model.bfloat16().float(),
}


@pytest.mark.parametrize("recipe", [POSITIONED, PAPER])
@pytest.mark.parametrize("change", CHANGES)
def test_inference_follows_the_weights(recipe, change):
    model, _ = build(*recipe)
    before = pyramid(model)
    CHANGES[change](model)
    assert not torch.equal(pyramid(model), before)
    assert_current(model)


def test_inference_follows_the_precision():
    model, _ = build(*POSITIONED)
    with torch.autocast("cpu", torch.bfloat16):
        assert pyramid(model).dtype == torch.bfloat16
    assert_current(model)


def test_a_model_made_in_inference_mode_follows_its_weights():
    with torch.inference_mode():
        model = deepcopy(build(*POSITIONED)[0])
        pyramid(model)
        model.load_state_dict(doubled(model))
        assert_current(model)


def test_unchanged_weights_are_folded_and_embedded_once(monkeypatch):
    model, _ = build(*PAPER)
    first = pyramid(model)
    for name in ("rsqrt", "sin"):
        monkeypatch.setattr(torch.Tensor, name, None)
    monkeypatch.setattr(torch, "batch_norm", None)
    assert torch.equal(pyramid(model), first)


@pytest.mark.parametrize("recipe", [(), PAPER])
def test_the_stock_route_has_the_same_losses_and_gradients(recipe, monkeypatch):
    model, objective = build(*recipe)
    stock = stock_model(model)

    def two_frames(model):
        torch.manual_seed(0)
        tracks = objective(model, collate([frame(starts_clip=True)]), objective.no_tracks(model)).tracks
        losses = objective(model, collate([frame(objects=5, seed=1)]), tracks).losses
        return losses, torch.autograd.grad(sum(losses.values()), [*model.parameters()])

    ours = two_frames(model)
    monkeypatch.setattr("scatr.ops._native.call", None)  # and it runs none of our kernels
    with stock_ops():
        torch.testing.assert_close(ours, two_frames(stock), rtol=1e-3, atol=1e-3)
