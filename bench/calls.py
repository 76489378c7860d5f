"""Calls for a race to time."""

import torch


def training_call(forward, leaves, upstream):
    """A call that returns the output and the leaves' gradients."""
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]

    def call():
        out = forward(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, upstream)

    return call
