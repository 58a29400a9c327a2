"""Rewrites a stitched module into the forms that XLA's CPU kernels run fastest.

This comes after lowering, so that it serves loaded Programs too and never reaches an export.
"""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from opaque_backend.graph.cost import multiplies_bfloat16
from opaque_backend.lowering.artifacts import operations
from opaque_backend.program.barriers import (
    apart_from_operand,
    computed_once,
    joined_once,
    made_by,
    padded_once,
    rounded_once,
    row_major,
    stored,
)
from opaque_backend.program.cpu_convolutions import Geometry, faster_form
from opaque_backend.program.cpu_sines import wave
from opaque_backend.runtime.client import lowered_for_cpu

# The widths at which the matrix kernel wastes little.
_WHOLE_TILES = (*range(2, 9), 16, 32, 64, 128)
_MAX_TRANSPOSED_ELEMENTS = 1 << 19
# How often the product must read each element for a transpose to pay.
_MIN_TRANSPOSE_REUSE = 32
_MIN_WAVE_ELEMENTS = 1 << 14
_MIN_STORED_PRODUCTS = 1 << 18
_DTYPES = {"f32": np.float32, "f64": np.float64}


def suit_cpu_kernels(module: Any) -> None:
    replaced = {"convolution": _convolution, "sine": _wave, "cosine": _wave}
    # What replaces these has products and pads of its own.
    _rewrite(module, {op: functools.partial(f, module) for op, f in replaced.items()})
    _rewrite(module, _REWRITES)


def kernel_options(module: Any) -> dict[str, Any]:
    """Do not add 512-bit vectors here: with them, the arctangent of jaxlib 0.10 is wrong."""
    used = {op.name.removeprefix("stablehlo.") for op in operations(module)}
    # jaxlib 0.10 would drop the barriers before it fuses.
    passes = ["cse_barrier_expander"]
    if {"while", "optimization_barrier"} <= used:
        # That makes one kernel of a small loop, and fails on any barrier in it.
        passes.append("small-while-loop-hoisting")
    return {"xla_disable_hlo_passes": ",".join(passes)}


def _rewrite(module: Any, rewrites: dict[str, Any]) -> None:
    with module.context:
        for op in operations(module):
            if rewrite := rewrites.get(op.name.removeprefix("stablehlo.")):
                with ir.InsertionPoint(op), op.location:
                    faster = rewrite(op.opview)
                if faster is not None:
                    op.result.replace_all_uses_with(faster)
                    op.erase()


def _swapped(matrices: Any, *later: Any) -> Any:
    """In a kernel of its own, which waits for `later` so that the copy is not held for long."""
    *batch, rows, columns = range(matrices.type.rank)
    return row_major(stablehlo.transpose(stored(matrices, *later), [*batch, columns, rows]))


def _as_bfloat16(value: Any) -> Any:
    source = value.owner.operands[0] if made_by(value) == "convert" else value
    return source if isinstance(source.type.element_type, ir.BF16Type) else None


def _product(dot: Any) -> Any:
    """Only float32 products of plain or batched matrices."""
    numbers, type = stablehlo.DotDimensionNumbers(dot.dot_dimension_numbers), dot.result.type
    lhs, rhs, batch = dot.lhs, dot.rhs, numbers.lhs_batching_dimensions
    left, right = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    matrices = len(left) == 1 and lhs.type.rank == rhs.type.rank == type.rank >= 2
    leading = batch == numbers.rhs_batching_dimensions == list(range(type.rank - 2))
    if not (matrices and leading and isinstance(type.element_type, ir.F32Type)):
        return None
    *_, rows, columns = type.shape
    narrow = multiplies_bfloat16() and _as_bfloat16(lhs) and _as_bfloat16(rhs)
    if narrow:
        lhs, rhs = _as_bfloat16(lhs), _as_bfloat16(rhs)
    for operand in (lhs, rhs):
        if made_by(operand) == "reshape":
            apart_from_operand(operand.owner)
    if left != [type.rank - 1]:
        # The fast kernel reads its left operand only along the sum.
        if min(rows, columns) == 1 or max(rows, columns) < _MIN_TRANSPOSE_REUSE:
            return None
        inner = lhs.type.shape[-2]
        if right == left and columns * (inner + rows) < rows * inner:
            # The other operand and the result are less to transpose.
            return _swapped(_along_rows(_swapped(rhs, lhs), lhs, left))
        if columns < _MIN_TRANSPOSE_REUSE:
            return None
        lhs = _swapped(lhs, rhs)
    if narrow and rows == 1 and not batch:
        # For a single row XLA would widen the whole weight.
        twice = _along_rows(stored(stablehlo.concatenate([lhs, lhs], 0)), rhs, right)
        return stablehlo.slice(stored(twice), [0, 0], type.shape, [1, 1])
    return _along_rows(lhs, rhs, right)


