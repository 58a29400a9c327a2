"""Stand-ins for the functions that torch traces to slow forms, or to other strides than eager's."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend import private
from opaque_backend.graph.cumprod import cumprod
from opaque_backend.graph.einsum import einsum


def formatted_like(input: Any, result: Any) -> Any:
    """Eager's kernel keeps an image channels-last."""
    # Asking any other tensor for its format could fix a symbolic size.
    if input.dim() < 4 or not statically_known_true(input.stride(1) == 1):
        return result
    return result.contiguous(memory_format=private.suggest_memory_format(input))


def _pad(input: Any, pad: Any, mode: str = "constant", value: Any = None) -> Any:
    if mode == "circular" and all(isinstance(width, int) and width >= 0 for width in pad):
        return _wrapped(input, pad)
    result = torch.nn.functional.pad(input, pad, mode, value)
    batched = input.dim() == len(pad) // 2 + 2
    return formatted_like(input, result) if batched and mode in ("reflect", "replicate") else result


def _wrapped(x: Any, pad: Any) -> Any:
    for dim, low, high in zip(reversed(range(x.dim())), pad[::2], pad[1::2], strict=False):
        x = torch.cat([x.narrow(dim, x.size(dim) - low, low), x, x.narrow(dim, 0, high)], dim)
    return x.contiguous()


def _roll(input: Any, shifts: Any, dims: Any = ()) -> Any:
    result = torch.roll(input, shifts, dims)
    return result if dims in ((), []) else formatted_like(input, result)


def _channel_shuffle(input: Any, groups: int) -> Any:
    return formatted_like(input, torch.channel_shuffle(input, groups))


# A name is that of a tensor's method.
STAND_INS: dict[Any, Callable[..., Any]] = {
    torch.einsum: einsum,
    torch.cumprod: cumprod,
    "cumprod": cumprod,
    private.pad: _pad,
    torch.nn.functional.pad: _pad,
    torch.roll: _roll,
    "roll": _roll,
    torch.channel_shuffle: _channel_shuffle,
}
