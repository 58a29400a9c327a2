"""Keeps a two-operand einsum whole, so that it lowers to one product with no transposes."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.core import inverse, permuted

_library = torch.library.Library("opaque_backend", "FRAGMENT")
_library.define(
    "contract(Tensor a, Tensor b, int[] a_summed, int[] b_summed, int[] a_batch, int[] b_batch)"
    " -> Tensor"
)


def _labels(a: torch.Tensor, b: torch.Tensor, *dims: Sequence[int]) -> tuple[list[int], ...]:
    """Subscripts of both operands and of the result: batch, then a's free, then b's free."""
    a_summed, b_summed, a_batch, b_batch = dims
    a_bound = [*a_summed, *a_batch]
    shared = dict(zip([*b_summed, *b_batch], a_bound, strict=True))
    right = [shared.get(dim, a.dim() + dim) for dim in range(b.dim())]
    free = [label for label in [*range(a.dim()), *right] if label not in a_bound]
    return list(range(a.dim())), right, [*a_batch, *free]


def _contract(a: torch.Tensor, b: torch.Tensor, *dims: Sequence[int]) -> torch.Tensor:
    left, right, result = _labels(a, b, *dims)
    return torch.einsum(a, left, b, right, result).contiguous()


def _contract_shape(a: torch.Tensor, b: torch.Tensor, *dims: Sequence[int]) -> torch.Tensor:
    return a.new_empty(permuted([*a.shape, *b.shape], _labels(a, b, *dims)[2]))


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.labels = _labels(*inputs)


def _contract_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    (a, b), (left, right, result) = ctx.saved_tensors, ctx.labels
    return (
        _product(grad, result, b, right, left),
        _product(a, left, grad, result, right),
        *[None] * 4,
    )


_library.impl("contract", _contract, "CompositeExplicitAutograd")
torch.library.register_fake("opaque_backend::contract", _contract_shape, lib=_library)
torch.library.register_autograd(
    "opaque_backend::contract", _contract_backward, setup_context=_save_operands, lib=_library
)


def _product(
    a: torch.Tensor, left: list[Any], b: torch.Tensor, right: list[Any], result: list[Any]
) -> torch.Tensor:
    batch = [label for label in result if label in left and label in right]
    summed = [label for label in left if label not in result]
    dims = ([side.index(x) for x in labels] for labels in (summed, batch) for side in (left, right))
    natural = batch + [label for label in left + right if label not in batch + summed]
    product: torch.Tensor = torch.ops.opaque_backend.contract(a, b, *dims)
    return product.permute([natural.index(label) for label in result])


def _subscripts(term: str, rank: int) -> list[Any]:
    """Letters, with an ellipsis spelled out as positions counted from its end."""
    before, dots, after = term.partition("...")
    return [*before, *(range(len(before) + len(after) - rank, 0) if dots else ()), *after]


def einsum(*args: Any, plain: Any = torch.einsum) -> torch.Tensor:
    """`torch.einsum`, through one op where the equation is a plain product of two tensors."""
    expected: torch.Tensor = plain(*args)
    equation, *operands = args
    operands = list(operands[0]) if isinstance(operands[0], list | tuple) else operands
    if not isinstance(equation, str) or len(operands) != 2:
        return expected
    a, b = operands
    if not (expected.dtype.is_floating_point and a.dtype == b.dtype == expected.dtype):
        return expected
    terms, arrow, output = equation.replace(" ", "").partition("->")
    left, right = map(_subscripts, terms.split(","), (a.dim(), b.dim()))
    if not arrow:
        output = "..." + "".join(sorted(x for x in terms if x.isalpha() and terms.count(x) == 1))
    result = _subscripts(output, expected.dim())
    shared = [label for label in left if label in right]
    is_product = (
        all(len(set(side)) == len(side) for side in (left, right))
        and all(label in shared or label in result for label in left + right)
        and any(label not in result for label in shared)
        and all(
            statically_known_true(a.shape[left.index(label)] == b.shape[right.index(label)])
            for label in shared
        )
    )
    if not is_product:
        return expected
    order = expected.dim_order()
    product = _product(a, left, b, right, result)
    return product.permute(order).contiguous().permute(inverse(order))


class WholeEinsums(torch.overrides.TorchFunctionMode):
    """Routes every `torch.einsum` in its scope through `einsum`."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (einsum if func is torch.einsum else func)(*args, **(kwargs or {}))
