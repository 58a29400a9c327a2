"""Copies and views that keep, or impose, a tensor's strides."""

from collections.abc import Sequence
from typing import Any

import torch


def once(strides: Sequence[int]) -> tuple[slice, ...]:
    """An index that takes each element of a broadcast tensor once."""
    return tuple(slice(None if stride else 1) for stride in strides)


def with_strides(tensor: torch.Tensor, strides: Sequence[int] | None = None) -> torch.Tensor:
    """A copy under `strides`, or under its own. They may leave gaps or repeat elements."""
    strides = tensor.stride() if strides is None else strides
    result = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cpu")
    result[once(strides)].copy_(tensor[once(strides)])
    return result


def view_from(base: torch.Tensor, shape: Any, strides: Any, offset: int) -> torch.Tensor:
    """`as_strided`, with the offset counted from the base rather than from its storage."""
    return base.as_strided(shape, strides, base.storage_offset() + offset)
