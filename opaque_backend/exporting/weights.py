"""Safetensors as a stream inside an archive.

The safetensors package reads a whole file or a whole buffer, so it would hold the weights twice,
and it leaves them misaligned for XLA.
"""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

_DTYPES = {
    "BOOL": torch.bool,
    "BF16": torch.bfloat16,
    "C64": torch.complex64,
    "C128": torch.complex128,
}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_DTYPES |= {f"F{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)}
_DTYPES |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
_DTYPES |= {f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_CHUNK_BYTES = 1 << 22


def _chunks(tensor: torch.Tensor) -> Iterator[Any]:
    # Through DLPack, since .numpy() would leave the model's weight unable to resize.
    raw: Any = np.from_dlpack(tensor.reshape(-1).view(torch.uint8)) if tensor.numel() else b""
    return (
        memoryview(raw[start : start + _CHUNK_BYTES]) for start in range(0, len(raw), _CHUNK_BYTES)
    )


def written(tensors: Mapping[str, torch.Tensor]) -> Iterator[Any]:
    """The bytes of contiguous tensors, piece by piece."""
    header, offset = {}, 0
    for name, tensor in tensors.items():
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": _NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    yield struct.pack("<Q", len(text)) + text
    for tensor in tensors.values():
        yield from _chunks(tensor)


def read(take: Callable[[int], bytes], size: int) -> dict[str, torch.Tensor]:
    """`take(n)` gives the next bytes of a stream of `size`. No more than that is allocated."""
    (header_bytes,) = struct.unpack("<Q", take(8))
    if header_bytes > size - 8:
        raise ValueError("the weights' header claims more than the file holds")
    header, offset, tensors = json.loads(take(header_bytes)), 0, {}
    header.pop("__metadata__", None)
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        dtype, shape = _DTYPES[entry["dtype"]], entry["shape"]
        span = [offset, offset := offset + math.prod(shape) * dtype.itemsize]
        if entry["data_offsets"] != span or not span[0] <= offset <= size - 8 - header_bytes:
            raise ValueError(f"the weight {name!r} claims more than the file holds")
        tensors[name] = torch.empty(shape, dtype=dtype, device="cpu")
        for chunk in _chunks(tensors[name]):
            chunk[:] = take(len(chunk))
    return tensors
