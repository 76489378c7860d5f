import json

import numpy as np
import pytest

from bench import inputs, report
from bench.harness import Peer, PeerResult, Race, Result
from bench.timing import Timing


def test_absent_and_wrong_peers_are_listed_but_not_timed():
    def absent():
        raise ImportError("No module named 'rival'")

    race = Race("cpu", 1, quick=True)
    peers = [Peer("wrong", lambda: lambda: 2), Peer("absent", absent), Peer("right", lambda: lambda: 1)]
    with pytest.raises(AssertionError):
        race.run("op", "case", lambda: 1, peers=peers, check=np.testing.assert_equal, items=1, unit="calls")
    outcomes = [(peer.note.partition(":")[0], peer.timing is not None) for peer in race.results[0].peers]
    assert outcomes == [("FAILED", False), ("skipped", False), ("", True)]


def test_gpu_targets_are_judged_by_device_time(tmp_path):
    peers = [PeerResult("slow", 2, Timing(4e-3, 3e-3)), PeerResult("fast", 2, Timing(9e-3, 1.5e-3))]
    result = Result("op", "case", "cuda", 1, Timing(4e-3, 1e-3), 5000, "points", 0.5, 2e-3, peers)
    report.save([result], False, tmp_path)
    slow, fast, wall = (
        row
        for row in (tmp_path / "bench.md").read_text().splitlines()
        if row[:1] == "|" and ": m" in row.lower()
    )
    assert all(
        cell in slow for cell in ("1.00 ms (4.00 ms)", "5.0M points/s", "50%", "3.00x (1.00x)", "2x: met")
    )
    assert "2x: MISSED" in fast
    assert "2 ms: MISSED" in wall
    assert json.loads((tmp_path / "bench.json").read_text())["results"][0]["timing"]["device_s"] == 1e-3


def test_clouds_are_seeded_without_real_data(monkeypatch):
    monkeypatch.setattr(inputs, "sweep_files", list)
    cloud = inputs.point_cloud(50_000)
    assert (cloud.shape, cloud.dtype) == ((50_000, 5), np.float32)
    assert np.isfinite(cloud).all()
    np.testing.assert_array_equal(cloud, inputs.point_cloud(50_000))
    assert not np.array_equal(cloud, inputs.point_cloud(50_000, seed=1))
