"""A running product whose gradient traces to a few ops. Torch 2.9 traces ten for each element."""

from typing import Any

import torch
from torch.autograd.forward_ad import unpack_dual

from opaque_backend import private


class _Cumprod(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int) -> torch.Tensor:
        products = x.cumprod(dim)
        ctx.save_for_backward(x, products)
        ctx.dim = dim
        return products

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        (x, products), dim = ctx.saved_tensors, ctx.dim

        def later_sums(factors: torch.Tensor) -> torch.Tensor:
            return (grad * factors).flip(dim).cumsum(dim).flip(dim)

        zeros = (x == 0).cumsum(dim)
        first_zero = (x == 0) & (zeros == 1)
        without_it = x.masked_fill(first_zero, 1).cumprod(dim)
        from_there = torch.where(first_zero, later_sums(without_it), 0)
        return torch.where(zeros == 0, later_sums(products) / x, from_there), None


def cumprod(input: Any, *args: Any, **kwargs: Any) -> Any:
    dims = [*args, *kwargs.values()]
    trains = input.requires_grad and input.is_floating_point()
    # Forward-mode derivatives and the transforms of torch.func need rules that the class lacks.
    transformed = private._are_functorch_transforms_active() or unpack_dual(input)[1] is not None
    if trains and not transformed and len(dims) == 1 and input.dim() and input.size(*dims) > 1:
        return _Cumprod.apply(input, *dims)
    return torch.cumprod(input, *args, **kwargs)
