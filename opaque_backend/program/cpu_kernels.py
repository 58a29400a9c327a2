"""Rewrites a stitched module into the forms that XLA's CPU kernels run fastest.

This comes after lowering, so that it serves loaded Programs too and never reaches an export.
"""

import functools
import itertools
import math
from typing import Any

import torch
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from opaque_backend.graph.rules.windows import MAX_TAPS
from opaque_backend.lowering.artifacts import operations

# jaxlib 0.10 would drop the barriers before it fuses.
KERNEL_OPTIONS = {
    "xla_disable_hlo_passes": "cse_barrier_expander",
    "xla_cpu_prefer_vector_width": 512,
}

# The widths at which the matrix kernel wastes little.
_WHOLE_TILES = (*range(2, 9), 16, 32, 64, 128)
_MAX_TRANSPOSED_ELEMENTS = 1 << 19
_MIN_REPEATS, _MIN_REPEATED_ELEMENTS = 2, 1 << 14
_MIN_TRANSPOSE_REUSE = 32
_FREE_TO_REPEAT = ("constant", "iota", "optimization_barrier", "dot_general")


def suit_cpu_kernels(module: Any) -> None:
    with module.context:
        for op in operations(module):
            if rewrite := _REWRITES.get(op.name):
                with ir.InsertionPoint(op), op.location:
                    faster = rewrite(op.opview)
                if faster is not None:
                    op.result.replace_all_uses_with(faster)
                    op.erase()


@functools.cache
def multiplies_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _stored(value: Any) -> Any:
    """XLA neither fuses nor simplifies across this."""
    return stablehlo.OptimizationBarrierOp([value]).results[0]


def _swapped(matrices: Any) -> Any:
    """In a kernel of its own. Fused, its strided reads would stop the rest from vectorising."""
    *batch, rows, columns = range(matrices.type.rank)
    swapped = stablehlo.transpose(_stored(matrices), [*batch, columns, rows])
    return _row_major(swapped)


def _row_major(value: Any) -> Any:
    """Stored in its own order. Behind a barrier alone, XLA would keep that of its source."""
    flat = ir.RankedTensorType.get([math.prod(value.type.shape)], value.type.element_type)
    return stablehlo.reshape(value.type, _stored(stablehlo.reshape(flat, value)))


def _is_computed(value: Any) -> bool:
    return _made_by(value) not in ("", "transpose", *_FREE_TO_REPEAT)


def _apart_from_operand(op: Any) -> None:
    """Its index arithmetic would stop the kernel that computes the operand from vectorising."""
    if _is_computed(op.operands[0]) and math.prod(op.result.type.shape) >= _MIN_REPEATED_ELEMENTS:
        with ir.InsertionPoint(op):
            op.operands[0] = _stored(op.operands[0])


def _made_by(value: Any) -> str:
    return value.owner.name.removeprefix("stablehlo.") if isinstance(value, ir.OpResult) else ""


def _computed_once(broadcast: Any) -> Any:
    """XLA would compute the operand again for each element of the result."""
    operand, size = broadcast.operand, math.prod(broadcast.result.type.shape)
    repeated = 1 < math.prod(operand.type.shape) <= size // _MIN_REPEATS
    if (
        repeated
        and size >= _MIN_REPEATED_ELEMENTS
        and _made_by(operand) not in ("", *_FREE_TO_REPEAT)
    ):
        broadcast.operands[0] = _stored(operand)


def _one_rounding(reduce: Any) -> None:
    """A recomputed copy can round differently, and then `x - max(x)` is nowhere 0."""
    x, (combine, *_) = reduce.operands[0], reduce.body.blocks[0].operations
    extreme = combine.name in ("stablehlo.maximum", "stablehlo.minimum")
    if extreme and _is_computed(x) and isinstance(x.type.element_type, ir.FloatType):
        with ir.InsertionPoint.after(x.owner):
            stored = _stored(x)
        x.replace_all_uses_except(stored, stored.owner.operation)


def _narrow(value: Any) -> Any:
    source = value.owner.operands[0] if _made_by(value) == "convert" else value
    return source if isinstance(source.type.element_type, ir.BF16Type) else None


