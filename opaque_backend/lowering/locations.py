"""Carries each op's module path and source line into the locations of exported StableHLO."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jaxlib.mlir import ir

from opaque_backend.graph.core import Function, Instr
from opaque_backend.graph.ir import Label

# JAX puts its name stack into locations. Hex keeps the user's text out of that syntax.
_SCOPE = re.compile(r"at_([0-9a-f]*)_([0-9a-f]*)_")


def scope(label: Label | None) -> Any:
    if label is None or not any(label):
        return contextlib.nullcontext()
    return jax.named_scope(
        "at_{}_{}_".format(*(part.encode(errors="replace").hex() for part in label))
    )


def is_scoped(location: Any) -> bool:
    return bool(_SCOPE.search(str(location)))


def readable(location: Any) -> Any:
    """`"module"("file":line:0)` for a location made under `scope`, and otherwise unknown."""
    found = _SCOPE.findall(str(location))
    if not found:
        return ir.Location.unknown()
    module, source = (bytes.fromhex(part).decode() for part in found[0])
    file, _, line = source.rpartition(":")
    place = ir.Location.file(file, int(line), 0) if file else ir.Location.unknown()
    return ir.Location.name(module, place) if module else place


class Piece(NamedTuple):
    """Consecutive instructions with one label, and their positions' inputs and outputs."""

    function: Function
    label: Label | None
    reads: Sequence[int]
    writes: Sequence[int]


def pieces(function: Function, labels: Sequence[Label] | None) -> Iterator[Piece]:
    """The function cut wherever the label changes, or whole if there are no labels."""
    first = len(function.parameters)
    last_use = {at: use for use, instr in enumerate(function.body) for at in instr.operands}
    last_use |= dict.fromkeys(function.outputs, len(function.body))
    for label, group in itertools.groupby(
        range(first, len(function.body)), lambda at: labels[at] if labels else None
    ):
        own = list(group)
        reads = list(
            dict.fromkeys(x for at in own for x in function.body[at].operands if x < own[0])
        )
        writes = [at for at in own if last_use[at] > own[-1]]
        moved = {old: new for new, old in enumerate(reads + own)}
        body = [Instr("parameter", (), (n,), *function.body[at][3:]) for n, at in enumerate(reads)]
        for instr in map(function.body.__getitem__, own):
            body.append(instr._replace(operands=tuple(moved[at] for at in instr.operands)))
        yield Piece(Function(tuple(body), tuple(moved[at] for at in writes)), label, reads, writes)
