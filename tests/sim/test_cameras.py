from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from scatr.data import open_dataset
from scatr.data.images import ImageFormat, frame_views
from scatr.geometry import make_pose, relative_pose, transform_points
from scatr.sim import dataset, write_dataset
from scatr.sim.appearance import Appearance
from scatr.sim.cameras import MOUNTS, Rig
from scatr.sim.settings import SWEEP_SECONDS
from scatr.sim.streets import LANE_WIDTH, Street, Town
from scatr.sim.things import Thing
from scatr.sim.world import GROUND_SIZE, World

TINY = {"scenes": 1, "val_scenes": 0, "frames": 3, "sweeps": 2}
WIDTH, HEIGHT = 176, 99
ROAD = Street(-30 - 3.5j, 0.0, 1 / 250, lanes=1, median=0.0, parking=0.0, pavement=3.0, speed=10.0)
EGO_SPEED = 12.0


@pytest.fixture(scope="module")
def filmed(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("filmed"), **TINY, image_width=WIDTH)


def test_cameras_change_no_sweep_or_label_and_a_seed_fixes_them(filmed, tmp_path):
    def differing(folder):
        files = [path.relative_to(folder) for path in folder.rglob("*.*") if path.is_file()]
        return {file.stem for file in files if (folder / file).read_bytes() != (filmed / file).read_bytes()}

    assert not differing(write_dataset(tmp_path / "again", **TINY, image_width=WIDTH))
    plain = write_dataset(tmp_path / "plain", **TINY)
    assert differing(plain) == {"sample_data", "ego_pose", "sensor", "calibrated_sensor", "simulator"}
    without, with_cameras = (open_dataset(folder).scene("sim-train-0000") for folder in (plain, filmed))
    assert without.cameras is None
    np.testing.assert_array_equal(without.sweeps.world_from_lidar, with_cameras.sweeps.world_from_lidar)


def test_the_reader_agrees_with_the_devkit(filmed):
    from nuscenes import NuScenes
    from nuscenes.utils.geometry_utils import view_points

    devkit = NuScenes(dataset.TABLES_FOLDER, str(filmed), verbose=False)
    (scene,) = open_dataset(filmed).select(None, need_images=True)
    compared = 0
    for frame, token in enumerate(scene.tokens):
        sample, views = devkit.get("sample", token), frame_views(scene, frame, ImageFormat((64, WIDTH)))
        in_lidar = {box.token: box.center for box in devkit.get_sample_data(sample["data"]["LIDAR_TOP"])[1]}
        for name, image, matrix in zip(scene.cameras.names, *views[:2], strict=True):
            path, boxes, intrinsics = devkit.get_sample_data(sample["data"][name])
            assert (
                0
                < sample["timestamp"] - devkit.get("sample_data", sample["data"][name])["timestamp"]
                < 50_000
            )
            np.testing.assert_array_equal(image, np.asarray(Image.open(path))[-64:])
            for box in boxes:
                *scaled, depth = matrix @ [*in_lidar[box.token], 1]
                ours = np.array(scaled) / depth * [WIDTH, 64] + [-0.5, HEIGHT - 64 - 0.5]
                np.testing.assert_allclose(
                    ours, view_points(box.center[:, None], intrinsics, True)[:2, 0], atol=1e-3
                )
                compared += 1
    assert compared > 100


def photographs(*things, tick=1):
    """The six images, and each one's map from the world to pixels, by way of what the tables would hold."""
    along = EGO_SPEED * SWEEP_SECONDS * np.arange(3)
    ego, ground = (
        Thing("ego", (4.1, 1.8, 1.5), along + 1.3 + 0j, np.zeros(3)),
        Thing("ground", GROUND_SIZE, 0j, 0.0),
    )
    world = World(np.random.default_rng(0), [ego, ground, *things], 3)
    appearance = Appearance(np.random.default_rng(1), world, Town((ROAD,), np.zeros(1), 1))
    rig = Rig(
        np.random.default_rng(2), appearance, np.outer(along, [1, 0, 0]), np.tile([1.0, 0, 0, 0], (3, 1)), 352
    )

    def projector(mount, ego):
        pose = make_pose(ego[:3], ego[3:]) @ make_pose(np.array(mount.translation), mount.rotation)

        def project(xyz):
            scaled = transform_points(relative_pose(pose, np.eye(4)), np.array(xyz)) @ mount.intrinsics(352).T
            return scaled[:, :2] / scaled[:, 2:]

        return project

    return np.array(list(rig.photograph(tick)), int), list(map(projector, MOUNTS, rig.ego_placements(tick)))


@pytest.mark.parametrize("tick", [0, 2])
@pytest.mark.parametrize("camera", range(6))
def test_a_moving_thing_is_where_it_was_at_the_exposure(camera, tick):
    mount = MOUNTS[camera]
    ahead = np.exp(1j * np.radians(mount.bearing))

    def place(seconds):
        return EGO_SPEED * seconds + complex(*mount.translation[:2]) + ahead * (8 + 20j * seconds)

    wall = Thing("wall", (0.02, 2, 2.5), place(SWEEP_SECONDS * np.arange(3)), np.full(3, np.angle(ahead)))
    empty, _ = photographs(replace(wall, place=wall.place + 2000), tick=tick)
    images, projectors = photographs(wall, tick=tick)
    changed = np.argwhere(np.abs(images[camera] - empty[camera]).max(axis=2) > 0)[:, ::-1]
    ends = place(tick * SWEEP_SECONDS - mount.lead_us / 1e6) + ahead * np.array([1j, -1j])
    corners = projectors[camera]([[ends[0].real, ends[0].imag, 2.5], [ends[1].real, ends[1].imag, 0]])
    np.testing.assert_allclose([changed.min(axis=0) - 0.25, changed.max(axis=0) + 0.25], corners, atol=0.8)


def test_what_is_hidden_leaves_no_trace():
    wall = Thing("wall", (0.3, 8, 3), 10 + 0j, 0.0)
    far_off, behind, before = (
        photographs(wall, Thing("car", (4.5, 1.9, 1.6), complex(x), 1.0))[0] for x in (2000, 16, 7)
    )
    np.testing.assert_array_equal(behind, far_off)
    assert (np.abs(before - far_off)[0].max(axis=2) > 20).sum() > 3000


def test_markings_follow_the_street(cpu_level):
    images, (project, *_) = photographs()

    def brightness(left):
        places, _ = ROAD.place(np.linspace(41, 44, 6), left)
        x, y = np.rint(project(np.column_stack([places.real, places.imag, np.zeros(6)]))).astype(int).T
        return images[0, y, x].mean()

    for line in (0, LANE_WIDTH, -LANE_WIDTH):
        assert brightness(line) > 1.4 * max(brightness(line - 0.8), brightness(line + 0.8))
