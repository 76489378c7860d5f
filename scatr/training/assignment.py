"""Second Chance Assignment: which query answers for which object.

These are functions of tensors that know nothing of the model. Leading axes, written `...`, are free and
broadcast: layers, samples and query groups all go through one solver call. M objects, N queries.
"""

import math

import torch
from torch import Tensor

from scatr import ops

NO_ID = -1


def second_chance_assignment(
    cost: Tensor,  # [..., M, N]
    object_ids: Tensor,  # int64 [..., M]; NO_ID for padding
    query_ids: Tensor,  # int64 [..., N]: the ID that each query holds, or NO_ID
    is_proposal: Tensor,  # bool [..., N]; the others are track queries
    second_chance: bool = True,
) -> Tensor:
    """-> int64 [..., N]: each query's object, or -1 for background.

    A query that holds an ID gets that object, or nothing if it has gone. The objects left over are matched
    at least total cost to the proposals and, with `second_chance`, to the track queries that hold no ID.
    """
    *leading, objects, queries = cost.shape
    is_object = object_ids != NO_ID
    holds = (object_ids[..., None] == query_ids[..., None, :]) & is_object[..., None]
    is_held, holder = first_true(holds)
    left_over = is_object & ~is_held
    free = query_ids == NO_ID if second_chance else is_proposal
    problems = math.prod(leading)
    matched = ops.linear_assignment(
        cost.reshape(problems, objects, queries),
        left_over.expand(*leading, objects).reshape(problems, objects),
        free.expand(*leading, queries).reshape(problems, queries),
    )
    return invert(torch.where(is_held, holder, matched.view(*leading, objects)), queries)


def first_true(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each row has a True, and where. Inductor cannot compile `max` of bools for a CPU."""
    found, index = mask.int().max(-1)
    return found > 0, index


def invert(query_of_object: Tensor, queries: int) -> Tensor:
    """[..., M] -> [..., N]: each query's object. -1 means none on both sides."""
    *leading, objects = query_of_object.shape
    order = torch.arange(objects, device=query_of_object.device).expand_as(query_of_object)
    # Unmatched objects all land in a spare first column.
    return order.new_full((*leading, queries + 1), -1).scatter_(-1, query_of_object + 1, order)[..., 1:]


def assigned_ids(object_of_query: Tensor, object_ids: Tensor) -> Tensor:
    """[..., N] and [..., M] -> [..., N]: the ID that each query holds after an assignment."""
    padded = torch.nn.functional.pad(object_ids, (1, 0), value=NO_ID)
    return padded.expand(*object_of_query.shape[:-1], -1).gather(-1, object_of_query + 1)
