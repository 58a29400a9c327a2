"""Computes an outer product in the order, or in the slices, that it is read in.

The whole is far larger than its factors, and would be written out only to be read once.
"""

import collections
import math
from collections.abc import Callable, Iterator, Sequence

from opaque_backend.graph.builder import Builder, Labelled, rewritten
from opaque_backend.graph.core import ELEMENTWISE, Function, Instr, permuted

_MIN_SLICES, _MIN_ELEMENTS = 4, 1 << 16
_MIN_UNCACHED_ELEMENTS = 1 << 19
# Each slice repeats them.
_MAX_OPS = 8


def with_outer_products_as_read(code: Labelled) -> Labelled:
    return _with_readers_first(_with_readers_first(code, _one_transpose), _separate_slices)


def _one_transpose(whole: Instr, readers: Sequence[Instr]) -> bool:
    large = math.prod(whole.shape) >= _MIN_UNCACHED_ELEMENTS
    return large and [reader.op for reader in readers] == ["transpose"]


def _separate_slices(whole: Instr, parts: Sequence[Instr]) -> bool:
    known = len(parts) >= _MIN_SLICES and all(p.op == "slice" and _is_static(p) for p in parts)
    return known and sum(math.prod(part.shape) for part in parts) <= math.prod(whole.shape)


def _with_readers_first(code: Labelled, suits: Callable[..., bool]) -> Labelled:
    body, readers = code[0].body, collections.defaultdict(list)
    for at, instr in enumerate(body):
        for operand in instr.operands:
            readers[operand].append(at)

    def read_first(builder: Builder, at: int, moved: list[int]) -> int:
        return _from_factors(builder, body[at], moved[body[at].operands[0]])

    wholes = (at for at in _outer_products(code[0]) if suits(body[at], permuted(body, readers[at])))
    return rewritten(code, {at for whole in wholes for at in readers[whole]}, read_first)


def _outer_products(function: Function) -> Iterator[int]:
    # For what is computed from broadcasts alone, how many ops that takes.
    costs: dict[int, int] = {}
    for at, instr in enumerate(function.body):
        if instr.op == "broadcast" and all(isinstance(size, int) for size in instr.shape):
            costs[at] = 0
        elif instr.op in ELEMENTWISE and all(operand in costs for operand in instr.operands):
            costs[at] = 1 + sum(costs[operand] for operand in instr.operands)
            large = math.prod(instr.shape) >= _MIN_ELEMENTS
            if large and costs[at] <= _MAX_OPS and at not in function.outputs:
                yield at


def _is_static(part: Instr) -> bool:
    return all(isinstance(bound, int) for bounds in part.attrs for bound in bounds)


def _from_factors(builder: Builder, read: Instr, whole: int) -> int:
    source = builder.body[whole]
    if source.op != "broadcast":
        operands = [_from_factors(builder, read, operand) for operand in source.operands]
    elif read.op == "transpose":
        return builder.transpose(whole, *read.attrs)
    else:
        shape, *bounds = (permuted(each, source.attrs[0]) for each in (read.shape, *read.attrs))
        operands = [builder.add(Instr("slice", source.operands, (*bounds,), shape, source.dtype))]
    return builder.add(source._replace(operands=tuple(operands), shape=read.shape))