def _product(dot: Any) -> Any:
    numbers, type = stablehlo.DotDimensionNumbers(dot.dot_dimension_numbers), dot.result.type
    lhs, rhs, batch = dot.lhs, dot.rhs, numbers.lhs_batching_dimensions
    left, right = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    leading = list(range(type.rank - 2))
    matrices = len(left) == 1 and lhs.type.rank == rhs.type.rank == type.rank >= 2
    if not (matrices and batch == numbers.rhs_batching_dimensions == leading):
        return None
    if not isinstance(type.element_type, ir.F32Type):
        return None
    *_, rows, columns = type.shape
    inner, last = lhs.type.shape[left[0]], type.rank - 1
    if multiplies_bfloat16() and min(rows, columns) > 1 and _narrow(lhs) and _narrow(rhs):
        lhs, rhs = _narrow(lhs), _narrow(rhs)
    for operand in (lhs, rhs):
        if _made_by(operand) == "reshape":
            _apart_from_operand(operand.owner)
    if left != [last] and columns >= _MIN_TRANSPOSE_REUSE and rows > 1:
        # The fast kernel reads its left operand only along the sum.
        lhs, left = _swapped(lhs), [last]
    numbers = stablehlo.DotDimensionNumbers.get(batch, batch, left, right)
    # The kernel repacks its right operand on each call, so a large weight goes on the left. The
    # other operand and the result are then transposed in the weight's place.
    moves_less = rows * (inner + columns) < min(inner * columns // 2, _MAX_TRANSPOSED_ELEMENTS)
    if left == right == [1] and not batch and rows in _WHOLE_TILES and moves_less:
        flipped = ir.RankedTensorType.get([columns, rows], type.element_type)
        return _swapped(stablehlo.dot_general(flipped, rhs, lhs, numbers))
    return stablehlo.dot_general(type, lhs, rhs, numbers)


def _depthwise_as_taps(convolution: Any) -> Any:
    """Shifted multiplications are ten to twenty times as fast as XLA's depthwise kernel."""
    x, kernel, type = convolution.lhs, convolution.rhs, convolution.result.type
    batch, *counts, channels = type.shape
    *window, inputs, _ = kernel.type.shape
    numbers = stablehlo.ConvDimensionNumbers(convolution.dimension_numbers)

    def per_axis(name: str) -> list[int]:
        return list(getattr(convolution, name) or [1] * len(window))

    channels_last = numbers.input_feature_dimension == type.rank - 1
    depthwise = channels_last and inputs == 1 and x.type.shape[-1] == channels > 1
    if not depthwise or math.prod(window) > MAX_TAPS or 0 in type.shape:
        return None
    widths = list(convolution.padding or [0, 0] * len(window))
    gaps = [step - 1 for step in per_axis("lhs_dilation")]
    zero = ir.DenseElementsAttr.get_splat(
        ir.RankedTensorType.get([], type.element_type), ir.FloatAttr.get(type.element_type, 0)
    )
    edges = ([0, *sizes, 0] for sizes in (widths[::2], widths[1::2], gaps))
    x, kernel, terms = (
        _stored(stablehlo.pad(_stored(x), stablehlo.constant(zero), *edges)),
        _row_major(kernel),
        [],
    )
    strides, dilation = per_axis("window_strides"), per_axis("rhs_dilation")
    for place in itertools.product(*map(range, window)):
        starts = [at * step for at, step in zip(place, dilation, strict=True)]
        ends = [
            at + (n - 1) * step + 1 for at, n, step in zip(starts, counts, strides, strict=True)
        ]
        tap = stablehlo.slice(x, [0, *starts, 0], [batch, *ends, channels], [1, *strides, 1])
        beyond = [*(at + 1 for at in place), 1, channels]
        weight = stablehlo.slice(kernel, [*place, 0, 0], beyond, [1] * type.rank)
        spread = stablehlo.broadcast_in_dim(tap.type, weight, list(range(type.rank)))
        terms.append(stablehlo.multiply(tap, spread))
    total = functools.reduce(stablehlo.add, terms)
    return total


_REWRITES = {
    "stablehlo.broadcast_in_dim": _computed_once,
    "stablehlo.convolution": _depthwise_as_taps,
    "stablehlo.dot_general": _product,
    "stablehlo.pad": _apart_from_operand,
    "stablehlo.reduce": _one_rounding,
}
