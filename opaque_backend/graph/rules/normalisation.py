"""Softmax and the normalisation layers whose decomposition in torch is slow or inexact."""

import math
from collections.abc import Sequence

from opaque_backend.graph.array import Array, unary, where
from opaque_backend.graph.rules.elementwise import in_float32
from opaque_backend.graph.rules.reduction import mean_over
from opaque_backend.graph.rules.registry import aten, rule


def _axes(x: Array, dim: int) -> list[int]:
    return [x.axis(dim)] if x.ndim else []


def _shifted(x: Array, dim: int) -> Array:
    # A NaN that the maximum drops still reaches the sum.
    return x - x.reduce("max", _axes(x, dim), keepdim=True)


@rule(aten._softmax.default)
@in_float32
def softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    weights = unary("exp", _shifted(x, dim))
    return weights * (1 / weights.reduce("add", _axes(x, dim), keepdim=True))


@rule(aten._log_softmax.default)
@in_float32
def log_softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    shifted = _shifted(x, dim)
    return shifted - unary("log", unary("exp", shifted).reduce("add", _axes(x, dim), keepdim=True))


def masked_weights(scores: Array, dim: int) -> tuple[Array, Array, Array]:
    """A softmax's weights, their sum and the shift. A row that is all masked weighs nothing."""
    peak = scores.reduce("max", _axes(scores, dim), keepdim=True)
    peak = where(peak.eq(-math.inf), 0, peak)
    weights = unary("exp", scores - peak)
    total = weights.reduce("add", _axes(scores, dim), keepdim=True)
    return weights, where(total.eq(0), 1, total), peak


@rule(aten._safe_softmax.default)
def safe_softmax(x: Array, dim: int, dtype: None = None) -> Array:
    x = x.to(dtype or x.dtype)
    weights, total, _ = masked_weights(x.widened(), dim)
    return (weights * (1 / total)).to(x.dtype)


@rule(aten.native_layer_norm.default)
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    dims = range(x.ndim - len(shape), x.ndim)
    mean = mean_over(x.widened(), dims)
    centred = x.widened() - mean
    scale = unary("rsqrt", mean_over(centred * centred, dims) + eps)
    result = centred * scale
    if weight is not None:
        result = result * weight.widened()
    if bias is not None:
        result = result + bias.widened()
    return result.to(x.dtype), mean, scale
