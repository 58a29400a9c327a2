"""Elementwise ops. Torch's references promote and broadcast, then land on these prims."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.graph.array import (
    Array,
    Unlowerable,
    binary,
    bitcast,
    float_bits,
    full,
    require,
    scalar,
    unary,
    where,
)
from opaque_backend.graph.rules.powers_of_ten import power_of_ten
from opaque_backend.graph.rules.registry import apply, aten, prims, rule, through_torch

for _name in ("expm1", "log1p", "sqrt", "rsqrt", "sin", "cos", "tan", "tanh", "neg"):
    rule(getattr(prims, _name))(functools.partial(unary, _name))
for _name in ("add", "sub", "mul", "atan2", "eq", "ne", "lt", "le", "gt", "ge"):
    rule(getattr(prims, _name))(functools.partial(binary, _name))
for _name in ("and", "or", "xor"):
    rule(getattr(prims, f"bitwise_{_name}"))(functools.partial(binary, _name))
rule(prims.maximum)(functools.partial(binary, "max"))
rule(prims.minimum)(functools.partial(binary, "min"))
rule(prims.bitwise_not)(functools.partial(unary, "not"))
rule(prims.abs)(abs)
rule(prims.where)(where)
rule(prims.convert_element_type)(Array.to)


def in_float32(function: Any) -> Any:
    """Runs a formula of several steps without rounding each of them to 16 bits."""

    def widened(x: Array, *args: Any, **kwargs: Any) -> Any:
        if not x.dtype.is_floating_point:
            return NotImplemented
        return function(x.widened(), *args, **kwargs).to(x.dtype)

    return widened


def _lifted(a: Any, b: Any) -> tuple[Array, Array]:
    dtype = max((x for x in (a, b) if isinstance(x, Array)), key=lambda x: x.ndim).dtype
    return scalar(a, dtype), scalar(b, dtype)


def is_nan(x: Array) -> Array:
    return x.ne(x)


def sign_bit(x: Array) -> Array:
    return float_bits(x) < 0 if x.dtype.is_floating_point else x < 0


def copy_sign(magnitude: Array, sign: Array) -> Array:
    return where(sign_bit(sign), -abs(magnitude), abs(magnitude))


rule(prims.signbit)(sign_bit)


@rule(prims.exp)
def exp(x: Array) -> Array:
    # The max changes nothing, but stops XLA from rewriting exp(a) / exp(b) past an overflow.
    return binary("max", unary("exp", x), 0)


@rule(prims.log)
def log(x: Array) -> Array:
    return unary("log", x)


rule(prims.exp2)(lambda x: binary("pow", 2, x))
rule(private.fma)(lambda a, b, c: a * b + c)
rule(prims.reciprocal)(lambda x: 1 / x)
rule(prims.isfinite)(lambda x: abs(x) < math.inf)
rule(prims.atan)(lambda x: binary("atan2", x, 1))
rule(prims.asin)(in_float32(lambda x: binary("atan2", x, unary("sqrt", (1 - x) * (1 + x)))))
rule(prims.acos)(in_float32(lambda x: binary("atan2", unary("sqrt", (1 - x) * (1 + x)), x)))
rule(prims.atanh)(in_float32(lambda x: (unary("log1p", x) - unary("log1p", -x)) * 0.5))
rule(prims.fmax)(lambda a, b: where(is_nan(b) | (a > b), a, b))
rule(prims.fmin)(lambda a, b: where(is_nan(b) | (a < b), a, b))


@rule(prims.sinh)
@in_float32
def sinh(x: Array) -> Array:
    small, half = unary("expm1", abs(x)), exp(abs(x) * 0.5)
    return copy_sign(where(abs(x) < 20, (small + small / (small + 1)) * 0.5, half * 0.5 * half), x)


@rule(prims.cosh)
@in_float32
def cosh(x: Array) -> Array:
    half = exp(abs(x) * 0.5)
    return half * 0.5 * half + 0.5 / half / half


@rule(prims.asinh)
@in_float32
def asinh(x: Array) -> Array:
    a = abs(x)
    small = unary("log1p", a + a * a / (1 + unary("sqrt", 1 + a * a)))
    return copy_sign(where(a < 2**28, small, log(a) + math.log(2)), x)


@rule(prims.acosh)
@in_float32
def acosh(x: Array) -> Array:
    small = unary("log1p", (x - 1) + unary("sqrt", x - 1) * unary("sqrt", x + 1))
    return where(x < 2**28, small, log(x) + math.log(2))


# A minimax fit of erf(x) / x in x * x, good to 4e-7 in float32. erf is 1 beyond the limit.
# StableHLO has no erf, and both lowerers would otherwise leave a custom call in an export.
_ERF_LIMIT = 3.92
_ERF_NUMERATOR = (1.1283791, 0.19040735, 0.052748844, 0.0037656564, 0.0002848839, 2.050084e-06)
_ERF_DENOMINATOR = (1.0, 0.50207686, 0.11410948, 0.014969295, 0.0011625456, 3.8091744e-05)


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        total = total * x + coefficient
    return total


@rule(prims.erf)
@in_float32
def erf(x: Array) -> Array:
    if x.dtype == torch.float64:
        raise Unlowerable("StableHLO has no erf, and the fit used for it is for float32")
    square = x * x
    fitted = x * _polynomial(square, _ERF_NUMERATOR) / _polynomial(square, _ERF_DENOMINATOR)
    return where(x > _ERF_LIMIT, 1, where(x < -_ERF_LIMIT, full((), -1, x.dtype), fitted))


@rule(aten.sigmoid.default)
@in_float32
def sigmoid(x: Array) -> Array:
    return 1 / (1 + unary("exp", -x))


@rule(aten.relu.default)
def relu(x: Array) -> Array:
    return binary("max", x, 0)


@rule(prims.floor)
def floor(x: Array) -> Array:
    return unary("floor", x) if x.dtype.is_floating_point else x


@rule(prims.ceil)
def ceil(x: Array) -> Array:
    return unary("ceil", x) if x.dtype.is_floating_point else x


@rule(prims.trunc)
def trunc(x: Array) -> Array:
    return where(x < 0, ceil(x), floor(x))


@rule(prims.round)
def round_to_even(x: Array) -> Array:
    if not x.dtype.is_floating_point:
        return x
    wide = abs(x.widened())
    below = floor(wide)
    odd = (below - 2 * floor(below * 0.5)).eq(1)
    up = (wide - below > 0.5) | ((wide - below).eq(0.5) & odd)
    return copy_sign(where(up, below + 1, below), x).to(x.dtype)


@rule(prims.sign)
def sign(x: Array) -> Array:
    return x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _nonzero_divisor(divisor: Array) -> None:
    if not divisor.dtype.is_floating_point:
        require(divisor.ne(0), "ZeroDivisionError")


@rule(prims.div)
def divide(a: Any, b: Any) -> Array:
    exact_reciprocal = isinstance(b, int | float) and abs(math.frexp(b)[0]) == 0.5
    a, b = _lifted(a, b)
    _nonzero_divisor(b)
    if a.dtype.is_floating_point and not exact_reciprocal and b.ndim == 0:
        # XLA multiplies by the reciprocal of a constant, which makes 49 / 49 less than 1.
        b = where(is_nan(a), a, b)
    return a / b


@rule(prims.fmod)
def fmod(a: Any, b: Any) -> Array:
    a, b = _lifted(a, b)
    _nonzero_divisor(b)
    return binary("rem", a, b)


@rule(prims.remainder)
def remainder(a: Any, b: Any) -> Array:
    a, b = _lifted(a, b)
    rest = fmod(a, b)
    return where(rest.ne(0) & (rest < 0).ne(b < 0), rest + b, rest)


@rule(prims.pow)
def power(base: Any, exponent: Any) -> Array:
    floating = _lifted(base, exponent)[0].dtype.is_floating_point
    if isinstance(exponent, int | float):
        if exponent in (0.5, -0.5) and floating:
            return unary("sqrt" if exponent > 0 else "rsqrt", base)
        if exponent in (-1, -2) and floating:
            return 1 / power(base, -exponent)
        if exponent in range(4 if floating else 17):
            ones = full(base.shape, 1, base.dtype)
            return functools.reduce(Array.__mul__, [base] * int(exponent) or [ones])
    if not floating:
        raise Unlowerable("XLA's integer power overflows differently")
    if isinstance(base, int | float) and base == 10:
        return power_of_ten(exponent)
    return binary("pow", base, exponent)


rule(prims.shift_left)(functools.partial(binary, "shift_left"))


@rule(prims.shift_right_arithmetic)
def shift_right(a: Any, b: Any) -> Array:
    a, b = _lifted(a, b)
    # The core op takes the top bit for a sign.
    signed = torch.int16 if a.dtype == torch.uint8 else a.dtype
    return binary("shift_right", a.to(signed), b.to(signed)).to(a.dtype)


rule(aten.__lshift__)(functools.partial(through_torch, torch.bitwise_left_shift))
rule(aten.__rshift__)(functools.partial(through_torch, torch.bitwise_right_shift))


@rule(prims.hypot)
def hypot(a: Array, b: Array) -> Array:
    x, y = abs(a.widened()), abs(b.widened())
    large, small = binary("max", x, y), binary("min", x, y)
    ratio = where(large.eq(0), large, small / large)
    length = large * unary("sqrt", 1 + ratio * ratio)
    return where(x.eq(math.inf) | y.eq(math.inf), math.inf, length).to(a.dtype)


@rule(aten.angle.default)
@in_float32
def angle(x: Array) -> Array:
    # Torch's versions disagree on whether -0 is negative.
    negative = sign_bit(x) if torch.tensor(-0.0, device="cpu").angle() else x < 0
    return where(is_nan(x), x, negative.to(x.dtype) * math.pi)


@rule(aten.binary_cross_entropy.default)
def binary_cross_entropy(x: Array, target: Array, *_: Any) -> Any:
    for name, array in {"input": x, "target": target}.items():
        require((array >= 0) & (array <= 1), f"all elements of {name} should be between 0 and 1")
    return NotImplemented


@rule(aten.view.dtype)
def reinterpret(x: Array, dtype: torch.dtype) -> Array:
    if dtype.itemsize != x.dtype.itemsize or torch.bool in (dtype, x.dtype):
        raise Unlowerable("it reinterprets bytes across elements")
    return bitcast(x, dtype)


@rule(aten._to_copy.default)
def to_copy(x: Array, *, dtype: torch.dtype | None = None, **_: Any) -> Array:
    return x.to(dtype or x.dtype)


@rule(aten.copy.default)
def copy(destination: Array, source: Any, non_blocking: bool = False) -> Array:
    source = scalar(source, destination.dtype)
    extra = max(source.ndim - destination.ndim, 0)
    return source.reshape(source.shape[extra:]).expand(destination.shape)


def _with_tensor_overload(op: Any) -> None:
    rule(op.Scalar)(lambda *args, **kwargs: apply(op.Tensor, *args, **kwargs))


for _op in (aten.add, aten.sub, aten.mul, aten.div):
    _with_tensor_overload(_op)
