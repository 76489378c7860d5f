"""The box state that queries carry: x, y, z, log length, log width, log height, sin, cos, vx, vy."""

import torch
from torch import Tensor

STATE_SIZE = 10
CENTRE, SIZE, HEADING, VELOCITY = slice(0, 3), slice(3, 6), slice(6, 8), slice(8, 10)


def encode_boxes(boxes: Tensor, velocities: Tensor) -> Tensor:
    """Boxes [..., 7] as in `scatr.geometry` and velocities [..., 2] -> states [..., 10]."""
    yaw = boxes[..., 6:]
    log_size = boxes[..., SIZE].clamp(min=0.01).log()
    return torch.cat([boxes[..., CENTRE], log_size, yaw.sin(), yaw.cos(), velocities], dim=-1)


def decode_boxes(states: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `encode_boxes`."""
    yaw = torch.atan2(states[..., 6:7], states[..., 7:8])
    size = states[..., SIZE].clamp(-5, 5).exp()
    return torch.cat([states[..., CENTRE], size, yaw], dim=-1), states[..., VELOCITY]


def advance_boxes(states: Tensor, current_from_previous: Tensor, elapsed: Tensor) -> Tensor:
    """Move states [B, G, N, 10] by their velocities for `elapsed` [B] seconds, then by a pose [B, 4, 4]."""
    pose = current_from_previous[:, None, None]

    def rotate(vectors: Tensor) -> Tensor:  # no matmul, which autocast and TF32 would round
        size = vectors.shape[-1]
        return (pose[..., :size, :size] * vectors[..., None, :]).sum(-1)

    travel = torch.nn.functional.pad(states[..., VELOCITY], (0, 1)) * elapsed[:, None, None, None]
    centre = rotate(states[..., CENTRE] + travel) + pose[..., :3, 3]
    heading = rotate(states[..., HEADING].flip(-1)).flip(-1)
    return torch.cat([centre, states[..., SIZE], heading, rotate(states[..., VELOCITY])], dim=-1)
