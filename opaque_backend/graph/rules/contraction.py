"""Matrix products, attention and convolution."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opaque_backend.graph.array import HALF_DTYPES, Array, Unlowerable, emit, iota, unary, where
from opaque_backend.graph.core import permuted
from opaque_backend.graph.einsum import einsum
from opaque_backend.graph.rules.normalisation import masked_weights
from opaque_backend.graph.rules.registry import aten, rule, through_torch
from opaque_backend.graph.rules.shape import flip

_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}


def _precision(x: Array) -> str:
    """Accelerators multiply in bfloat16 unless told otherwise."""
    if x.dtype == torch.bfloat16:
        return "default"
    relaxed = x.dtype == torch.float32
    return _PRECISIONS[torch.get_float32_matmul_precision()] if relaxed else "highest"


def dot(
    a: Array, b: Array, contracting: Sequence[Sequence[int]], batch: Sequence[Sequence[int]]
) -> Array:
    """A general product, left in float32 for 16-bit operands."""
    if a.dtype != b.dtype or a.dtype == torch.bool:
        raise Unlowerable(f"it multiplies {a.dtype} by {b.dtype}")
    shape = permuted(a.shape, batch[0])
    for x, *bound in zip((a, b), contracting, batch, strict=True):
        shape += permuted(x.shape, x.others([*bound[0], *bound[1]]))
    dims = (tuple(map(tuple, pair)) for pair in (contracting, batch))
    return emit("dot", [a.widened(), b.widened()], shape, a.widened().dtype, *dims, _precision(a))


@rule(torch.ops.opaque_backend.contract)
def contract(a: Array, b: Array, *dims: Sequence[int]) -> Array:
    return dot(a, b, dims[:2], dims[2:]).to(a.dtype)


@rule(aten.einsum)
def einsum_whole(equation: str, operands: list[Array], *, path: Any = None) -> Any:
    """Only an export reaches this. `torch.compile` has rewritten its einsums before autograd."""
    return through_torch(
        functools.partial(einsum, plain=aten.einsum.default.decompose), equation, operands
    )


def _product(a: Array, b: Array) -> Array:
    batch = range(max(b.ndim - 2, 0))
    return dot(a, b, ([a.ndim - 1], [len(batch)]), (batch, batch))


@rule(aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default, aten.vdot.default)
def matmul(a: Array, b: Array) -> Array:
    return _product(a, b).to(a.dtype)


def _plus(bias: Array, product: Array, beta: Any, alpha: Any) -> Array:
    total = product if alpha == 1 else product * alpha
    if beta != 0:
        total = total + (bias.widened() if beta == 1 else bias.widened() * beta)
    return total.to(bias.dtype)


@rule(aten.addmm.default, aten.baddbmm.default, aten.addmv.default)
def addmm(bias: Array, a: Array, b: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    return _plus(bias, _product(a, b), beta, alpha)


@rule(aten.addbmm.default)
def addbmm(bias: Array, a: Array, b: Array, *, beta: Any = 1, alpha: Any = 1) -> Array:
    return _plus(bias, dot(a, b, ([0, 2], [0, 1]), ([], [])), beta, alpha)


_HEADS = ([0, 1], [0, 1])


def _grouped(x: Array, key: Array) -> Array:
    """Stacks the query heads that share a key head, so that no key is repeated."""
    batch, heads, length, width = x.shape
    return x.reshape((batch, key.shape[1], heads // key.shape[1] * length, width))


def _scores(query: Array, key: Array, causal: bool, mask: Array | None, scale: float) -> Array:
    scores = dot(_grouped(query, key), key, ([3], [3]), _HEADS)
    scores = scores.reshape((*query.shape[:3], key.shape[2])) * scale
    if mask is not None:
        scores = scores + mask.to(scores.dtype)
    if causal:
        scores = where(iota(scores.shape, 3) <= iota(scores.shape, 2), scores, -math.inf)
    return scores


def _weighted(weights: Array, values: Array, shape: Sequence[Any]) -> Array:
    return dot(_grouped(weights, values), values, ([3], [2]), _HEADS).reshape(shape)


@rule(aten._scaled_dot_product_flash_attention_for_cpu)
def attention(
    query: Array,
    key: Array,
    value: Array,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, Array]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights, total, peak = masked_weights(_scores(query, key, causal, attn_mask, scale), -1)
    result = _weighted(weights, value.widened(), query.shape) * (1 / total)
    return result.to(query.dtype), (peak + unary("log", total)).reshape(query.shape[:3])


@rule(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def attention_backward(
    grad: Array,
    query: Array,
    key: Array,
    value: Array,
    result: Array,
    log_total: Array,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None = None,
    scale: float | None = None,
) -> tuple[Array, ...]:
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = _scores(query, key, causal, attn_mask, scale)
    weights = unary("exp", scores - log_total.reshape((*log_total.shape, 1)))
    along_result = (grad.widened() * result.widened()).reduce("add", [3], keepdim=True)
    grad_weights = dot(_grouped(grad, key), value, ([3], [3]), _HEADS).reshape(scores.shape)
    grad_scores = weights * (grad_weights - along_result) * scale

    def over_queries(left: Array, right: Array) -> Array:
        return dot(_grouped(left, key), _grouped(right.widened(), key), ([2], [2]), _HEADS)

    grads = (
        _weighted(grad_scores, key.widened(), query.shape),
        over_queries(grad_scores, query),
        over_queries(weights, grad),
    )
    return tuple(part.to(query.dtype) for part in grads)


def per_axis(values: Sequence[int], axes: int) -> tuple[int, ...]:
    return tuple(values) * (axes // len(values))


def _convolve(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: Sequence[tuple[Any, Any]],
    input_dilation: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Array:
    if not x.dtype.is_floating_point:
        raise Unlowerable("it convolves integers")
    shape = [x.shape[0], kernel.shape[0]]
    for axis, (low, high) in enumerate(padding):
        extent = (x.shape[axis + 2] - 1) * input_dilation[axis] + low + high
        shape.append((extent - (kernel.shape[axis + 2] - 1) * dilation[axis]) // strides[axis] + 1)
    geometry = map(tuple, (strides, padding, input_dilation, dilation))
    dtype = torch.float32 if x.dtype in HALF_DTYPES else x.dtype
    operands = [x.widened(), kernel.widened()]
    return emit("convolution", operands, shape, dtype, *geometry, groups, _precision(x))


def _swap_channels(x: Array, groups: int) -> Array:
    """From (groups * a, b, ...) to (groups * b, a, ...)."""
    first, second, *window = x.shape
    split = x.reshape((groups, first // groups, second, *window))
    swapped = split.transpose([0, 2, 1, *range(3, split.ndim)])
    return swapped.reshape((groups * second, first // groups, *window))


@rule(aten.convolution.default)
def convolution(
    x: Array,
    kernel: Array,
    bias: Array | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    axes = x.ndim - 2
    strides, padding, dilation = (per_axis(v, axes) for v in (strides, padding, dilation))
    ones = (1,) * axes
    if transposed:
        reach = [(kernel.shape[a + 2] - 1) * dilation[a] - padding[a] for a in range(axes)]
        extra = per_axis(output_padding, axes)
        widths = [(low, low + more) for low, more in zip(reach, extra, strict=True)]
        mirrored = flip(_swap_channels(kernel, groups), range(2, x.ndim))
        result = _convolve(x, mirrored, ones, widths, strides, dilation, groups)
    else:
        result = _convolve(x, kernel, strides, [(p, p) for p in padding], ones, dilation, groups)
    if bias is not None:
        result = result + bias.widened().spread(result.shape, [1])
    return result.to(x.dtype)


@rule(aten.convolution_backward.default)
def convolution_backward(
    grad: Array,
    x: Array,
    kernel: Array,
    bias_sizes: Any,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    axes = x.ndim - 2
    strides, padding, dilation = (per_axis(v, axes) for v in (strides, padding, dilation))
    # A transposed convolution is the gradient of a plain one, with these two roles swapped.
    large, small = (grad, x) if transposed else (x, grad)
    unreached = [
        large.shape[a + 2]
        + 2 * padding[a]
        - (small.shape[a + 2] - 1) * strides[a]
        - (kernel.shape[a + 2] - 1) * dilation[a]
        - 1
        for a in range(axes)
    ]
    geometry = strides, padding, dilation, not transposed, unreached, groups
    grad_x = convolution(grad, kernel, None, *geometry)
    for axis in range(2, x.ndim):
        grad_x = grad_x.slice(axis, 0, x.shape[axis])

    def channels_first(array: Array) -> Array:
        return array.transpose([1, 0, *range(2, array.ndim)])

    # The batch is summed over, so it takes the place of the channels within each group.
    images = channels_first(_swap_channels(channels_first(large), groups))
    widths = [(pad, pad - spare) for pad, spare in zip(padding, unreached, strict=True)]
    grad_kernel = _convolve(
        images, channels_first(small), dilation, widths, (1,) * axes, strides, groups
    )
    grad_bias = grad.widened().reduce("add", grad.others([1]))
    grads = grad_x, channels_first(grad_kernel), grad_bias
    return tuple(
        part.to(x.dtype) if want else None for part, want in zip(grads, wanted, strict=True)
    )
