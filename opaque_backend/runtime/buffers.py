"""Tensors over XLA's memory and XLA arrays over torch's, with no copy where layouts allow."""

import functools
import struct
from collections.abc import Sequence
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.errors import IslandError
from opaque_backend.graph.core import permuted
from opaque_backend.graph.ir import TensorType
from opaque_backend.graph.opaque import as_tensor
from opaque_backend.graph.strides import once, with_strides
from opaque_backend.runtime import _bridge
from opaque_backend.runtime.checkpoints import ALIGNMENT, move_out_of_checkpoint

_address, _strides = torch.Tensor.data_ptr, torch.Tensor.stride


def dlpack_layout(type: TensorType) -> bytes:
    """The type as `_bridge.capsule` takes it: DLPack's code and bits, the sizes, the strides."""
    dtype = type.dtype
    code = {torch.bool: 6, torch.bfloat16: 4, torch.uint8: 1}.get(dtype)
    code = code or (5 if dtype.is_complex else 2 if dtype.is_floating_point else 0)
    return pack_words([code, dtype.itemsize * 8, *type.shape, *type.strides])


def pack_words(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def as_held(type: TensorType, order: Sequence[int]) -> TensorType:
    """The type of a tensor over the XLA buffer of a value. It is `type` itself where it can be."""
    return type if type.order == tuple(order) else TensorType.dense(type.shape, type.dtype, order)


def restrided(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The tensor with plain values under `strides`. The stride of a lone element is free."""
    steps = zip(tensor.shape, tensor.stride(), strides, strict=True)
    if tensor.is_neg() or tensor.is_conj() or any(n > 1 and now != then for n, now, then in steps):
        return with_strides(tensor, strides)
    return tensor


def verified(result: Any, shape: Sequence[int | None], dtype: torch.dtype, op: str) -> torch.Tensor:
    """An island's result as a tensor, if it is what the fake kernel promised."""
    tensor = as_tensor(result)
    if isinstance(tensor, torch.Tensor):
        sizes = zip(shape, tensor.shape, strict=False)
        same_shape = tensor.dim() == len(shape) and all(n is None or n == m for n, m in sizes)
        if same_shape and tensor.dtype == dtype:
            return tensor
        actual = str(TensorType(tuple(tensor.shape), tensor.dtype, ()))
    else:
        actual = f"a {type(result).__name__}"
    raise IslandError(
        f"{op} returned {actual} where its fake kernel gives "
        f"{TensorType(tuple(shape), dtype, ())}. "
        "Make the two agree."
    )


def fed_type(type: TensorType, order: Sequence[int]) -> TensorType:
    """How an input lies in its XLA buffer. A dimension that only repeats is passed once."""
    sizes = [
        size if stride else min(size, 1)
        for size, stride in zip(type.shape, type.strides, strict=True)
    ]
    return TensorType.dense(permuted(sizes, order), type.dtype)


def fed_view(tensor: torch.Tensor, type: TensorType, order: Sequence[int]) -> torch.Tensor:
    return tensor[once(type.strides)].permute(tuple(order))


def array_over(device: Any, address: int, layout: bytes, *owner: Any) -> Any:
    capsule = _bridge.capsule(address, layout, *owner)
    return private.dlpack_managed_tensor_to_buffer(capsule, device, None)


class Feeder:
    """Shows a program its input tensors.

    The arrays own nothing and are remembered by address, so a weight costs a comparison for each
    call, is always read afresh, and is freed with its model.
    """

    def __init__(self, types: list[TensorType], orders: list[tuple[int, ...]], device: Any) -> None:
        self._types, self._orders, self._device = types, orders, device
        self._layouts = list(map(dlpack_layout, map(fed_type, types, orders)))
        # The strides with which a tensor's memory is already what XLA reads.
        self._ready = [
            type.strides if type.order == order and 0 not in type.shape else None
            for type, order in zip(types, orders, strict=True)
        ]
        # Activations come at a few addresses in turn.
        self._view = functools.lru_cache(2 * len(types))(functools.partial(array_over, device))
        self._last: tuple[list[Any], list[Any]] = ([None] * len(types), [None] * len(types))

    def arrays(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Valid for as long as the tensors are."""
        addresses: list[Any] = list(map(_address, tensors))
        strides = list(map(_strides, tensors))
        known, arrays = self._last
        if addresses == known and strides == self._ready:
            return arrays
        arrays, reusable = arrays.copy(), arrays.copy()
        for at, address in enumerate(addresses):
            if strides[at] == self._ready[at]:
                if address == known[at]:
                    continue
                tensor = tensors[at]
                if address % ALIGNMENT:
                    address = addresses[at] = move_out_of_checkpoint(tensor)
                if address and not address % ALIGNMENT and self._fits(at, tensor):
                    arrays[at] = reusable[at] = self._view(address, self._layouts[at])
                    continue
            copy = self._compact_copy(at, tensors[at])
            address, addresses[at] = copy.data_ptr() or ALIGNMENT, None
            arrays[at] = array_over(self._device, address, self._layouts[at], copy)
        self._last = addresses, reusable
        return arrays

    def _fits(self, at: int, tensor: torch.Tensor) -> bool:
        type = self._types[at]
        lazy = tensor.is_neg() or tensor.is_conj()
        return tensor.shape == type.shape and tensor.dtype == type.dtype and not lazy

    def _compact_copy(self, at: int, tensor: torch.Tensor) -> torch.Tensor:
        type = self._types[at]
        if tensor.shape != type.shape:
            raise ValueError(f"An input of type {type} has become {tuple(tensor.shape)}.")
        view = fed_view(tensor, type, self._orders[at])
        return torch.empty(view.shape, dtype=type.dtype, device="cpu").copy_(view)
