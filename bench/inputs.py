"""Point clouds for the benchmarks: real sweeps from `$SCATR_TEST_DATA` or the GPU pack, else seeded ones."""

import os
from functools import cache
from pathlib import Path

import numpy as np

from scatr.errors import ScatrError

SWEEP_FOLDER = "nuscenes-mini-cut/samples/LIDAR_TOP"
PACKED_SWEEPS = Path(__file__).resolve().parent.parent / "gpu-pack" / "sweeps"
SIZES = (35_000, 350_000, 3_500_000)  # one sweep, the paper's ten, and ten times that
SWEEP_INTERVAL_S = 0.05
VOXEL_M, RANGE_M, MAX_POINTS = (0.075, 0.075, 0.2), (-54, -54, -5, 54, 54, 3), 10  # the paper's voxels


@cache
def sweep_files() -> list[Path]:
    data = os.environ.get("SCATR_TEST_DATA")
    if not data:
        return sorted(PACKED_SWEEPS.glob("*.pcd.bin"))
    if files := sorted(Path(data, SWEEP_FOLDER).glob("*.pcd.bin")):
        return files
    raise ScatrError(f"SCATR_TEST_DATA is set, but {Path(data, SWEEP_FOLDER)} holds no sweep")


def source_name() -> str:
    return f"{len(sweep_files())} real nuScenes sweeps" if sweep_files() else "seeded"


def _seeded_sweep(rng: np.random.Generator) -> np.ndarray:
    """32 beams, 1.8 m above flat ground, amid walls at random distances."""
    azimuth = np.linspace(0, 2 * np.pi, 1085, endpoint=False)[:, None]
    slope = np.tan(np.radians(np.linspace(-30.7, 10.7, 32)))
    wall_m = rng.lognormal(3, 0.7, 31).repeat(35)[:, None]
    ground_m = np.where(slope < 0, -1.8 / slope, np.inf)
    reach_m = np.minimum(wall_m, ground_m) + rng.normal(0, 0.02, (1085, 32))
    columns = [reach_m * np.cos(azimuth), reach_m * np.sin(azimuth), reach_m * slope]
    return np.stack([*columns, rng.uniform(0, 255, reach_m.shape), 0 * reach_m], -1).reshape(-1, 5)


def point_cloud(count: int, seed: int = 0) -> np.ndarray:
    """float32 [count, 5]: x, y, z, intensity and age in seconds, of consecutive sweeps laid over each other.

    Each stays in its sensor's frame. One that is used again is shifted, so that it fills new voxels.
    """
    rng, files = np.random.default_rng(seed), sweep_files()
    sweeps: list[np.ndarray] = []
    while not sweeps or sum(map(len, sweeps)) < count:
        if files:
            sweep = np.fromfile(files[(seed + len(sweeps)) % len(files)], np.float32).reshape(-1, 5)
            if len(sweeps) >= len(files):
                sweep[:, :2] += rng.uniform(-2, 2, 2)
        else:
            sweep = _seeded_sweep(rng)
        sweep[:, 4] = len(sweeps) * SWEEP_INTERVAL_S
        sweeps.append(sweep)
    return np.concatenate(sweeps, dtype=np.float32)[:count]
