"""Finds what a graph computes from constant weights alone."""

from collections.abc import Collection

from opaque_backend.graph.ir import Call, Graph, Value, leaves, view_roots, without_dead_calls
from opaque_backend.graph.mutating import SCRATCH_COPY

# A result may outgrow its operands by this much. Beyond it, recomputing beats storing.
_MAX_GROWTH_BYTES = 1 << 20


def split_constant_part(graph: Graph, frozen: Collection[int]) -> tuple[Graph, Graph]:
    """The part that needs only the inputs at `frozen`, and the rest, which reads its outputs."""
    roots = view_roots(graph.calls)
    changing = [call.operands for call in graph.calls if call.mutates or not call.is_aten]
    # A returned tensor is the caller's to change, and a black box may write to what it gets.
    exposed = {roots.get(value, value) for value in leaves([changing, graph.outputs], Value)}
    writes = [call for call in graph.calls if call.mutates or call.name == SCRATCH_COPY]
    written = {roots.get(value, value) for call in writes for value in call.operands[:1]}
    weights = [graph.inputs[at] for at in frozen]
    constant = {*weights, *graph.constants} - written
    early: list[Call] = []
    late: list[Call] = []
    for call in graph.calls:
        foldable = call.is_pure and call.operands and constant.issuperset(call.operands)
        if foldable and (call.is_view or not (exposed.intersection(call.results) or _grows(call))):
            constant.update(call.results)
            early.append(call)
            if not call.is_view:
                continue
        late.append(call)
    rest = without_dead_calls(graph.with_calls(late))
    folded = {value for call in early if not call.is_view for value in call.results}
    needed = [value for call in rest.calls for value in call.operands if value in folded]
    return Graph(weights, early, list(dict.fromkeys(needed)), graph.constants), rest


def _grows(call: Call) -> bool:
    def size(values: list[Value]) -> int:
        return sum(value.type.nbytes for value in values if value.type and value.type.static)

    return size(call.results) > size(call.operands) + _MAX_GROWTH_BYTES
