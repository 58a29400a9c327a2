"""Matrix products and attention."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opaque_backend.graph.array import Array, Unlowerable, emit, iota, unary, where
from opaque_backend.graph.core import permuted
from opaque_backend.graph.einsum import einsum
from opaque_backend.graph.rules.normalisation import masked_weights
from opaque_backend.graph.rules.registry import aten, rule, through_torch

_PRECISIONS = {"highest": "highest", "high": "high", "medium": "default"}


def precision(x: Array) -> str:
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
    return emit("dot", [a.widened(), b.widened()], shape, a.widened().dtype, *dims, precision(a))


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
