import shutil

import msgspec
import numpy as np
import pytest

from scatr.data import open_dataset
from scatr.data.settings import ClipSettings
from scatr.data.sweeps import PointFormat, Sweep, check_files, frame_points, merge_sweeps
from scatr.errors import ScatrError
from tests.data.generated import write_nuscenes

TEN = PointFormat(sweeps=10)


def still(points, time=0.0):
    return Sweep(np.array(points, np.float32).reshape(-1, 4), np.eye(4), time)


@pytest.mark.parametrize(
    "layout", [np.ascontiguousarray, np.asfortranarray, lambda points: points.astype(float)]
)
def test_streamed_sweeps_give_the_same_bits_as_files(scenes, layout):
    scene, held = scenes[0], []
    for sweep in range(scene.frame_sweeps[2] + 1):
        time = 1e-6 * int(scene.sweeps.times_us[sweep])
        held.append(Sweep(layout(scene.sweeps.read(sweep)), scene.sweeps.world_from_lidar[sweep], time))
    np.testing.assert_array_equal(merge_sweeps(held, TEN), frame_points(scene, 2, TEN))


@pytest.mark.parametrize(
    ("point_format", "ages"),
    [(PointFormat(), [0]), (PointFormat(sweeps=2), [0, 0.1]), (TEN, [0, 0.1, 0.55])],
)
def test_sweeps_are_limited_by_count_and_age(point_format, ages):
    sweeps = [still([5, 0, 0, 9], 1.6e9 - age) for age in (4, 0.551, 0.55, 0.1, 0)]
    np.testing.assert_array_equal(merge_sweeps(sweeps, point_format)[:, 4], np.float32(ages))


def test_near_points_and_intensity():
    sweep = still([[0.9, -0.9, 5, 1], [1, 0, 0, 2], [0.5, -3, 0, 3]])
    before = sweep.points.copy()
    assert merge_sweeps([sweep], PointFormat()).tolist() == [[1, 0, 0, 2, 0], [0.5, -3, 0, 3, 0]]
    assert merge_sweeps([sweep], PointFormat(near=0))[:, 3].tolist() == [1, 2, 3]
    assert merge_sweeps([sweep], PointFormat(near=2, intensity=False)).tolist() == [[0.5, -3, 0, 0, 0]]
    np.testing.assert_array_equal(sweep.points, before)


@pytest.mark.parametrize("near", [0, 1])
@pytest.mark.filterwarnings("error")
def test_no_point_one_point_and_non_finite_points(near):
    point_format = PointFormat(sweeps=3, near=near)
    assert merge_sweeps([still([])], point_format).shape == (0, 5)
    bad = still([[np.nan, 5, 0, 1], [np.inf, 0, 0, 1], [5, 5, -np.inf, 1], [7, 7, 7, np.nan]], 0.25)
    merged = merge_sweeps([still([3, 4, 5, 6]), bad, still([], 0.5)], point_format)
    assert merged[np.isfinite(merged[:, :3]).all(axis=1)].tolist() == [[7, 7, 7, 0, 0.25], [3, 4, 5, 6, 0.5]]


def test_the_ring_column_is_not_read_as_time(scenes):
    assert not frame_points(scenes[0], 3, PointFormat())[:, 4].any()


def test_world_coordinates_in_the_millions(tmp_path):
    near, far = (
        open_dataset(write_nuscenes(tmp_path / str(origin), ["a"], frames=2, origin=origin)).scene("a")
        for origin in (0, 4e6)
    )
    np.testing.assert_allclose(frame_points(far, 1, TEN), frame_points(near, 1, TEN), rtol=0, atol=1e-5)


def test_missing_and_cut_sweeps_are_named(small, caplog):
    scenes = open_dataset(small).select(None, need_points=True)
    check_files(scenes, TEN)
    assert not caplog.records
    gone, cut = (small / scenes[1].sweeps.files[sweep] for sweep in (4, 15))
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:-3])
    with pytest.raises(ScatrError) as error:
        check_files(scenes, TEN)
    assert f"{gone.name} (missing)" in str(error.value)
    assert f"{cut.name} (cut short)" in str(error.value)
    check_files(scenes, PointFormat(sweeps=3))  # needs neither
    for frame, path in ((1, gone), (2, cut)):
        with pytest.raises(ScatrError, match=path.name):
            frame_points(scenes[1], frame, TEN)


def test_an_empty_file_is_a_frame_without_points_and_a_notice(small, caplog):
    scene = open_dataset(small).scene("scene-0061")
    (small / scene.sweeps.files[0]).write_bytes(b"")
    check_files([scene], PointFormat())
    assert scene.sweeps.files[0] in caplog.text
    assert frame_points(scene, 0, PointFormat()).shape == (0, 5)


def test_a_keyframes_only_download(small):
    shutil.rmtree(small / "sweeps")
    scenes = open_dataset(small).select(None, need_points=True)
    check_files(scenes, PointFormat())
    with pytest.raises(ScatrError, match=r"keyframes only.*sweeps = 1"):
        check_files(scenes, TEN)


def test_tables_that_link_keyframe_to_keyframe(mini_cut, caplog):
    scene = open_dataset(mini_cut).scene("scene-0061")
    check_files([scene], TEN)
    assert "at most 2 within 0.55 s" in caplog.text
    assert np.unique(frame_points(scene, 5, TEN)[:, 4]).tolist() == [0, pytest.approx(0.454804)]


@pytest.mark.parametrize(
    ("section", "values"),
    [
        (PointFormat, {"sweeps": 0}),
        (PointFormat, {"sweep": 2}),
        (PointFormat, {"near": float("nan")}),
        (ClipSettings, {"scale": [1.1, 0.9]}),
        (ClipSettings, {"paste": {"car": -1}}),
    ],
)
def test_bad_settings_are_refused(section, values):
    with pytest.raises(msgspec.ValidationError, match=next(iter(values))):
        msgspec.convert(values, section)
