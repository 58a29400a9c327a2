"""Padding that mirrors or repeats an edge. Torch's decompositions gather each element."""

import functools
from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.array import Array, concatenate
from opaque_backend.graph.rules.registry import aten, rule
from opaque_backend.graph.rules.shape import flip


def _margins(mirrors: bool, x: Array, pad: Sequence[Any]) -> list[tuple[int, Any, Any]] | None:
    """Each padded dimension and its two widths, if all only add and are known to fit."""
    margins = list(zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False))
    for dim, *widths in margins:
        if not all(isinstance(width, int) and width >= 0 for width in widths):
            return None
        if not statically_known_true(x.shape[dim] > mirrors * max(widths)):
            return None
    return margins


def _edge(mirrors: bool, size: Any, width: int, high: bool) -> tuple[Any, int]:
    """The first index and the count of the elements that fill a margin."""
    skipped, count = (1, width) if mirrors else (0, 1)
    return size - skipped - count if high else skipped, count


def padded(mirrors: bool, x: Array, pad: Sequence[Any]) -> Any:
    if (margins := _margins(mirrors, x, pad)) is None:
        return NotImplemented
    for dim, *widths in margins:
        parts = [x]
        for high, width in enumerate(widths):
            if width:
                edge = x.slice(dim, *_edge(mirrors, x.shape[dim], width, bool(high)))
                parts.insert(2 * high, flip(edge, [dim]).expand(x.resized(dim, width)))
        x = concatenate(parts, dim)
    return x


def padded_backward(mirrors: bool, grad: Array, x: Array, pad: Sequence[Any]) -> Any:
    if (margins := _margins(mirrors, x, pad)) is None:
        return NotImplemented
    grad = grad.widened()
    for dim, *widths in reversed(margins):
        size = x.shape[dim]
        total = grad.slice(dim, widths[0], size)
        for high, width in enumerate(widths):
            if width:
                margin = grad.slice(dim, widths[0] + size if high else 0, width)
                edge = flip(margin, [dim]) if mirrors else margin.reduce("add", [dim], True)
                first, count = _edge(mirrors, size, width, bool(high))
                total = total + edge.pad({dim: (first, size - first - count, 0)}, 0)
        grad = total
    return grad.to(x.dtype)


for _kind, _mirrors in {"reflection": True, "replication": False}.items():
    for _name in (f"{_kind}_pad{axes}d" for axes in (1, 2, 3)):
        rule(getattr(aten, _name))(functools.partial(padded, _mirrors))
        rule(getattr(aten, f"{_name}_backward"))(functools.partial(padded_backward, _mirrors))
