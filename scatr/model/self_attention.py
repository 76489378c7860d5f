"""Attention among the queries of one group."""

import math

import torch
from torch import Tensor, nn

from scatr.model.settings import ModelSettings


class SelfAttention(nn.Module):
    """One attention block, with its residual connection and normalisation."""

    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        width, self.heads = settings.width, settings.heads
        self.decoupled = settings.decoupled_attention
        inner = 2 * width if self.decoupled else width
        self.query = nn.Linear(inner, inner)
        self.key = nn.Linear(inner, inner, bias=False)
        self.value = nn.Linear(width, inner)
        self.output = nn.Linear(inner + 2 * self.heads * settings.distance_bias, width)
        self.dropout = nn.Dropout(settings.dropout)
        self.norm = nn.LayerNorm(width)
        self.log_rates = None  # per metre, one for each head
        if settings.distance_bias:
            self.log_rates = nn.Parameter(torch.linspace(math.log(1.5), math.log(0.1), self.heads))

    def forward(
        self,
        features: Tensor,  # [S, N, C], S being independent sets
        embedding: Tensor,  # [S, N, C]
        centres: Tensor,  # [S, N, 2]
        keys: int,  # only the first so many queries are attended to
        allowed: Tensor | None = None,  # bool [S, N, keys]
    ) -> Tensor:
        placed = torch.cat([features, embedding], dim=-1) if self.decoupled else features + embedding
        query, key, value = (
            values.unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for values in (self.query(placed), self.key(placed[:, :keys]), self.value(features[:, :keys]))
        )
        mask = None if allowed is None else allowed[:, None]
        if self.log_rates is None:
            dropout = self.dropout.p if self.training else 0.0
            mixed = nn.functional.scaled_dot_product_attention(query, key, value, mask, dropout)
        else:
            mixed = near_attention(query, key, value, centres, self.log_rates.exp(), mask)
        return self.norm(features + self.dropout(self.output(mixed.transpose(1, 2).flatten(2))))


def near_attention(
    query: Tensor,  # [S, H, N, D]
    key: Tensor,  # [S, H, M, D]
    value: Tensor,  # [S, H, M, D]
    centres: Tensor,  # [S, N, 2], in metres; the first M are the keys'
    rates: Tensor,  # [H], per metre
    allowed: Tensor | None,  # bool [S, 1, N, M]
) -> Tensor:
    """Attention whose logits fall with distance -> [S, H, N, D + 2].

    The last two channels are the way from the query to the mean centre of what it attended to. With them
    a track query can step onto a proposal, which absolute position embeddings take long to learn.
    """
    with torch.autocast(query.device.type, enabled=False):
        x, y = centres[:, None].unbind(-1)
        keys = key.shape[2]
        distance = (
            (x[..., None] - x[..., None, :keys]).square_() + (y[..., None] - y[..., None, :keys]).square_()
        ).sqrt_()
        logits = (query.float() * query.shape[-1] ** -0.5) @ key.float().mT
        logits = torch.addcmul(logits, distance, -rates[:, None, None])
        if allowed is not None:
            logits = logits.masked_fill(~allowed, -math.inf)
        placed = torch.cat([value.float(), centres[:, None, :keys].expand(-1, len(rates), -1, -1)], dim=-1)
        mixed, target = (logits.softmax(-1) @ placed).split([value.shape[-1], 2], dim=-1)
        return torch.cat([mixed, (target - centres[:, None]) * rates[:, None, None]], dim=-1)
