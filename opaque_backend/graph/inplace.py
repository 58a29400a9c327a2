"""Makes writes land in the caller's tensors at the cost of what is written, not of the tensor."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch

from opaque_backend.graph.ir import (
    Call,
    Graph,
    Value,
    leaves,
    mapped,
    view_roots,
    without_dead_calls,
)
from opaque_backend.graph.mutating import SCRATCH_COPY

aten: Any = torch.ops.aten

_VIEW_OF_SCATTER = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
}
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_copy.default: aten.index_copy_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter.value: aten.scatter_.value,
    aten.scatter_add.default: aten.scatter_add_.default,
}
_UPDATES = _VIEW_OF_SCATTER | _IN_PLACE


def is_write_back(call: Call) -> bool:
    """AOTAutograd leaves a graph's only ATen mutations at its end, each on an input."""
    return call.is_aten and call.mutates


def same_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Stands for a scratch copy that was not needed."""
    return tensor


def write_in_place(graph: Graph) -> Graph:
    return without_dead_calls(_narrow_write_backs(_drop_scratch_copies(graph)))


def _drop_scratch_copies(graph: Graph) -> Graph:
    """Lets a mutating op have its operand itself where nothing else reads the old state."""
    if not any(call.name == SCRATCH_COPY for call in graph.calls):
        return graph
    roots = view_roots(graph.calls)
    last_read: dict[Value, int] = {}
    written_back: dict[Value, Value] = {}
    for position, call in enumerate(graph.calls):
        operands = call.operands
        if call.target is aten.copy_.default:
            written_back[call.args[0]], operands = call.args[1], [call.args[1]]
        last_read.update((roots.get(operand, operand), position) for operand in operands)
    returned = {roots.get(value, value) for value in leaves(graph.outputs, Value)}
    # The input whose storage a value occupies.
    homes = {value: value for value in graph.inputs}
    calls = []
    for position, call in enumerate(graph.calls):
        if call.name == SCRATCH_COPY:
            base, copy = call.args[0], call.result
            root = roots.get(base, base)
            home = homes.get(root)
            free = last_read[root] == position and root not in returned
            free &= root not in graph.constants
            if home is not None:
                # The write-back must be this write, or else must not reach a returned tensor.
                final = written_back.get(home)
                free &= base is root and final is not None
                free &= final is copy or copy not in returned
            if free and base.tensor.strides == copy.tensor.strides:
                call = dataclasses.replace(call, target=same_tensor)
                if home is not None:
                    homes[copy] = home
        elif call.target is aten.copy_.default and homes.get(call.args[1]) is call.args[0]:
            call = call.derive(aten.alias.default, call.args[:1], call.result)
        calls.append(call)
    return graph.with_calls(calls)


def _narrow_write_backs(graph: Graph) -> Graph:
    """Replaces `x.copy_(x with some rows replaced)` by writes of those rows."""
    written = {call.args[0] for call in graph.calls if call.target is aten.copy_.default}
    if not written:
        return graph
    writer = _RowWriter(graph, written)
    calls = []
    for call in graph.calls:
        rows = None
        if call.target is aten.copy_.default:
            destination, source = call.args[:2]
            rows = writer.writes(destination, source, lambda base: base is destination)  # noqa: B023
        if rows is None:
            calls.append(call)
        else:
            calls += [*rows, call.derive(aten.alias.default, [destination], call.result)]
    return graph.with_calls(calls)


class _RowWriter:
    def __init__(self, graph: Graph, written: set[Value]) -> None:
        self._producers = {value: call for call in graph.calls for value in call.results}
        roots = view_roots(graph.calls)
        self._overwritten = written | {view for view, root in roots.items() if root in written}

    def writes(self, destination: Value, wanted: Value, is_current: Any) -> list[Call] | None:
        """The calls that bring `destination` from its current state to `wanted`, if any do."""
        updates = []
        while not is_current(wanted):
            update = self._producers.get(wanted)
            if update is None or update.target not in _UPDATES:
                return None
            updates.append(update)
            wanted = update.args[0]
        return [call for update in reversed(updates) for call in self._apply(destination, update)]

    def _apply(self, destination: Value, update: Call) -> Iterator[Call]:
        before, *args = update.args
        if update.target in _IN_PLACE:
            yield from self._write(
                update, _IN_PLACE[update.target], destination, args, update.kwargs
            )
            return
        rows, *place = args
        part = Value(rows.type)
        view = update.derive(
            _VIEW_OF_SCATTER[update.target], (destination, *place), part, kwargs=update.kwargs
        )
        yield view

        def is_current(value: Value) -> bool:
            other = self._producers.get(value)
            same = other is not None and other.target is view.target and other.args[0] is before
            return same and (other.args[1:], other.kwargs) == (view.args[1:], view.kwargs)  # type: ignore[union-attr]

        nested = self.writes(part, rows, is_current)
        if nested is None:
            copy = self._producers.get(rows)
            source = copy.args[1] if copy and copy.target is aten.copy.default else rows
            nested = list(self._write(update, aten.copy_.default, part, [source], {}))
        yield from nested

    def _write(
        self, update: Call, op: Any, destination: Value, args: list[Any], kwargs: dict[str, Any]
    ) -> Iterator[Call]:
        snapshots = {}
        for value in filter(self._overwritten.__contains__, leaves(args, Value)):
            # An earlier write-back may have changed it by the time this one runs.
            snapshots[value] = Value(value.tensor.contiguous())
            yield update.derive(aten.clone.default, [value], snapshots[value])
        safe = mapped(args, lambda value: snapshots.get(value, value), Value)
        yield update.derive(op, (destination, *safe), None, kwargs=kwargs)
