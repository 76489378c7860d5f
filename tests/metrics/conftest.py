import json
from itertools import islice

import pytest

from scatr.data import open_dataset

FRAMES = 10


@pytest.fixture(scope="session")
def short_data(mini_cut, tmp_path_factory):
    """The first few frames of each real scene: the devkit is slow."""
    tables = {path.stem: json.loads(path.read_bytes()) for path in (mini_cut / "v1.0-mini").glob("*.json")}
    _shorten(tables)
    _add_attributes_and_racks(tables)
    tables["map"] = [record | {"filename": ""} for record in tables["map"]]
    tables["splits"] = {"mine": ["scene-0916", "scene-0061"]}
    root = tmp_path_factory.mktemp("short")
    (root / "v1.0-mini").mkdir()
    for name, content in tables.items():
        (root / "v1.0-mini" / f"{name}.json").write_text(json.dumps(content))
    return root


@pytest.fixture(scope="session")
def short_scenes(short_data):
    return open_dataset(short_data).select("mini_val")


def _shorten(tables):
    by_time = sorted(tables["sample"], key=lambda sample: sample["timestamp"])
    kept = set()
    for scene in tables["scene"]:
        tokens = list(islice((s["token"] for s in by_time if s["scene_token"] == scene["token"]), FRAMES))
        scene.update(last_sample_token=tokens[-1], nbr_samples=FRAMES)
        kept.update(tokens)
    for name in ("sample", "sample_data", "sample_annotation"):
        tables[name] = [
            record for record in tables[name] if record.get("sample_token", record["token"]) in kept
        ]
        tokens = {record["token"] for record in tables[name]}
        for record in tables[name]:
            record["next"] = record["next"] if record["next"] in tokens else ""


def _add_attributes_and_racks(tables):
    """The cut has no attributes. A tilted rack goes round every third bicycle or motorcycle."""
    names = {category["token"]: category["name"] for category in tables["category"]}
    category = {instance["token"]: names[instance["category_token"]] for instance in tables["instance"]}
    rack = next(token for token, name in names.items() if name == "static_object.bicycle_rack")
    for index, box in enumerate(list(tables["sample_annotation"])):
        name = category[box["instance_token"]]
        family = "pedestrian" if "pedestrian" in name else "cycle" if name.endswith("cycle") else "vehicle"
        choices = [[a["token"]] for a in tables["attribute"] if a["name"].startswith(family)] + [[]]
        box["attribute_tokens"] = choices[index % len(choices)]
        if family == "cycle" and index % 3 == 0:
            token = f"rack{index}"
            shape = {"size": [1.0, 3.0, 1.5], "rotation": [0.9, 0.1, 0.05, 0.4], "attribute_tokens": []}
            links = {"token": token, "instance_token": token, "prev": "", "next": ""}
            tables["sample_annotation"].append(box | shape | links)
            tables["instance"].append({"token": token, "category_token": rack})
