"""From a config to what a run trains on: scenes, classes, the number of steps, and the model's card."""

import logging
import math
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from scatr.classes import DETECTION_CLASSES
from scatr.config import Config, config_text
from scatr.data import Dataset, Scene, open_dataset
from scatr.data.inputs import check_inputs
from scatr.data.settings import ClipSettings
from scatr.errors import ScatrError, some_of, suggestion
from scatr.model.file import ModelCard
from scatr.sim import cached_dataset

log = logging.getLogger(__name__)

USUAL_SPLITS = (("train", "val"), ("mini_train", "mini_val"), ("sim_train", "sim_val"))


@dataclass(frozen=True)
class Plan:
    dataset: Dataset
    train_scenes: list[Scene]
    val_scenes: list[Scene]
    val_split: str
    card: ModelCard
    clips: ClipSettings  # the config's, pasting only what the model learns
    frames_per_step: int  # over all processes
    steps: int


def make_plan(config: Config, processes: int) -> Plan:
    """Everything that can be wrong with the data is found here, before a run folder is made."""
    if not config.data.root and not config.data.simulate:
        raise ScatrError("this recipe needs a dataset: add --data DIR")
    dataset = open_dataset(config.data.root or cached_dataset(config.sim))
    train_split, val_split = config.data.train_split, config.data.val_split
    if not train_split and val_split in ("", "none"):
        train_split, usual_val = _usual_splits(dataset)
        val_split = val_split or usual_val
    elif not val_split and dict(USUAL_SPLITS).get(train_split) in dataset.named_splits():
        val_split = dict(USUAL_SPLITS)[train_split]
    train_scenes, val_scenes = _choose_scenes(dataset, train_split, val_split, config.model.sensor)

    class_names = _choose_classes(config, dataset)
    if not any((scene.classes_among(class_names) >= 0).any() for scene in train_scenes):
        log.warning("The training scenes hold no box of %s: nothing can be learned", some_of(class_names))
    pasted = {name: count for name, count in config.clips.paste.items() if name in class_names}
    gaps = np.concatenate([np.diff(scene.times_us) for scene in train_scenes]) / 1e6
    card = ModelCard(
        model=config.model,
        points=config.points,
        tracking=config.tracking,
        class_names=class_names,
        tracked_classes=tuple(name for name in class_names if name in dataset.tracked_classes),
        groups=1 + config.train.dropout_groups,
        interval=float(np.median(gaps)) if len(gaps) else 0.5,
        config=config_text(config),
        images=config.images,
    )
    check_inputs(list({scene.name: scene for scene in train_scenes + val_scenes}.values()), card.input_format)
    frames_per_step = config.train.batch_size * config.train.accumulate * processes
    steps = config.train.steps or math.ceil(
        config.train.epochs * sum(map(len, train_scenes)) / frames_per_step
    )
    clips = replace(config.clips, paste=pasted)
    return Plan(dataset, train_scenes, val_scenes, val_split, card, clips, frames_per_step, steps)


def _choose_classes(config: Config, dataset: Dataset) -> tuple[str, ...]:
    known = dataset.class_names
    # A shipped recipe pastes nuScenes classes, and must still serve a dataset that has other ones.
    pasted = [name for name in config.clips.paste if name not in DETECTION_CLASSES]
    for key, names in (("data.classes", config.data.classes), ("clips.paste", pasted)):
        for name in (name for name in names if name not in known):
            raise ScatrError(f"{key}: the dataset has no {name!r}.{suggestion(name, known)}")
    chosen = tuple(dict.fromkeys(config.data.classes)) or known
    if unlearned := [name for name in dataset.tracked_classes if name not in chosen]:
        log.info("Not learned, so counted as 0 in AMOTA and mAP where labelled: %s", some_of(unlearned))
    return chosen


def _choose_scenes(
    dataset: Dataset, train_split: str, val_split: str, sensor: str
) -> tuple[list[Scene], list[Scene]]:
    val_scenes = _validation_scenes(dataset, val_split, sensor)
    train_scenes = _usable_scenes(dataset, train_split or None, sensor)
    held_out = {scene.name for scene in val_scenes}
    if not train_split:
        train_scenes = [scene for scene in train_scenes if scene.name not in held_out]
        if not train_scenes:
            raise ScatrError(f"data.val_split={val_split} leaves no scene to train on; set data.train_split")
        if val_scenes:
            log.info("Held out of those, for validation: %s", some_of(scene.name for scene in val_scenes))
    if shared := [scene.name for scene in train_scenes if scene.name in held_out]:
        log.warning("Also trained on, so its scores do not show generalisation: %s", some_of(shared))
    return train_scenes, val_scenes


def _usual_splits(dataset: Dataset) -> tuple[str, str]:
    splits, present = dataset.named_splits(), set(dataset.scene_names)

    def share_present(pair: tuple[str, str]) -> float:
        listed = splits.get(pair[0], ())
        return len(present.intersection(listed)) / max(len(listed), 1)

    train, val = max(USUAL_SPLITS, key=share_present)
    if not share_present((train, val)):
        return "", ""
    log.info("No split given: training on %s", train)
    return train, val if val in splits else ""


def _usable_scenes(dataset: Dataset, split: str | None, sensor: str) -> list[Scene]:
    cameras = sensor == "camera"
    return dataset.select(split, need_points=not cameras, need_images=cameras, need_labels=True)


def _validation_scenes(dataset: Dataset, split: str, sensor: str) -> list[Scene]:
    """A partial download may hold none of a standard split; that is no reason not to train."""
    if split in ("", "none"):
        return []
    try:
        return _usable_scenes(dataset, split, sensor)
    except ScatrError as error:
        if split not in {val for _, val in USUAL_SPLITS}:
            raise
        log.warning("Training without validation: %s", error)
        return []
