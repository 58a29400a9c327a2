"""Rough costs of lowered code, for decisions and reports."""

import math

from opaque_backend.graph.core import Function, Instr
from opaque_backend.graph.plan import Region


def flops(function: Function) -> int:
    """The multiplications and additions of its products and convolutions."""
    return sum(2 * math.prod(instr.shape) * _terms(function, instr) for instr in function.body)


def _terms(function: Function, instr: Instr) -> int:
    if instr.op == "dot":
        return math.prod(function.body[instr.operands[0]].shape[dim] for dim in instr.attrs[0][0])
    if instr.op == "convolution":
        return math.prod(function.body[instr.operands[1]].shape[1:])
    return 0


def core_seconds(region: Region) -> float:
    """At 100 GFLOP/s, and 10 GB/s for what it reads and returns."""
    moved = sum(value.tensor.nbytes for value in region.operands + region.results)
    return (flops(region.function) if region.function else 0) / 1e11 + moved / 1e10
