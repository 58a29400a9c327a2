"""Recognises the higher-order ops that StableHLO has control flow for."""

from typing import Any, NamedTuple

from opaque_backend.graph.ir import Call, Graph, Value, leaves
from opaque_backend.graph.plan import can_carry


class ControlFlow(NamedTuple):
    kind: str
    operands: list[Value]
    bodies: list[Graph]
    carried: int
    scanned: int


def control_flow(call: Call, portable: bool) -> ControlFlow | None:
    """None for any other call, and for one whose state XLA cannot hold."""
    predicate: list[Any] = []
    carried: Any = []
    scanned: Any = []
    match call.name, call.args:
        case "higher_order::cond", (condition, on_true, on_false, shared):
            kind, bodies, predicate = "cond", [on_false, on_true], [condition]
        case "higher_order::while_loop", (condition, body, carried, shared):
            kind, bodies = "while_loop", [condition, body]
        case "higher_order::scan", (body, carried, scanned, shared):
            kind, bodies = "scan", [body]
        case "higher_order::map_impl", (body, scanned, shared):
            kind, bodies = "scan", [body]
        case _:
            return None
    # A size needs no operand: the body already has it as a constant or a symbol.
    passed = [True] * (len(carried) + len(scanned)) + [isinstance(x, Value) for x in shared]
    operands = [*predicate, *carried, *scanned, *leaves(shared, Value)]
    trimmed = []
    for body in bodies:
        inputs = [value for value, kept in zip(body.inputs, passed, strict=True) if kept]
        read = {v for inner in body.calls for v in inner.operands} | {*leaves(body.outputs, Value)}
        if read.intersection(body.inputs).difference(inputs):
            return None
        if any(inner.is_aten and inner.mutates for inner in body.calls):
            return None
        outputs = [output for output in leaves(body.outputs) if output is not None]
        trimmed.append(Graph(inputs, body.calls, outputs, body.constants))
    crossing = [*operands, *call.results, *(x for body in trimmed for x in body.outputs)]
    if call.kwargs or not all(isinstance(x, Value) and can_carry(x, portable) for x in crossing):
        return None
    return ControlFlow(kind, operands, trimmed, len(carried), len(scanned))
