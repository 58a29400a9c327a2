"""Replaces the ops that XLA's CPU compiler runs slowly with calls of JAX functions."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from opaque_backend.program.cpu_convolutions import Geometry, faster_form
from opaque_backend.program.cpu_sines import wave
from opaque_backend.runtime.client import lowered_for_cpu

_MIN_WAVE_ELEMENTS = 1 << 14
_DTYPES = {"f32": np.float32, "f64": np.float64}


def replacements(module: Any) -> dict[str, Any]:
    """A rewrite for each such op. Equal ops share one function."""
    functions: dict[str, Any] = {}

    def replaced(choose: Any, op: Any) -> Any:
        attributes = [f"{name} {op.attributes[name]}" for name in op.attributes]
        key = str([op.operation.name, *attributes, *(value.type for value in op.operands)])
        if key not in functions:
            function = choose(op)
            functions[key] = function and _merged(module, function, op)
        name = functions[key]
        return (
            None if name is None else func.CallOp([op.result.type], name, list(op.operands)).result
        )

    choices = {"convolution": _convolution, "sine": _wave, "cosine": _wave}
    return {name: functools.partial(replaced, choose) for name, choose in choices.items()}


def _spec(value: Any) -> Any:
    return jax.ShapeDtypeStruct(value.type.shape, _DTYPES[str(value.type.element_type)])


def _merged(module: Any, function: Any, op: Any) -> Any:
    lowered = lowered_for_cpu(function, list(map(_spec, op.operands)))
    code = ir.Module.parse(mlir.module_to_bytecode(lowered))
    return ir.FlatSymbolRefAttr.get(mlir.merge_mlir_modules(module, "faster", code))


def _convolution(op: Any) -> Any:
    type, numbers = op.result.type, stablehlo.ConvDimensionNumbers(op.dimension_numbers)
    *window, _, _ = op.rhs.type.shape
    axes, known = list(range(len(window))), str(type.element_type) in _DTYPES
    # A user's lowering may order the dimensions in any way.
    images = numbers.input_spatial_dimensions, numbers.output_spatial_dimensions
    firsts = numbers.input_batch_dimension, numbers.output_batch_dimension
    kernel = [*numbers.kernel_spatial_dimensions, numbers.kernel_input_feature_dimension]
    usual = images == ([axis + 1 for axis in axes],) * 2 and kernel == [*axes, len(axes)]
    plain = op.batch_group_count.value == 1 and not any(op.window_reversal or ())
    alike = op.lhs.type.element_type == type.element_type and 0 not in type.shape
    if not (axes and known and usual and firsts == (0, 0) and plain and alike):
        return None
    strides, spacing, dilation = (
        list(given or [1] * len(axes))
        for given in (op.window_strides, op.lhs_dilation, op.rhs_dilation)
    )
    widths = list(op.padding or [0, 0] * len(axes))
    padding = list(zip(widths[::2], widths[1::2], [step - 1 for step in spacing], strict=True))
    geometry = Geometry(type.shape[1:-1], strides, window, dilation, padding)
    x, weights = map(_spec, op.operands)
    return faster_form(x, weights, op.feature_group_count.value, geometry)


def _wave(op: Any) -> Any:
    type, cosine = op.result.type, isinstance(op, stablehlo.CosineOp)
    if not isinstance(type.element_type, ir.F32Type) or math.prod(type.shape) < _MIN_WAVE_ELEMENTS:
        return None
    return functools.partial(wave, cosine)
