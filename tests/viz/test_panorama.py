import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree

from scatr import view
from scatr.data import open_dataset
from scatr.geometry import footprints, relative_pose, transform_points
from scatr.sim import write_dataset
from scatr.tracks import Tracks
from scatr.viz import render_scene, style
from scatr.viz.panorama import LAYOUT, TILE_HEIGHT, TILE_WIDTH
from scatr.viz.story import tell

WIDTH = 128


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    write_dataset(folder, scenes=1, val_scenes=0, frames=2, sweeps=1, image_width=WIDTH)
    shutil.rmtree(folder / "samples" / "LIDAR_TOP")
    return folder


@pytest.fixture(scope="module")
def scene(data):
    return open_dataset(data).scene("sim-train-0000")


def drawn(tmp_path, scene, tracks, **options):
    render_scene(tmp_path / "x.png", scene, tracks, frame=1, cameras=True, **options)
    with Image.open(tmp_path / "x.png") as image:
        return np.asarray(image)[:, : 3 * TILE_WIDTH].astype(int)


def inked(change, name):
    row, column = divmod(LAYOUT.index(name), 3)
    tile = change[row * TILE_HEIGHT :, column * TILE_WIDTH :][:TILE_HEIGHT, :TILE_WIDTH]
    return np.argwhere(tile.any(axis=2))[:, ::-1] + 0.5


@pytest.mark.parametrize(("name", "ahead"), [("CAM_FRONT", 12.0), ("CAM_BACK_LEFT", 1.0)])
def test_a_box_is_drawn_along_the_visible_part_of_its_edges(tmp_path, scene, name, ahead, monkeypatch):
    """The near box passes the camera, so that its far corners alone are in front."""
    monkeypatch.setattr("scatr.viz.panorama.write_tags", lambda *_: None)
    camera = scene.cameras.names.index(name)
    pose, intrinsics = scene.cameras.world_from_camera[1, camera], scene.cameras.intrinsics[1, camera]
    box = np.array([*(pose @ [1.5, 0.3, ahead, 1])[:3], 12, 2, 2, np.arctan2(pose[1, 2], pose[0, 2])])
    track = Tracks(np.array([3]), np.array(["bus"]), np.ones(1), box[None], np.zeros((1, 2)))
    bare, boxed = (drawn(tmp_path, replace(scene, labels=None), [each] * 2) for each in (track[:0], track))
    ink = inked(boxed - bare, name)

    low, high = (np.column_stack([footprints(box), np.full(4, box[2] + z)]) for z in (-1, 1))
    front = (low[0] + low[3]) / 2
    starts = np.vstack([low, high, low, front])
    ends = np.vstack([np.roll(low, 1, 0), np.roll(high, 1, 0), high, (front + low.mean(axis=0)) / 2])
    points = transform_points(relative_pose(pose, np.eye(4)), np.linspace(starts, ends, 1500).reshape(-1, 3))
    points = points[points[:, 2] > 0] @ intrinsics.T
    expected = (points[:, :2] / points[:, 2:] + 0.5) * TILE_WIDTH / WIDTH
    expected = expected[((expected > 0) & (expected < (TILE_WIDTH, TILE_HEIGHT))).all(axis=1)]

    assert KDTree(expected).query(ink)[0].max() < 2.5
    assert KDTree(ink).query(expected)[0].max() < 2


def test_errors_are_marked_and_odd_frames_drawn(tmp_path, scene):
    perfect = tell(scene, tell(scene, None, None).tracks, 0.0).labels

    def marks(last):
        picture = drawn(tmp_path, scene, [perfect[0], last], min_score=0)
        return [(picture == colour).all(axis=2).any() for colour in (style.MISS, style.FALSE_TRACK)]

    assert marks(perfect[1]) == [False, False]
    assert marks(perfect[1][:0]) == [True, False]
    assert marks(replace(perfect[1], boxes=perfect[1].boxes + np.eye(7)[0] * 3)) == [True, True]
    far_detections = replace(perfect[1], ids=perfect[1].ids * 0 - 1, boxes=perfect[1].boxes * 1e12)
    assert marks(far_detections) == [False, False]


def test_videos_need_no_points_and_keep_the_images_colours(tmp_path, data, scene, caplog):
    for name in ("x.gif", "x.mp4"):
        view.main(data, tmp_path / name, cameras=True)
    assert "point files" not in caplog.text
    expected = drawn(tmp_path, scene, None)
    with Image.open(tmp_path / "x.gif") as gif, av.open(str(tmp_path / "x.mp4")) as mp4:
        _, last = (frame.to_image() for frame in mp4.decode(video=0))
        gif.seek(1)
        for picture in (gif.convert("RGB"), last):
            assert np.abs(np.asarray(picture)[:, : 3 * TILE_WIDTH] - expected).mean() < 4
