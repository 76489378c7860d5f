"""Levelling: the model sees heights above the ground, whatever the sensor's tilt and the street's slope."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from scatr.data.sensor import MODEL_HEIGHT_M
from scatr.model.backbones.lidar import PointBatch
from scatr.model.queries import Motion
from scatr.model.settings import ModelSettings
from scatr.ops import _native
from scatr.ops.fused import can_fuse

CELLS = 32  # a side, in the grid of lowest points
FINE = 4  # the ground is then interpolated onto a grid this much finer
EMPTY = 1e3  # m: the lowest point of a cell that has none
# Round by round, the residual in metres at which a cell's weight falls to a quarter.
PLANE_TOLERANCES, LOCAL_TOLERANCES = (2.0, 1.0, 0.5, 0.3), (0.5, 0.3, 0.2)
NEAR, SMOOTHING = 15.0, 5.0  # m: the range of the cells that count most, and the blur of the local fit


class Ground(NamedTuple):
    rise: Tensor  # [B, Y, X]: metres above a level plane at the height that models are trained for
    origin: Tensor  # [2]
    extent: Tensor  # [2]

    def under(self, places: Tensor, samples: Tensor) -> Tensor:
        """The rise [...] at `places` [..., 2 or more], which belong to `samples` [...]."""
        return self.rise.take(_cells(places, samples, self.origin, self.extent, CELLS * FINE))

    def lift(self, boxes: Tensor, sign: float = 1.0) -> Tensor:
        """Box states [..., B, G, N, 10], moved up by the rise under each, or down."""
        samples = torch.arange(len(self.rise), device=boxes.device)[:, None, None]
        return boxes + nn.functional.pad(sign * self.under(boxes.detach(), samples)[..., None], (2, 7))


class Leveller(nn.Module):
    """Fits a robust plane to the lowest point of each cell, and then a smooth surface to what is left."""

    origin: Tensor
    extent: Tensor
    basis: Tensor
    nearness: Tensor
    blur: Tensor

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        origin, extent = torch.tensor(settings.point_range[:2]), torch.tensor(settings.extent[:2])
        centres = (
            origin[:, None] + extent[:, None] * (torch.arange(CELLS) + 0.5) / CELLS
        ) / NEAR  # [2, CELLS]
        x, y = torch.meshgrid(*centres, indexing="xy")
        blur = (-0.5 * ((centres[:, None] - centres[..., None]) * NEAR / SMOOTHING) ** 2).exp()
        constants = {
            "origin": origin,
            "extent": extent,
            "basis": torch.stack([x, y, torch.ones_like(x)], dim=-1).flatten(0, 1),
            "nearness": (1 + x * x + y * y).flatten() ** -2,
            "blur": blur * (blur > 1e-10),  # subnormal products are slow
        }
        for name, value in constants.items():
            self.register_buffer(name, value, persistent=False)

    @torch.no_grad()
    def forward(self, batch: PointBatch) -> tuple[PointBatch, Ground]:
        """The points with their ground made level, and that ground."""
        if not can_fuse(batch.points):
            return self.twin(batch)
        rise = batch.points.new_empty(batch.size, CELLS * FINE, CELLS * FINE)
        points = batch.points.new_empty(batch.points.shape)
        given = batch.points.contiguous(), _native.contiguous(batch.samples, "int32")
        grid = self.origin, self.extent, MODEL_HEIGHT_M
        fit = self.basis, self.nearness, self.blur, PLANE_TOLERANCES, LOCAL_TOLERANCES
        _native.call("level_ground", *given, *grid, *fit, rise, points)
        return batch._replace(points=points), Ground(rise, self.origin, self.extent)

    def twin(self, batch: PointBatch) -> tuple[PointBatch, Ground]:
        """In plain PyTorch, what csrc/points/cpu_ground.cpp does on a CPU."""
        with torch.autocast(batch.points.device.type, enabled=False):
            cells = _cells(batch.points, batch.samples, self.origin, self.extent, CELLS * FINE)
            ground = Ground(self._fit(self._lowest(batch, cells)), self.origin, self.extent)
        points = batch.points.clone()
        points[:, 2] -= ground.rise.take(cells)
        return batch._replace(points=points), ground

    def _lowest(self, batch: PointBatch, cells: Tensor) -> Tensor:
        """The lowest point in each cell of the fine grid [B, Y, X], as a rise."""
        side = CELLS * FINE
        heights = (batch.points[:, 2] + MODEL_HEIGHT_M).nan_to_num(EMPTY, EMPTY, EMPTY)
        lowest = heights.new_full((batch.size * side * side,), EMPTY).scatter_reduce_(
            0, cells, heights, "amin"
        )
        return lowest.view(-1, side, side)

    def _fit(self, fine: Tensor) -> Tensor:
        """Iteratively reweighted least squares. With no points, the ground is where it is said to be."""
        lowest = _coarse_minima(fine).flatten(1)
        plane = torch.zeros_like(lowest)
        prior = 0.01 * torch.eye(3, device=lowest.device)
        for tolerance in PLANE_TOLERANCES:
            weighted = self.basis.T * (_trust(lowest - plane, tolerance) * self.nearness)[:, None]
            terms, _ = torch.linalg.solve_ex(weighted @ self.basis + prior, weighted @ lowest[..., None])
            plane = (self.basis @ terms)[..., 0]

        plane = _refined(plane.view(-1, CELLS, CELLS))
        residual = _coarse_minima(
            fine - plane
        )  # taken again, as on a slope the lowest point is at a cell's edge
        local = torch.zeros_like(residual)
        for tolerance in LOCAL_TOLERANCES:
            trust = _trust(residual - local, tolerance)
            total, weight = self.blur[1] @ torch.stack([trust * residual, trust]) @ self.blur[0]
            local = total / (weight + 0.3)  # where little ground is seen, the plane holds
        return plane + _refined(local)


def keeping_heights(motion: Motion) -> Motion:
    """The motion of levelled boxes, whose heights do not change as the ego pitches and climbs."""
    pose = motion.current_from_previous.clone()
    pose[:, 2] = 0
    pose[:, 2, 2] = 1
    return motion._replace(current_from_previous=pose)


def _coarse_minima(fine: Tensor) -> Tensor:
    """[B, CELLS, CELLS]. The fine grid's rim is left out, since it holds all that is out of range."""
    return -nn.functional.max_pool2d(-fine[:, 1:-1, 1:-1], FINE, padding=1)


def _refined(coarse: Tensor) -> Tensor:
    return nn.functional.interpolate(coarse[:, None], scale_factor=FINE, mode="bilinear")[:, 0]


def _trust(residual: Tensor, tolerance: float) -> Tensor:
    """A cell above the fit is trusted less than one below, since its lowest point may be on an object."""
    return (1 + (torch.maximum(2 * residual, -residual) / tolerance).square()).square().reciprocal()


def _cells(places: Tensor, samples: Tensor, origin: Tensor, extent: Tensor, side: int) -> Tensor:
    """Flat indices into [B, side, side]. Places out of range, or not finite, fall in the rim."""
    x, y = (
        ((places[..., axis] - origin[axis]) * (side / extent[axis])).nan_to_num_().clamp_(0, side - 1).int()
        for axis in range(2)
    )
    return ((samples * side + y) * side + x).long()
