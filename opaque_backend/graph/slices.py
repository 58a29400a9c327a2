"""Computes each slice of an outer product by itself, where a loop reads one slice a turn.

The whole is far larger than its factors, and would be written out only to be read once.
"""

import collections
import functools
import math

from opaque_backend.graph.builder import Builder, Labelled, rewritten
from opaque_backend.graph.core import ELEMENTWISE, Instr, permuted

_MIN_SLICES, _MIN_ELEMENTS = 4, 1 << 16
# Each slice repeats them.
_MAX_OPS = 8


def with_slices_first(code: Labelled) -> Labelled:
    body, outputs = code[0]
    # For what is computed from broadcasts alone, how many ops that takes.
    costs: dict[int, int] = {}
    readers = collections.defaultdict(list)
    for at, instr in enumerate(body):
        if instr.op == "broadcast" and all(isinstance(size, int) for size in instr.shape):
            costs[at] = 0
        elif instr.op in ELEMENTWISE and all(operand in costs for operand in instr.operands):
            costs[at] = 1 + sum(costs[operand] for operand in instr.operands)
        for operand in instr.operands:
            readers[operand].append(at)

    def only_sliced(whole: int) -> bool:
        parts, size = permuted(body, readers[whole]), math.prod(body[whole].shape)
        if whole in outputs or len(parts) < _MIN_SLICES or size < _MIN_ELEMENTS:
            return False
        known = all(part.op == "slice" and _is_static(part) for part in parts)
        return known and sum(math.prod(part.shape) for part in parts) <= size

    def sliced(builder: Builder, at: int, moved: list[int]) -> int:
        return _sliced(builder, body[at], moved[body[at].operands[0]])

    wholes = (at for at, cost in costs.items() if 0 < cost <= _MAX_OPS and only_sliced(at))
    return rewritten(code, {at for whole in wholes for at in readers[whole]}, sliced)


def _is_static(part: Instr) -> bool:
    return all(isinstance(bound, int) for bounds in part.attrs for bound in bounds)


def _sliced(builder: Builder, part: Instr, whole: int) -> int:
    source = builder.body[whole]
    if source.op == "broadcast":
        shape, *bounds = (permuted(each, source.attrs[0]) for each in (part.shape, *part.attrs))
        operands = [builder.add(Instr("slice", source.operands, (*bounds,), shape, source.dtype))]
    else:
        operands = list(map(functools.partial(_sliced, builder, part), source.operands))
    return builder.add(source._replace(operands=tuple(operands), shape=part.shape))
