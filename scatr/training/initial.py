"""A run's first weights: random, with k-means anchors, a pretrained backbone, or another run's model."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scatr.config import Config, config_values, with_values
from scatr.data import Scene
from scatr.errors import ScatrError
from scatr.geometry import boxes_to_sensor
from scatr.model.anchors import LearnedAnchors
from scatr.model.file import ModelCard, read_model_file
from scatr.model.network import Scatr
from scatr.training.plan import Plan
from scatr.training.run_folder import RESUME_FILE

log = logging.getLogger(__name__)

KMEANS_FRAMES = 2000


def check_start(config: Config) -> None:
    model = config.model
    if model.backbone_checkpoint not in ("", "none"):
        if model.backbone == "pillars":
            raise ScatrError('model.backbone_checkpoint needs model.backbone = "sparse" or "camera"')
    elif model.freeze_backbone and not model.backbone_checkpoint:
        raise ScatrError(
            "this recipe freezes a pretrained backbone: add model.backbone_checkpoint=FILE, "
            "or model.backbone_checkpoint=none to train the backbone from scratch"
        )


def inherit_model(config: Config, keep: Sequence[str], folder: Path | None = None) -> Config:
    """With `train.start_from`, take that model's shape and input format, except for the keys in `keep`.

    A run that resumes in `folder` takes them from its own checkpoint, as the source may be gone by then.
    """
    if not config.train.start_from:
        return config
    own = folder and folder / RESUME_FILE
    card = read_model_file(own if own and own.exists() else config.train.start_from)[0]
    if config.model.sensor == "camera" and card.model.sensor != "camera":
        raise ScatrError(f"a camera recipe cannot start from {config.train.start_from}, a LiDAR model")
    stored = config_values(Config(model=card.model, points=card.points, images=card.images))
    inherited = (
        key for key in stored if key.startswith(("model.", "points.", "images.")) and key not in keep
    )
    return with_values(config, {key: stored[key] for key in inherited})


def initial_model(config: Config, plan: Plan) -> Scatr:
    torch.manual_seed(config.train.seed)
    model = plan.card.build()
    if config.train.start_from:
        _load_other_run(model, plan.card, config.train.start_from)
        return model
    if config.model.backbone_checkpoint not in ("", "none"):
        log.info("%s", model.backbone.load_pretrained(config.model.backbone_checkpoint))
    if isinstance(model.anchors, LearnedAnchors):
        centres = _label_centres(plan.train_scenes, plan.card)
        count = min(len(centres), len(model.anchors.boxes))  # any others stay where chance put them
        if count:
            model.anchors.boxes.data[:count, :3] = kmeans(centres, count)
    return model


def kmeans(points: Tensor, count: int, rounds: int = 20) -> Tensor:
    """Lloyd's algorithm: [N, D] -> [count, D]."""
    centres = points[torch.randperm(len(points))[:count]]
    for _ in range(rounds):
        nearest = torch.cat([torch.cdist(part, centres).argmin(1) for part in points.split(4096)])
        sizes = nearest.bincount(minlength=count)[:, None]
        sums = torch.zeros_like(centres).index_add_(0, nearest, points)
        centres = torch.where(sizes > 0, sums / sizes, centres)
    return centres


def _label_centres(scenes: Sequence[Scene], card: ModelCard) -> Tensor:
    """[N, 3], each in its sensor's frame, from frames spread evenly over the scenes."""
    frames = [(scene, frame) for scene in scenes for frame in range(len(scene))]
    found = []
    for scene, frame in frames[:: len(frames) // KMEANS_FRAMES + 1]:
        labels = scene.require_labels()
        rows = labels.rows(frame)
        boxes, _ = boxes_to_sensor(scene.world_from_lidar(frame), labels.boxes[rows], labels.velocities[rows])
        found.append(boxes[scene.classes_among(card.class_names)[rows] >= 0, :3])
    centres, point_range = np.concatenate(found), card.model.point_range
    inside = ((centres >= point_range[:3]) & (centres < point_range[3:])).all(1)
    return torch.from_numpy(centres[inside]).float()


def _load_other_run(model: Scatr, card: ModelCard, source: str) -> None:
    """Classes match by name, in any letter case. A new one starts as the mean of the old: "any object"."""
    old, weights, _ = read_model_file(source)
    known = {name.casefold(): row for row, name in enumerate(old.class_names)}
    rows = torch.tensor([known.get(name.casefold(), len(old.class_names)) for name in card.class_names])
    for name, weight in weights.items():
        if ".classify." in name or ".embed_classes." in name:
            axis = int(".embed_classes." in name)
            weights[name] = torch.cat([weight, weight.mean(axis, keepdim=True)], axis).index_select(
                axis, rows
            )
    weights["anchors.features"] = weights["anchors.features"][torch.arange(card.groups) % old.groups]
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        raise ScatrError(
            f"the weights of {source} do not fit: leave its model settings as they are"
        ) from error
    new = [name for name in card.class_names if name.casefold() not in known]
    log.info("Starting from %s%s", source, f", with new classes: {', '.join(new)}" if new else "")
