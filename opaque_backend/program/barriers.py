"""Keeps XLA's CPU compiler from the fusions that make a kernel slow, or its rounding uneven."""

import math
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

# Below this, one more kernel costs more than a slow one.
_MIN_ELEMENTS = 1 << 14
# "" is a parameter.
_NOT_COMPUTED = ("", "constant", "iota", "optimization_barrier", "dot_general")


def stored(*values: Any) -> Any:
    """The first value, once all are ready. XLA neither fuses nor simplifies across this."""
    return stablehlo.OptimizationBarrierOp(list(values)).results[0]


def row_major(value: Any) -> Any:
    """Stored in its own order. XLA would keep a transpose in its source's, for slow readers."""
    order: Any = np.arange(value.type.rank)[::-1].copy()
    layouts = ir.ArrayAttr.get([ir.DenseIntElementsAttr.get(order, type=ir.IndexType.get())])
    constraint = stablehlo.CustomCallOp(
        [value.type], [value], "LayoutConstraint", operand_layouts=layouts, result_layouts=layouts
    )
    return stored(constraint.result)


def made_by(value: Any) -> str:
    return value.owner.name.removeprefix("stablehlo.") if isinstance(value, ir.OpResult) else ""


def _size(value: Any) -> int:
    return int(math.prod(value.type.shape))


def _is_arithmetic(value: Any) -> bool:
    return made_by(value) not in ("transpose", *_NOT_COMPUTED)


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
        _store_for_all(pad.result)


def _store_for_all(value: Any) -> None:
    with ir.InsertionPoint.after(value.owner):
        once = stored(value)
    value.replace_all_uses_except(once, once.owner.operation)


def joined_once(concatenate: Any) -> None:
    """Its branches would stop the code that reads it from vectorising."""
    if _size(concatenate.result) >= _MIN_ELEMENTS:
        _store_for_all(concatenate.result)


def computed_once(broadcast: Any) -> None:
    """XLA would compute the operand again for each element of the result."""
    operand, size = broadcast.operand, _size(broadcast.result)
    if (
        1 < _size(operand) < size
        and size >= _MIN_ELEMENTS
        and made_by(operand) not in _NOT_COMPUTED
    ):
        broadcast.operands[0] = stored(operand)


def rounded_once(x: Any) -> None:
    """A recomputed copy can round differently, and then `x - max(x)` is nowhere 0."""
    if _is_arithmetic(x):
        _store_for_all(x)
