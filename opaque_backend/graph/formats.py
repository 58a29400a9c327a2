"""Functions whose kernels keep an image channels-last, though torch traces them as contiguous."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend import private


def _formatted_like(input: Any, result: Any) -> Any:
    # Asking any other tensor for its format could fix a symbolic size.
    if input.dim() < 4 or not statically_known_true(input.stride(1) == 1):
        return result
    return result.contiguous(memory_format=private.suggest_memory_format(input))


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    result = torch.nn.functional.pad(input, pad, mode, value)
    batched = input.dim() == len(pad) // 2 + 2
    return (
        _formatted_like(input, result) if batched and mode in ("reflect", "replicate") else result
    )


def _roll(input: Any, shifts: Any, dims: Any = ()) -> Any:
    result = torch.roll(input, shifts, dims)
    return result if dims in ((), []) else _formatted_like(input, result)


def _channel_shuffle(input: Any, groups: int) -> Any:
    return _formatted_like(input, torch.channel_shuffle(input, groups))


KEEPING_FORMAT: dict[Any, Callable[..., Any]] = {
    private.pad: _pad,
    torch.nn.functional.pad: _pad,
    torch.roll: _roll,
    "roll": _roll,
    torch.channel_shuffle: _channel_shuffle,
}
