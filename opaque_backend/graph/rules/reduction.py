"""Reductions, scans and sorts."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.array import Array, Unlowerable, emit, float_bits, full, iota, where
from opaque_backend.graph.rules.elementwise import is_nan
from opaque_backend.graph.rules.indexing import along, at_least_1d, gather
from opaque_backend.graph.rules.registry import aten, prims, rule, through_torch

_MAX_GAPS = 1 << 20
_MAX_WHOLE_FLOAT = 1 << 24


def _axes(x: Array, dims: Sequence[int] | int | None) -> list[int]:
    """An empty list of dimensions means all of them."""
    chosen = [dims] if isinstance(dims, int) else dims
    return sorted(map(x.axis, chosen)) if chosen and x.ndim else list(range(x.ndim))


def _accumulated(x: Array, dtype: torch.dtype | None) -> Array:
    return x.to(dtype or (x.dtype if x.dtype.is_floating_point else torch.int64))


def _total(
    combine: str, x: Array, dims: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    x = _accumulated(x, dtype)
    return x.widened().reduce(combine, _axes(x, dims), keepdim).to(x.dtype)


rule(aten.sum.default, aten.sum.dim_IntList)(functools.partial(_total, "add"))
rule(aten.prod.default, aten.prod.dim_int)(functools.partial(_total, "mul"))


@rule(prims.sum)
def sum_over(x: Array, dims: Sequence[int], *, output_dtype: Any = None) -> Array:
    return x.widened().reduce("add", dims).to(x.dtype)


def mean_over(x: Array, dims: Sequence[int], keepdim: bool = True) -> Array:
    return x.reduce("add", dims, keepdim) / math.prod(x.shape[dim] for dim in dims)


@rule(prims.var)
def variance(x: Array, dims: Sequence[int], correction: Any = 1, **_: Any) -> Array:
    centred = x.widened() - mean_over(x.widened(), dims)
    count = math.prod(x.shape[dim] for dim in dims)
    freedom = torch.sym_max(count - (correction if correction % 1 else int(correction)), 0)
    return ((centred * centred).reduce("add", dims) / freedom).to(x.dtype)


def extreme(combine: str, x: Array, dims: Any = None, keepdim: bool = False) -> Array:
    return x.widened().reduce(combine, _axes(x, dims), keepdim).to(x.dtype)


def extreme_with_index(
    combine: str, x: Array, dim: int, keepdim: bool = False
) -> tuple[Array, Array]:
    if not x.ndim:
        return x, full((), 0, torch.int64)
    dim = x.axis(dim)
    found = extreme(combine, x, dim, keepdim=True)
    # XLA's minimum of floats is several times as fast as that of integers.
    exact = statically_known_true(x.shape[dim] <= _MAX_WHOLE_FLOAT)
    positions = iota([x.shape[dim]], 0).to(torch.float32 if exact else torch.int64)
    candidates = where(x.eq(found) | is_nan(x), positions.spread(x.shape, [dim]), x.shape[dim])
    first = candidates.reduce("min", [dim], keepdim).to(torch.int64)
    return found.reshape(first.shape), first


def extreme_index(combine: str, x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    if dim is not None:
        return extreme_with_index(combine, x, dim, keepdim)[1]
    first = extreme_with_index(combine, x.reshape([x.size]), 0)[1]
    return first.reshape([1] * x.ndim if keepdim else [])


for _name in ("max", "min"):
    _whole = getattr(aten, f"a{_name}"), getattr(prims, f"a{_name}"), getattr(aten, _name).default
    rule(*_whole)(functools.partial(extreme, _name))
    rule(getattr(aten, _name).dim)(functools.partial(extreme_with_index, _name))
    rule(getattr(aten, f"arg{_name}"))(functools.partial(extreme_index, _name))


def _quantified(combine: str, x: Array, dims: Any = None, keepdim: bool = False) -> Array:
    axes = [] if dims in ([], ()) else _axes(x, dims)
    holds = x.to(torch.bool).reduce(combine, axes, keepdim)
    return holds.to(torch.uint8) if x.dtype == torch.uint8 else holds


rule(aten.any.default, aten.any.dim, aten.any.dims)(functools.partial(_quantified, "or"))
rule(aten.all.default, aten.all.dim, aten.all.dims)(functools.partial(_quantified, "and"))


@rule(aten.cumsum.default)
def cumsum(x: Array, dim: int, *, dtype: Any = None) -> Array:
    x = _accumulated(x, dtype)
    if x.dtype == torch.bool:
        raise Unlowerable("it accumulates booleans")
    if not x.ndim:
        return x
    return emit("cumsum", [x.widened()], x.shape, x.widened().dtype, x.axis(dim)).to(x.dtype)


@rule(aten._cdist_forward)
def distances(a: Array, b: Array, p: float, compute_mode: int | None) -> Array:
    gaps = abs(
        a.reshape((*a.shape[:-1], 1, a.shape[-1])) - b.reshape((*b.shape[:-2], 1, *b.shape[-2:]))
    )
    if gaps.size > _MAX_GAPS:
        raise Unlowerable("it would build every difference at once")
    return through_torch(torch.linalg.vector_norm, gaps, p, dim=-1)


def _sort_keys(x: Array) -> Array:
    """Integers in torch's order: the two zeros are equal, and NaN is the greatest."""
    if not x.dtype.is_floating_point:
        return x.to(torch.int32) if x.dtype.itemsize < 4 else x
    magnitude = float_bits(abs(x.widened()))
    signed = where(float_bits(x.widened()) < 0, -magnitude, magnitude)
    return where(is_nan(x), torch.iinfo(signed.dtype).max, signed)


@rule(aten.sort.default, aten.sort.stable)
def sort(x: Array, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    keys, dim = _sort_keys(at_least_1d(x)), x.axis(dim)
    order = emit("argsort", [~keys if descending else keys], keys.shape, torch.int64, dim)
    return gather(at_least_1d(x), along(order, dim)).reshape(x.shape), order.reshape(x.shape)


@rule(aten.topk.default)
def topk(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return tuple(
        part.slice(x.axis(dim), 0, k) if x.ndim else part for part in sort(x, dim, largest)
    )
