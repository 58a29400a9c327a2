"""Batch norm in training, on channels-last images.

ATen adds up such an image pixel by pixel in float32, which loses three digits. Here its kernels
take each column of pixels for channels of their own, and the columns are combined afterwards.
"""

import dataclasses
from typing import Any

import torch

from opaque_backend.graph.channels_last import is_channels_last
from opaque_backend.graph.ir import Call, Graph

aten: Any = torch.ops.aten


def _by_column(image: Any) -> Any:
    return image.movedim(1, -1).reshape(-1, image.shape[-1] * image.shape[1])


def _forward(x: Any, weight: Any, bias: Any, *rest: Any) -> tuple[Any, ...]:
    running_mean, running_variance, _, momentum, eps = rest
    channels = x.shape[1]
    means, variances = torch.batch_norm_update_stats(_by_column(x), None, None, 0.0)
    between, mean = torch.var_mean(means.view(-1, channels), 0, correction=0)
    variance = variances.view(-1, channels).mean(0).add_(between)
    unbiased = momentum / (1 - channels / x.numel())
    return (
        torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0],
        mean,
        (variance + eps).rsqrt_(),
        (running_mean * (1 - momentum)).add_(mean, alpha=momentum),
        (running_variance * (1 - momentum)).add_(variance, alpha=unbiased),
    )


def _backward(grad: Any, x: Any, weight: Any, *rest: Any) -> tuple[Any, ...]:
    _, _, mean, scale, _, eps, _ = rest
    channels, columns = x.shape[1], x.shape[-1]
    statistics = (vector.expand(columns, -1).flatten() for vector in (mean, scale))
    _, *sums = aten.native_batch_norm_backward.default(
        _by_column(grad),
        _by_column(x),
        None,
        None,
        None,
        *statistics,
        True,
        eps,
        [False, True, True],
    )
    grad_weight, grad_bias = (part.view(-1, channels).sum(0) for part in sums)
    gain = scale if weight is None else scale * weight
    share = gain * (-channels / x.numel())
    slope, offset = grad_weight * scale * share, grad_bias * share
    grad_x = torch.native_batch_norm(x, slope, offset, mean, torch.ones_like(mean), False, 0, 0)[0]
    return grad_x.addcmul_(grad, gain.view(-1, *[1] * (x.dim() - 2))), grad_weight, grad_bias


_BY_COLUMN = {
    aten._native_batch_norm_legit_functional.default: _forward,
    aten.native_batch_norm_backward.default: _backward,
}
# Sums of fewer pixels than this lose no more than a convolution's own do.
_MIN_PIXELS = 2048


def _exact(call: Call) -> Call:
    if not (call.placed and call.target in _BY_COLUMN):
        return call
    given = call.named_args()
    type, training = given["input"].tensor, given.get("training", given.get("train"))
    long = type.dtype == torch.float32 and type.nbytes >= 4 * _MIN_PIXELS * type.shape[1]
    affected = training and long and is_channels_last(given["input"])
    return dataclasses.replace(call, target=_BY_COLUMN[call.target]) if affected else call


def with_exact_batch_norms(graph: Graph) -> Graph:
    return graph.with_calls(list(map(_exact, graph.calls)))
