"""Ops that make a tensor from sizes and scalars."""

from collections.abc import Sequence
from typing import Any

import torch

from opaque_backend.graph.array import Array, Unlowerable, full, iota, require
from opaque_backend.graph.rules.registry import aten, prims, rule


def _filled(shape: Sequence[Any], value: Any, dtype: torch.dtype) -> Array:
    if isinstance(value, float) and not dtype.is_floating_point and not abs(value) < 2**63:
        raise Unlowerable(f"{value} does not fit {dtype}")
    return full(shape, value, dtype)


@rule(aten.full.default)
def filled(shape: Sequence[Any], value: Any, *, dtype: Any = None, **_: Any) -> Array:
    natural = {bool: torch.bool, float: torch.get_default_dtype()}.get(type(value), torch.int64)
    return _filled(shape, value, dtype or natural)


@rule(aten.scalar_tensor, prims.scalar_tensor)
def scalar_tensor(value: Any, *, dtype: Any = None, **_: Any) -> Array:
    return _filled((), value, dtype or torch.get_default_dtype())


@rule(aten.zeros.default, aten.empty.memory_format, aten.empty_strided, aten.empty_permuted)
@rule(aten._efficientzerotensor, prims.empty_strided, prims.empty_permuted)
def zeros(shape: Sequence[Any], *_: Any, dtype: Any = None, **__: Any) -> Array:
    return full(shape, 0, dtype or torch.get_default_dtype())


@rule(aten.full_like, aten.zeros_like, aten.empty_like, aten.fill, prims.fill)
def filled_like(x: Array, value: Any = 0, *, dtype: Any = None, **_: Any) -> Array:
    return _filled(x.shape, value, dtype or x.dtype)


rule(aten.zero)(filled_like)


@rule(aten.ones_like)
def ones_like(x: Array, **options: Any) -> Array:
    return filled_like(x, 1, **options)


@rule(prims.iota)
def progression(length: Any, *, start: Any, step: Any, dtype: torch.dtype, **_: Any) -> Array:
    return (iota([length], 0) * step + start).to(dtype)


@rule(aten.linspace, aten.logspace)
def evenly_spaced(*_: Any, dtype: Any = None, **__: Any) -> Any:
    if dtype is not None and not dtype.is_floating_point:
        raise Unlowerable("its decomposition rounds to integers differently")
    return NotImplemented


@rule(aten._assert_tensor_metadata)
def already_checked(*_: Any, **__: Any) -> None:
    """Tracing has compared the metadata, and guards keep it so."""


@rule(aten._assert_scalar)
def holds(condition: Any, message: str) -> None:
    if not condition:
        raise Unlowerable(message)


@rule(aten._assert_async)
def holds_everywhere(condition: Array, message: str = "Expected a nonzero value") -> None:
    require(condition.to(torch.bool), message)
