"""The JAX lowerer: one `jax.lax` call for each core op."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import lax

from opaque_backend.graph import core
from opaque_backend.graph.core import Function, Instr
from opaque_backend.graph.ir import mapped
from opaque_backend.graph.sizes import OPERATIONS, Expr, evaluate
from opaque_backend.lowering.dtypes import JAX_DTYPES

_SIZE_OPERATIONS = OPERATIONS | {
    "Max": lambda *sizes: functools.reduce(jax.core.max_dim, sizes),
    "Min": lambda *sizes: functools.reduce(jax.core.min_dim, sizes),
}
_RENAMED = {"shift_right": "shift_right_arithmetic"}
_RENAMED |= {name: f"bitwise_{name}" for name in ("and", "or", "xor", "not")}
_REDUCERS = {"add": "sum", "mul": "prod"}


def sized(tree: Any, symbols: Mapping[str, Any]) -> Any:
    """`tree` with JAX's symbolic sizes in place of ours."""
    return mapped(tree, lambda size: evaluate(size, symbols, _SIZE_OPERATIONS), Expr)


def trace(function: Function, symbols: Mapping[str, Any], *arguments: Any) -> list[Any]:
    values = list(arguments)
    for instr in function.body[len(arguments) :]:
        if symbols:
            instr = Instr(*sized(instr, symbols))
        value = _RULES[instr.op](instr, *core.permuted(values, instr.operands), *instr.attrs)
        values.append(_respelled(value, instr.shape) if symbols else value)
    return [values[output] for output in function.outputs]


def _respelled(value: Any, shape: Any) -> Any:
    """JAX takes `(n - 2) // 2 + 1` and `n // 2` for different sizes. This pads by nothing."""
    if value.shape == shape:
        return value
    widths = [(0, ours - theirs, 0) for ours, theirs in zip(shape, value.shape, strict=True)]
    return lax.pad(value, np.zeros((), value.dtype), widths)


def _cumsum(instr: Instr, x: Any, dim: int) -> Any:
    size = x.shape[dim]
    if isinstance(size, int):
        return lax.cumsum(x, dim)

    # For a symbolic size JAX would leave a custom call, so this doubles a shift instead.
    def doubled(state: Any) -> Any:
        shift, sums = state
        padded = lax.concatenate([lax.full_like(sums, 0), sums], dim)
        return shift * 2, sums + lax.dynamic_slice_in_dim(padded, size - shift, size, dim)

    return lax.while_loop(
        lambda state: state[0] < jax.numpy.asarray(size), doubled, (np.int64(1), x)
    )[1]


def _constant(instr: Instr, text: str) -> Any:
    with np.errstate(over="ignore"):
        return np.array(core.constant_value(text, instr.dtype)).astype(JAX_DTYPES[instr.dtype])


def _argsort(instr: Instr, keys: Any, dim: int) -> Any:
    positions = lax.broadcasted_iota(np.int64, instr.shape, dim)
    return lax.sort((keys, positions), dim, is_stable=True, num_keys=1)[1]


def channels_last_numbers(rank: int) -> Any:
    image = (0, rank - 1, *range(1, rank - 1))
    return lax.ConvDimensionNumbers(image, (rank - 1, rank - 2, *range(rank - 2)), image)


def _convolution(instr: Instr, x: Any, kernel: Any, *attrs: Any) -> Any:
    *geometry, groups, precision = attrs
    arguments: Any = x, kernel, *geometry, channels_last_numbers(x.ndim), groups, 1, precision
    return lax.conv_general_dilated(*arguments)


def _gather(instr: Instr, x: Any, indices: Any) -> Any:
    kept = tuple(range(indices.ndim - 1, len(instr.shape)))
    numbers = lax.GatherDimensionNumbers(kept, (0,), (0,))
    return lax.gather(x, indices, numbers, (1, *x.shape[1:]), mode="promise_in_bounds")


def _scatter(instr: Instr, x: Any, indices: Any, updates: Any, combine: str) -> Any:
    scatter = lax.scatter if combine == "set" else getattr(lax, f"scatter_{combine}")
    numbers = lax.ScatterDimensionNumbers(tuple(range(indices.ndim - 1, updates.ndim)), (0,), (0,))
    return scatter(x, indices, updates, numbers, mode="promise_in_bounds")


def _elementwise(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda instr, *operands: function(*operands)


_RULES: dict[str, Callable[..., Any]] = {
    name: _elementwise(getattr(lax, _RENAMED.get(name, name)))
    for name in core.ELEMENTWISE - {"convert", "bitcast"}
} | {
    "convert": lambda instr, x: lax.convert_element_type(x, JAX_DTYPES[instr.dtype]),
    "bitcast": lambda instr, x: lax.bitcast_convert_type(x, JAX_DTYPES[instr.dtype]),
    "constant": _constant,
    "size": lambda instr, size: jax.numpy.asarray(size, np.int64),
    "iota": lambda instr, dim: lax.broadcasted_iota(np.int64, instr.shape, dim),
    "broadcast": lambda instr, x, dims: lax.broadcast_in_dim(x, instr.shape, dims),
    "reshape": lambda instr, x: lax.reshape(x, instr.shape),
    "transpose": lambda instr, x, permutation: lax.transpose(x, permutation),
    "slice": lambda instr, x, *bounds: lax.slice(x, *bounds),
    "concatenate": lambda instr, *arguments: lax.concatenate(arguments[:-1], arguments[-1]),
    "pad": lambda instr, x, value, widths: lax.pad(x, value, widths),
    "update": lambda instr, x, part, starts: lax.dynamic_update_slice(x, part, starts),
    "reverse": lambda instr, x, dims: lax.rev(x, dims),
    "reduce": lambda instr, x, how, dims: getattr(lax, f"reduce_{_REDUCERS.get(how, how)}")(
        x, dims
    ),
    "cumsum": _cumsum,
    "argsort": _argsort,
    "dot": lambda instr, a, b, contracting, batch, precision: lax.dot_general(
        a, b, (contracting, batch), precision=precision
    ),
    "convolution": _convolution,
    "gather": _gather,
    "scatter": _scatter,
}
