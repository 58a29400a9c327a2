"""Softmax and the normalisation layers whose decomposition in torch is slow or inexact."""

import math
from collections.abc import Sequence
from typing import Any

from opaque_backend.graph.array import Array, scalar, unary, where
from opaque_backend.graph.rules.elementwise import in_float32
from opaque_backend.graph.rules.reduction import mean_over
from opaque_backend.graph.rules.registry import aten, rule


def _axes(x: Array, dim: int) -> list[int]:
    return [x.axis(dim)] if x.ndim else []


def _shifted(x: Array, dim: int) -> Array:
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


def _moments(x: Array, dims: Sequence[int]) -> tuple[Array, Array]:
    """The mean and the biased variance, in two passes so that a large mean does no harm."""
    mean = mean_over(x.widened(), dims)
    centred = x.widened() - mean
    return mean, mean_over(centred * centred, dims)


def _normalised(
    x: Array, mean: Array, scale: Array, weight: Array | None, bias: Array | None
) -> Array:
    result = (x.widened() - mean) * scale
    if weight is not None:
        result = result * weight.widened()
    if bias is not None:
        result = result + bias.widened()
    return result.to(x.dtype)


@rule(aten.native_layer_norm.default)
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    mean, variance = _moments(x, range(x.ndim - len(shape), x.ndim))
    scale = unary("rsqrt", variance + eps)
    return _normalised(x, mean, scale, weight, bias), mean, scale


def _per_channel(x: Array, vector: Array | None) -> Any:
    return None if vector is None else vector.widened().spread(x.shape, [1])


@rule(aten.native_group_norm.default)
def group_norm(x: Array, weight: Array | None, bias: Array | None, *sizes: Any) -> Any:
    batch, channels, _, groups, eps = sizes
    split = (batch, groups, channels // groups)

    def by_group(values: Array) -> Array:
        # Pixels come first: in a channels-last image, a group's few channels fill no vector.
        return mean_over(mean_over(values, range(2, x.ndim), False).reshape(split), [2], False)

    def spread(statistic: Array) -> Array:
        return statistic.spread(split, [0, 1]).reshape((batch, channels)).spread(x.shape, [0, 1])

    mean = by_group(x.widened())
    centred = x.widened() - spread(mean)
    scale = unary("rsqrt", by_group(centred * centred) + eps)
    affine = _per_channel(x, weight), _per_channel(x, bias)
    return _normalised(x, spread(mean), spread(scale), *affine), mean, scale


@rule(aten._native_batch_norm_legit_functional.default)
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Any,
    running_variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> tuple[Array, ...]:
    if training:
        mean, variance = (m.reshape([x.shape[1]]) for m in _moments(x, x.others([1])))
    else:
        mean, variance = running_mean.widened(), running_variance.widened()
    scale = 1 / unary("sqrt", variance + eps)
    gain = scale if weight is None else scale * weight.widened()
    mean_, gain_, bias_ = (_per_channel(x, vector) for vector in (mean, gain, bias))
    result = _normalised(x, mean_, gain_, None, bias_)
    if training and running_mean is not None:
        count = scalar(x.size // x.shape[1], variance.dtype)
        running_mean = running_mean.widened() * (1 - momentum) + mean * momentum
        unbiased = variance * count / (count - 1)
        running_variance = running_variance.widened() * (1 - momentum) + unbiased * momentum
    return result, mean, scale, running_mean, running_variance


@rule(aten._native_batch_norm_legit_no_training.default)
def batch_norm_in_inference(
    x: Array, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any
) -> Any:
    return batch_norm(x, weight, bias, mean, variance, False, *rest)[:3]


@rule(aten._native_batch_norm_legit.no_stats)
def batch_norm_without_statistics(x: Array, weight: Any, bias: Any, *rest: Any) -> Any:
    return batch_norm(x, weight, bias, None, None, *rest)[:3]


@rule(aten.batch_norm.default)
def batch_norm_layer(x: Array, *args: Any) -> Any:
    *_, running_mean, _, training, _, _, _ = args
    # Functionalisation leaves this op in a graph only where it updates nothing.
    return NotImplemented if training and running_mean is not None else batch_norm(x, *args[:7])[0]


@rule(aten._weight_norm_interface_backward.default)
def weight_norm_backward(grad: Array, v: Array, gain: Array, norm: Array, dim: int) -> Any:
    grad, direction, norm = grad.widened(), v.widened(), norm.widened()
    along = (grad * direction).reduce("add", v.others([dim]), keepdim=True) / norm
    grad_v = (grad - direction * (along / norm)) * (gain.widened() / norm)
    return grad_v.to(v.dtype), along.to(gain.dtype)
