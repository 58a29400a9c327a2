"""Copies that keep, or impose, a tensor's strides."""

from collections.abc import Sequence

import torch


def with_strides(tensor: torch.Tensor, strides: Sequence[int] | None = None) -> torch.Tensor:
    """A copy under `strides`, or under its own. They may leave gaps or repeat elements."""
    strides = tensor.stride() if strides is None else strides
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu")
    once = tuple(slice(None) if stride else slice(1) for stride in strides)
    result[once].copy_(tensor[once])
    return result
