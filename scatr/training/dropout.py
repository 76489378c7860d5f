"""Track Query Dropout: which queries each group carries into the next frame."""

import torch
from torch import Tensor


def carried_queries(ranks: Tensor, count: int) -> Tensor:
    """ranks [B, G, N] -> indices [B, G, count].

    Group 0 carries its best, as in tracking. Every other group carries a uniform random draw, and so loses
    some of its tracks. Their objects are then left over in that group, where proposals must find them again.
    """
    keys = torch.cat([ranks[:, :1], torch.rand_like(ranks[:, 1:])], dim=1)
    return keys.topk(count, dim=-1).indices
