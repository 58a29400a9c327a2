"""Replaces the ops that XLA's CPU compiler runs slowly with calls of JAX functions."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from opaque_backend.program import cpu_trigonometry
from opaque_backend.program.barriers import made_by
from opaque_backend.program.cpu_convolutions import Geometry, faster_form
from opaque_backend.program.cpu_scans import running_sums
from opaque_backend.runtime.client import lowered_for_cpu

_MIN_ELEMENTS = 1 << 14
_MAX_MULTIPLIED = 32
_FLOATS = {"f32": np.float32, "f64": np.float64}
_DTYPES = _FLOATS | {"i32": np.int32, "i64": np.int64}
_VECTORISED = {
    "sine": cpu_trigonometry.sine,
    "cosine": cpu_trigonometry.cosine,
    "tan": cpu_trigonometry.tangent,
    "atan2": cpu_trigonometry.arctangent,
}


def replacements(module: Any) -> dict[str, Any]:
    """A rewrite for each such op. Equal ops share one function."""
    names: dict[str, Any] = {}

    def replaced(choose: Any, op: Any) -> Any:
        if (function := choose(op)) is None:
            return None
        attributes = [f"{name} {op.attributes[name]}" for name in op.attributes]
        operands = [(value.type, _constant(value)) for value in op.operands]
        key = str([op.operation.name, *attributes, *operands])
        if key not in names:
            names[key] = _merged(module, function, op)
        return func.CallOp([op.result.type], names[key], list(op.operands)).result

    choices = {"convolution": _convolution, "reduce_window": _cumsum, "power": _power}
    choices |= {name: functools.partial(_for_long_float32, f) for name, f in _VECTORISED.items()}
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
    axes, known = list(range(len(window))), str(type.element_type) in _FLOATS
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


def _constant(value: Any) -> Any:
    """The number that fills it, or None."""
    while made_by(value) == "broadcast_in_dim":
        value = value.owner.operands[0]
    if made_by(value) != "constant" or not value.owner.attributes["value"].is_splat:
        return None
    return value.owner.attributes["value"].get_splat_value().value


def _cumsum(op: Any) -> Any:
    if len(op.results) > 1 or str(op.result.type.element_type) not in _DTYPES:
        return None
    (x, start), window, body = op.operands, list(op.window_dimensions), op.body.blocks[0]
    shape, (combine, *rest) = x.type.shape, body.operations
    adds = combine.name == "stablehlo.add" and set(combine.operands) == set(body.arguments)
    steps = (op.window_strides, op.base_dilations, op.window_dilations)
    plain = len(rest) == 1 and all(set(given or [1]) == {1} for given in steps)
    if not (adds and plain and _constant(start) == 0 and math.prod(shape) >= _MIN_ELEMENTS):
        return None
    dim = window.index(max(window))
    whole = math.prod(window) == window[dim] == shape[dim]
    trails = list(op.padding or ()) == [edge for size in window for edge in (size - 1, 0)]
    return functools.partial(running_sums, dim) if whole and trails else None


def _is_long_float32(op: Any) -> bool:
    type = op.result.type
    return isinstance(type.element_type, ir.F32Type) and math.prod(type.shape) >= _MIN_ELEMENTS


def _for_long_float32(function: Any, op: Any) -> Any:
    return function if _is_long_float32(op) else None


def _power(op: Any) -> Any:
    """Of a constant base, as in `exp2`, or to a small multiple of a half."""
    if not _is_long_float32(op):
        return None
    base, exponent = _constant(op.lhs) or 0, _constant(op.rhs) or 0
    if 0 < abs(exponent) <= _MAX_MULTIPLIED and (2 * exponent).is_integer():
        return functools.partial(_by_products, exponent)
    return _by_logarithm if 1 < base < math.inf else None


def _by_products(exponent: float, base: Any, _: Any) -> Any:
    """In float64, so that only the result is rounded."""
    wide, whole = base.astype(np.float64), int(abs(exponent))
    power = lax.integer_pow(wide, whole)
    if not exponent.is_integer():
        # The powers of -0 and of -inf are those of 0 and of inf.
        power = abs(power * lax.sqrt(lax.select(wide == -math.inf, -wide, wide)))
    return (power if exponent > 0 else 1 / power).astype(base.dtype)


def _by_logarithm(base: Any, exponent: Any) -> Any:
    """In float64, so that whole powers round to themselves."""
    logarithm = lax.log(base[(0,) * base.ndim].astype(np.float64))
    return lax.exp(exponent.astype(np.float64) * logarithm).astype(base.dtype)
