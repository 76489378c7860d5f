"""Registers a kernel with torch.library."""

from collections.abc import Callable
from typing import Any

import torch


def register(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Define `scatr::name` for every device. `fake` infers the outputs' shapes. Returns the op."""
    torch.library.define(f"scatr::{name}", schema, tags=torch.Tag.pt2_compliant_tag)
    torch.library.impl(f"scatr::{name}", "default", run)
    torch.library.register_fake(f"scatr::{name}", fake)
    return getattr(torch.ops.scatr, name).default
