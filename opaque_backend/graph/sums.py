"""Merges the long sums that autograd builds for a loop, where each turn adds its own term.

Products become one longer product, and slices padded with zeros become one concatenation.
"""

import collections
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from opaque_backend.graph.builder import Builder, Labelled, rewritten
from opaque_backend.graph.core import Instr, permuted

_MIN_TERMS = 3


def with_merged_sums(code: Labelled) -> Labelled:
    body, outputs = code[0]
    reads = collections.Counter([*outputs, *(at for instr in body for at in instr.operands)])
    addends = {at for instr in body if instr.op == "add" for at in instr.operands if reads[at] == 1}
    groups: dict[int, dict[Any, list[int]]] = {}
    for root, instr in enumerate(body):
        if instr.op == "add" and root not in addends:
            kinds = collections.defaultdict(list)
            for term in _terms(body, root, addends):
                kinds[_kind(body, body[term]) if term in addends else None].append(term)
            if any(kind and len(terms) >= _MIN_TERMS for kind, terms in kinds.items()):
                groups[root] = kinds

    def total(builder: Builder, at: int, moved: list[int]) -> int:
        merged: list[int] = []
        for kind, terms in groups[at].items():
            parts = [body[t]._replace(operands=permuted(moved, body[t].operands)) for t in terms]
            merge = _MERGES[kind[0]] if kind and len(terms) >= _MIN_TERMS else None
            merged += merge(builder, parts, kind[1]) if merge else permuted(moved, terms)
        return functools.reduce(lambda *two: builder.add(body[at]._replace(operands=two)), merged)

    return rewritten(code, groups, total)


def _terms(body: Sequence[Instr], root: int, addends: set[int]) -> Iterator[int]:
    pending = list(reversed(body[root].operands))
    while pending:
        at = pending.pop()
        if at in addends and body[at].op == "add":
            pending += reversed(body[at].operands)
        else:
            yield at


def _kind(body: Sequence[Instr], term: Instr) -> Any:
    """What the terms that can merge have in common."""
    operands = permuted(body, term.operands)
    if not all(isinstance(size, int) for part in (term, *operands) for size in part.shape):
        return None
    if term.op == "dot" and len(term.attrs[0][0]) == 1:
        cheaper = sum(math.prod(part.shape) for part in operands) < math.prod(term.shape)
        return ("dot", term.attrs) if cheaper else None
    if term.op == "pad" and (operands[1].op, *operands[1].attrs) == ("constant", "0.0"):
        (dim, (low, high, gaps)), *others = ((d, w) for d, w in enumerate(term.attrs[0]) if any(w))
        return None if others or gaps or min(low, high) < 0 else ("pad", dim)
    return None


def _joined(builder: Builder, parts: Sequence[int], dim: int) -> int:
    first, size = builder.body[parts[0]], sum(builder.body[at].shape[dim] for at in parts)
    shape = (*first.shape[:dim], size, *first.shape[dim + 1 :])
    return builder.add(Instr("concatenate", tuple(parts), (dim,), shape, first.dtype))


def _one_product(builder: Builder, dots: list[Instr], attrs: Any) -> list[int]:
    sides = zip(zip(*(dot.operands for dot in dots), strict=True), attrs[0], strict=True)
    operands = tuple(_joined(builder, parts, dim) for parts, (dim,) in sides)
    return [builder.add(dots[0]._replace(operands=operands))]


def _side_by_side(builder: Builder, pads: list[Instr], dim: int) -> list[int]:
    """One pad for each run of slices that follow on from each other."""
    runs: list[list[Instr]] = []
    ending_at: dict[int, list[list[Instr]]] = collections.defaultdict(list)
    for pad in sorted(pads, key=lambda pad: pad.attrs[0][dim]):
        low, high, _ = pad.attrs[0][dim]
        if not ending_at[low]:
            runs.append([])
            ending_at[low].append(runs[-1])
        run = ending_at[low].pop()
        run.append(pad)
        ending_at[pad.shape[dim] - high].append(run)
    merged = []
    for first, *rest in runs:
        if rest:
            widths = list(first.attrs[0])
            widths[dim] = (widths[dim][0], *rest[-1].attrs[0][dim][1:])
            joined = _joined(builder, [pad.operands[0] for pad in (first, *rest)], dim)
            first = first._replace(operands=(joined, first.operands[1]), attrs=(tuple(widths),))
        merged.append(builder.add(first))
    return merged


_MERGES = {"dot": _one_product, "pad": _side_by_side}
