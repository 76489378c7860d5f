"""Detections and tracks as people write them."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest

from scatr.data.box_table import read_box_table
from scatr.errors import ScatrError
from scatr.metrics import read_submission
from tests.results.drives import HEADER, amota, box, link, parked, write_boxes, write_drive


@pytest.fixture
def usual():
    """The tracks of the parked cars in `drive/`."""
    return link(write_boxes("boxes.csv", parked(ids=False)), write_drive("drive"))


@pytest.mark.parametrize(
    ("header", "edit"),
    [
        (HEADER, lambda row: row.replace(".npy", "")),
        (HEADER, lambda row: "drive/" + row.replace(".npy", ".NPY")),
        (HEADER, lambda row: row.replace(",,", ",-1,")),
        (HEADER, lambda row: row.replace(",,", ",7,")),
        (f"# {HEADER}", str),
        (f"# scan, class, x, y, z, width, length, height, yaw: see below\n{HEADER}", str),
        (f"{HEADER},note", lambda row: f'{row},"two\nlines, really"'),
    ],
)
def test_other_spellings_of_detections_give_the_same_tracks(usual, header, edit):
    assert len(usual) == 18
    assert link(write_boxes("other.csv", map(edit, parked(ids=False)), header), "drive") == usual


def test_a_scan_without_a_row_is_empty():
    drive = write_drive("drive", 3)
    marked = link(write_boxes("marked.csv", [box(0), "1.npy", box(2)]), drive)
    assert link(write_boxes("unmarked.csv", [box(0), box(2)]), drive) == marked


def test_rows_for_scans_between_frames_are_skipped_with_a_notice(caplog):
    drive = write_drive("drive", settings="every = 2")
    assert {row["scan"] for row in link(write_boxes("boxes.csv", parked()), drive)} == {
        "0.npy",
        "2.npy",
        "4.npy",
    }
    assert "skipping 3 scan(s)" in caplog.text


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ([HEADER, box(0), box("O.npy")], "has no scan O.npy"),
        ([box(0), HEADER, box(1)], "line 1: this box is above the header"),
        (
            [f"{HEADER},note", f'{box(0)},"6 inches', box(1) + ",", f'{box(2)},7"'],
            "line 2: an unclosed quote",
        ),
        ([HEADER.replace("scan,id", "id,scan"), "#2,0.npy,car,1,1,1,1,1,1,0"], "line 2: .*id starts with #"),
        ([f"{HEADER},cls_score,iou_score", f"{box(0)},0.5,0.5"], "cls_score and iou_score"),
        ([f"{HEADER},coordinates", f"{box(0)},sensor", f"{box(1)},world"], "line 3: coordinates"),
    ],
)
def test_no_row_is_lost_or_misread_in_silence(lines, cause):
    refusal = link(write_boxes("boxes.csv", lines[1:], lines[0]), write_drive("drive"))
    with pytest.raises(ScatrError, match=cause):
        raise ScatrError(refusal)


def test_a_row_that_is_commented_out_is_counted(caplog):
    caplog.set_level(logging.INFO, "scatr")
    assert len(read_submission(write_boxes("boxes.csv", ["# a remark", box(0), f"#{box(1)}"])).boxes) == 1
    assert "skipping 1 row(s)" in caplog.text


@pytest.mark.parametrize(
    "names", ["track_id,Confidence,vel_x,vel_y", "Object ID,detection_score,velocity_x,v_y"]
)
def test_optional_columns_under_their_other_names(names):
    header = f"{HEADER.replace(',id', '')},{names}"
    boxes = read_submission(write_boxes("t.csv", [box(0).replace(",,", ",") + ",5,0.25,1,2"], header)).boxes
    assert (boxes.ids.tolist(), boxes.scores.tolist(), boxes.velocities.tolist()) == ([5], [0.25], [[1, 2]])


def test_each_class_has_its_own_ids():
    rows = [box(scan, 1) for scan in (0, 1)] + [box(scan, 1, -8, 12, "pedestrian") for scan in (4, 5)]
    drive = write_drive("drive", labels=[*rows, *(box(scan, 2, 6, -9, "pedestrian") for scan in range(6))])
    assert amota(drive / "labels.csv", drive) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"velocity": None},
        {"velocity": [0, 0, 0], "attribute_name": "moving"},
        {"sample_token": "", "attribute_name": None, "num_pts": "many"},
        {"tracking_id": 1, "tracking_name": "car", "tracking_score": None},
    ],
)
def test_json_fields_that_linking_does_not_use_may_be_absent_or_odd(change):
    drive = write_drive("drive", 2)
    least = {"translation": [10, 4, -1], "size": [2, 4, 1.6], "rotation": [1, 0, 0, 0]}
    least |= {"detection_name": "car", "detection_score": 0.5}
    for fields in (least, least | change):
        Path("boxes.json").write_text(json.dumps({"results": {"0": [fields], "1.npy": [fields]}}))
        assert [(row["scan"], row["id"]) for row in link("boxes.json", drive)] == [
            ("0.npy", "0"),
            ("1.npy", "0"),
        ]


def test_simpletrack_reports_its_filters_velocity():
    boxes = write_boxes("boxes.csv", [box(scan, x=2.5 * scan) for scan in range(8)])
    last = link(boxes, write_drive("drive", 8), tracker="simpletrack")[-1]
    np.testing.assert_allclose([float(last["vx"]), float(last["vy"])], [5, 0], atol=0.1)


def test_linking_and_scoring_need_no_scan_files(usual):
    bare = write_drive("bare", scans=False, labels=parked())
    assert link("boxes.csv", bare) == usual
    assert amota("tracks.csv", bare) == 1


@pytest.mark.parametrize(
    ("named", "scans"),
    [
        (["000.bin", "003.bin"], ["000.bin", "001.bin", "002.bin", "003.bin"]),
        (["s7", "s10"], ["s7", "s8", "s9", "s10"]),
        (["0", "2"], ["0", "1", "2", "3"]),
        (["7.5", "7.25", "8", "10"], ["7.25", "7.5", "8", "10"]),
        (["1", "2"], None),
        (["a", "b"], None),
    ],
)
def test_absent_scans_are_told_from_their_numbers_or_refused(named, scans):
    found = link(write_boxes("boxes.csv", map(box, named)), write_drive("bare", 4, scans=False))
    assert [row["scan"] for row in found] == scans if scans else "has 4 lines, but the boxes name 2" in found


def test_a_users_conventions():
    rows = [box(0, 1, name="Van"), box(0, 2, -8, 12, "Person"), box(0, 3, 6, -9, "Pallet")]
    tracks = write_boxes("tracks.csv", [box(0, 1), box(0, 2, -8, 12, "person"), box(0, 9, 0, -20)])
    settings = 'rename = { van = "car", PERSON = "pedestrian" }\nuntracked = ["pallet"]\n'
    assert amota(tracks, write_drive("plain", labels=rows)) < 0.5
    assert amota(tracks, write_drive("near", labels=rows, settings=settings + "ranges = { car = 15 }")) == 1
    assert (
        amota(tracks, write_drive("ahead", labels=rows, settings=settings + "field_of_view = [-90, 90]")) == 1
    )
    assert "Did you mean 'Pallet'" in amota(
        tracks, write_drive("typo", labels=rows, settings='untracked = ["Palet"]')
    )


@pytest.mark.parametrize(
    ("last_row", "cause"),
    [
        ("9;car;1,5;0;0;4;2;2;0;world", "x is '1,5': the file's numbers mix points and commas"),
        ("9;car;1.5;0;0;4;2;2;0;sensor", "coordinates must be world in every row"),
        ("0;car;1.5;0;0;4;2;2;0;world", "'0' has more than the limit"),
    ],
)
def test_the_last_row_of_a_long_table_must_agree_with_the_first(tmp_path, last_row, cause):
    rows = [f"{row // 500};car;{row}.5;0;0;4;2;2;0;world" for row in range(4500)]
    text = "\n".join(["scan;class;x;y;z;length;width;height;yaw;coordinates", *rows])
    (path := tmp_path / "boxes.csv").write_text(text)
    assert read_box_table(path).boxes[:, 0].tolist() == [row + 0.5 for row in range(4500)]
    path.write_text(f"{text}\n{last_row}")
    with pytest.raises(ScatrError, match=f"line 4502: {cause}"):
        read_box_table(path)
