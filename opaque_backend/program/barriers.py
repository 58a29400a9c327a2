"""Keeps XLA's CPU compiler from the fusions that make a kernel slow, or its rounding uneven."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

# Below this, one more kernel costs more than a slow one.
_MIN_ELEMENTS = 1 << 14
_MIN_OVERLAP = 1.5
# "" is a parameter.
_NOT_COMPUTED = ("", "constant", "iota", "optimization_barrier", "dot_general")
_IN_ORDER = "LayoutConstraint"
TRANSCENDENTAL = {
    *("power", "exponential", "exponential_minus_one", "log", "log_plus_one", "tanh"),
    *("sine", "cosine", "tan", "atan2"),
}
_ELEMENTWISE = TRANSCENDENTAL | {
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "negate", "abs", "sqrt"),
    *("rsqrt", "floor", "ceil", "convert", "bitcast_convert", "select", "compare", "remainder"),
    *("and", "or", "xor", "not", "shift_left", "shift_right_arithmetic"),
}


def stored(*values: Any) -> Any:
    """The first value, once all are ready. XLA neither fuses nor simplifies across this."""
    return stablehlo.OptimizationBarrierOp(list(values)).results[0]


def row_major(value: Any) -> Any:
    """Stored in its own order. XLA would keep a transpose in its source's, for slow readers."""
    order: Any = np.arange(value.type.rank)[::-1].copy()
    layouts = ir.ArrayAttr.get([ir.DenseIntElementsAttr.get(order, type=ir.IndexType.get())])
    constraint = stablehlo.CustomCallOp(
        [value.type], [value], _IN_ORDER, operand_layouts=layouts, result_layouts=layouts
    )
    return stored(constraint.result)


def in_any_order(call: Any) -> Any:
    """Undoes the constraint of `row_major`."""
    return call.operands[0] if call.call_target_name.value == _IN_ORDER else None


def made_by(value: Any) -> str:
    return value.owner.name.removeprefix("stablehlo.") if isinstance(value, ir.OpResult) else ""


def _size(value: Any) -> int:
    return int(math.prod(value.type.shape))


def _is_arithmetic(value: Any) -> bool:
    return made_by(value) not in ("transpose", *_NOT_COMPUTED)


def formula(value: Any, *readers: Any) -> tuple[set[str], list[Any]]:
    """The ops that compute the value for `readers` alone, and the computed arrays behind them."""
    inside, pending = {reader.operation for reader in readers}, [value]
    ops, sources = set[str](), dict[Any, None]()
    while pending:
        source = pending.pop()
        op = made_by(source)
        if op in (*_NOT_COMPUTED, "broadcast_in_dim") or _size(source) < _size(value):
            continue
        private = all(use.owner.operation in inside for use in source.uses)
        if op == "slice":
            ops.add(op)
        elif not (private and op in (*_ELEMENTWISE, "reshape")):
            sources[source] = None
        elif source.owner.operation not in inside:
            sources.pop(source, None)
            ops.add(op)
            inside.add(source.owner.operation)
            pending += source.owner.operands
    return ops - {"reshape"}, list(sources)


def apart_from_operand(op: Any) -> None:
    """The op's index arithmetic would stop the code that computes its operand from vectorising."""
    if _is_arithmetic(op.operands[0]) and _size(op.result) >= _MIN_ELEMENTS:
        with ir.InsertionPoint(op):
            op.operands[0] = stored(op.operands[0])


def padded_once(pad: Any) -> None:
    """Fused with a slice, a pad would be a scalar loop, and each slice would repeat it."""
    apart_from_operand(pad)
    sliced = sum(use.owner.name == "stablehlo.slice" for use in pad.result.uses)
    if sliced > 1 and _size(pad.result) >= _MIN_ELEMENTS:
        store_for_all(pad.result)


def sliced_once(part: Any) -> None:
    """XLA would compute the operand again for each slice that overlaps another."""
    whole = part.operand
    slices = (use.owner.operation for use in whole.uses if use.owner.name == "stablehlo.slice")
    # One slice decides for all, so that many take linear time.
    if _size(whole) < _MIN_ELEMENTS or next(slices) != part.operation:
        return
    if sum(_size(op.result) for op in (part, *slices)) < _MIN_OVERLAP * _size(whole):
        return
    ops, _ = formula(whole, *(use.owner for use in whole.uses))
    if ops & TRANSCENDENTAL:
        store_for_all(whole)


def store_for_all(value: Any, store: Callable[[Any], Any] = stored) -> None:
    readers = [(use.owner, use.operand_number) for use in value.uses]
    with ir.InsertionPoint.after(value.owner), value.owner.location:
        once = store(value)
    for reader, at in readers:
        reader.operands[at] = once


def joined_once(concatenate: Any) -> None:
    """Its branches would stop the code that reads it from vectorising."""
    if _size(concatenate.result) >= _MIN_ELEMENTS:
        store_for_all(concatenate.result)


def computed_once(broadcast: Any) -> None:
    """XLA would compute the operand again for each element of the result."""
    operand, size = broadcast.operand, _size(broadcast.result)
    if (
        1 < _size(operand) < size
        and size >= _MIN_ELEMENTS
        and made_by(operand) not in _NOT_COMPUTED
    ):
        broadcast.operands[0] = stored(operand)


def transposed_once(result: Any) -> None:
    """XLA would store one of a program's results in its source's order, and then copy that."""
    large = result.type.rank > 1 and _size(result) >= _MIN_ELEMENTS
    if large and made_by(result) not in (*_NOT_COMPUTED, "custom_call"):
        store_for_all(result, row_major)


def rounded_once(x: Any) -> None:
    """A recomputed copy can round differently, and then `x - max(x)` is nowhere 0."""
    if _is_arithmetic(x) and (made_by(x) == "reshape" or len(list(x.uses)) > 1):
        store_for_all(x)