def _along_rows(lhs: Any, rhs: Any, right: list[int]) -> Any:
    """The product that sums over the last dimension of `lhs`, and over `right` of `rhs`."""
    *stack, rows, inner = lhs.type.shape
    batch = list(range(len(stack)))
    (columns,) = (n for dim, n in enumerate(rhs.type.shape) if dim not in batch + right)
    numbers = stablehlo.DotDimensionNumbers.get(batch, batch, [len(stack) + 1], right)

    def product(a: Any, b: Any, *shape: int) -> Any:
        type = ir.RankedTensorType.get(shape, ir.F32Type.get())
        result = stablehlo.dot_general(type, a, b, numbers)
        # XLA would join it to a sum or a transpose that follows, and miss the fast kernel.
        large = rows > 1 and math.prod(shape) * inner >= _MIN_STORED_PRODUCTS
        return stored(result) if large else result

    # The kernel repacks its right operand on each call, so a large weight goes on the left. The
    # other operand and the result are then transposed in the weight's place.
    moves_less = rows * (inner + columns) < min(inner * columns // 2, _MAX_TRANSPOSED_ELEMENTS)
    if right == [1] and not batch and rows in _WHOLE_TILES and moves_less:
        return _swapped(product(rhs, lhs, columns, rows))
    return product(lhs, rhs, *stack, rows, columns)


def _convolution(module: Any, op: Any) -> Any:
    type, numbers = op.result.type, stablehlo.ConvDimensionNumbers(op.dimension_numbers)
    *window, _, _ = op.rhs.type.shape
    axes, dtype = list(range(len(window))), _DTYPES.get(str(type.element_type))
    # A user's lowering may order the dimensions in any way.
    images = numbers.input_spatial_dimensions, numbers.output_spatial_dimensions
    firsts = numbers.input_batch_dimension, numbers.output_batch_dimension
    kernel = [*numbers.kernel_spatial_dimensions, numbers.kernel_input_feature_dimension]
    usual = images == ([axis + 1 for axis in axes],) * 2 and kernel == [*axes, len(axes)]
    plain = op.batch_group_count.value == 1 and not any(op.window_reversal or ())
    alike = op.lhs.type.element_type == type.element_type and 0 not in type.shape
    if not (axes and dtype and usual and firsts == (0, 0) and plain and alike):
        return None
    strides, spacing, dilation = (
        list(given or [1] * len(axes))
        for given in (op.window_strides, op.lhs_dilation, op.rhs_dilation)
    )
    widths = list(op.padding or [0, 0] * len(axes))
    padding = list(zip(widths[::2], widths[1::2], [step - 1 for step in spacing], strict=True))
    geometry = Geometry(type.shape[1:-1], strides, window, dilation, padding)
    x, weights = (jax.ShapeDtypeStruct(value.type.shape, dtype) for value in op.operands)
    form = faster_form(x, weights, op.feature_group_count.value, geometry)
    return form and _call(module, op, form, x, weights)


def _wave(module: Any, op: Any) -> Any:
    type, cosine = op.result.type, isinstance(op, stablehlo.CosineOp)
    if not isinstance(type.element_type, ir.F32Type) or math.prod(type.shape) < _MIN_WAVE_ELEMENTS:
        return None
    x = jax.ShapeDtypeStruct(type.shape, np.float32)
    return _call(module, op, functools.partial(wave, cosine), x)


def _call(module: Any, op: Any, function: Any, *specs: Any) -> Any:
    """A call of a JAX function, on the op's operands."""
    code = ir.Module.parse(mlir.module_to_bytecode(lowered_for_cpu(function, specs)))
    name = ir.FlatSymbolRefAttr.get(mlir.merge_mlir_modules(module, "faster", code))
    return func.CallOp([op.result.type], name, list(op.operands)).result


_REWRITES = {
    "broadcast_in_dim": computed_once,
    "concatenate": joined_once,
    "dot_general": _product,
    "pad": padded_once,
    "reduce": rounded_once,
}
