"""Rough costs of lowered code, for decisions and reports."""

import functools
import math

import torch

from opaque_backend.graph.core import Function, Instr
from opaque_backend.graph.ir import Call
from opaque_backend.graph.plan import Region


def flops(function: Function) -> int:
    """The multiplications and additions of its products and convolutions."""
    return sum(2 * math.prod(instr.shape) * _terms(function, instr) for instr in function.body)


def _terms(function: Function, instr: Instr) -> int:
    if instr.op == "dot":
        return math.prod(function.body[instr.operands[0]].shape[dim] for dim in instr.attrs[0][0])
    if instr.op == "convolution":
        return math.prod(function.body[instr.operands[1]].shape[:-1])
    return 0


def products(call: Call) -> int:
    """The multiplications of a matrix product or a convolution of ATen's."""
    if call.name in ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm"):
        return int(math.prod(call.result.tensor.shape) * call.args[-1].tensor.shape[-2])
    if call.name in ("aten::convolution", "aten::convolution_backward"):
        return int(math.prod(small_image(call) + call.named_args()["weight"].tensor.shape[1:]))
    return 0


def small_image(convolution: Call) -> tuple[int, ...]:
    """The shape of the image that has one pixel for each window."""
    given = convolution.named_args()
    if given["transposed"]:
        return tuple(given["input"].tensor.shape)
    return tuple(given.get("grad_output", convolution.result).tensor.shape)


def core_seconds(region: Region) -> float:
    """At 100 GFLOP/s, and 10 GB/s for what it reads and returns."""
    moved = sum(value.tensor.nbytes for value in region.operands + region.results)
    if region.function is None:
        return moved / 1e10
    largest = max((math.prod(instr.shape) for instr in region.function.body), default=0)
    return flops(region.function) / 1e11 + max(moved, largest) / 1e10


@functools.cache
def multiplies_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
