"""The torch-xla lowerer: one XLA builder call for each core op.

Only the worker process imports this module, because importing torch-xla changes torch globally.
"""

import functools
import string
from collections.abc import Callable
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_builder as xb

from opaque_backend.graph import core
from opaque_backend.graph.core import Function, Instr

# The second is torch-xla's own spelling.
_RENAMED = {"shift_left": "ShiftLeft", "shift_right": "ShifRight"}


def lower(function: Function) -> bytes:
    """The function as a portable StableHLO artifact. It must have a parameter."""
    builder = xb.create_builder("region")
    # torch-xla numbers a graph's inputs from the last operand to the first.
    parameters = function.parameters[::-1]
    values = [xb.mkparam(builder, at, _shape(instr)) for at, instr in enumerate(parameters)][::-1]
    for instr in function.body[len(values) :]:
        operands = core.permuted(values, instr.operands) or [builder]
        values.append(_RULES[instr.op](instr, *operands, *instr.attrs))
        if values[-1].shape().shape != _shape(instr).shape:
            raise TypeError(f"torch-xla gave {values[-1].shape().shape} for {instr}")
    computation = xb.Op.tuple(core.permuted(values, function.outputs), builder).build("region")
    placeholders = [xb.create_placeholder_tensor(instr.shape, instr.dtype) for instr in parameters]
    results = xb.xla_computation_as_func(computation, "region")(placeholders)
    return bytes(torch_xla._XLAC._get_stablehlo(results, "CPU:0", [], True))


def _shape(instr: Instr) -> Any:
    return xb.mkshape(xb.Op.from_torch_type(instr.dtype), instr.shape)


def _scalar(builder: Any, value: Any, dtype: torch.dtype) -> Any:
    wide = torch.tensor(value, dtype=torch.float64 if dtype.is_floating_point else torch.int64)
    return xb.Op.constant(builder, wide.to(dtype))


@functools.cache
def _combiner(combine: str, dtype: torch.dtype) -> Any:
    def body(old: Any, new: Any) -> Any:
        return new if combine == "set" else xb.mkop(combine.capitalize(), (old.op, new.op))

    return xb.create_computation(combine, body, [xb.mkshape(xb.Op.from_torch_type(dtype), ())] * 2)


def _reduce(instr: Instr, x: Any, combine: str, dims: tuple[int, ...]) -> Any:
    start = _scalar(x.builder(), core.identity(combine, instr.dtype), instr.dtype)
    return x.reduce(start, _combiner(combine, instr.dtype), dims)


def _cumsum(instr: Instr, x: Any, dim: int) -> Any:
    window = [size if axis == dim else 1 for axis, size in enumerate(instr.shape)]
    zero = _scalar(x.builder(), 0, instr.dtype)
    padded = x.pad(zero, [(size - 1, 0, 0) for size in window])
    return padded.reduce_window(zero, _combiner("add", instr.dtype), window, [1] * len(window))


def _argsort(instr: Instr, keys: Any, dim: int) -> Any:
    positions = xb.Op.iota(keys.builder(), _shape(instr), dim)
    scalars = [keys.shape().as_scalar()] * 2 + [positions.shape().as_scalar()] * 2
    less = xb.create_computation("less", lambda left, right, *_: left < right, scalars)
    return xb.Op.sort([keys, positions], less, dim, is_stable=True).get_tuple_element(1)


def _dot(instr: Instr, a: Any, b: Any, *attrs: Any) -> Any:
    product = _product(a.shape().sizes, b.shape().sizes, instr.dtype, *attrs[:2])
    return xb.Op.call(product, [b, a]).get_tuple_element(0)


@functools.lru_cache(maxsize=1024)
def _product(left_shape: Any, right_shape: Any, dtype: Any, contracting: Any, batch: Any) -> Any:
    """The builder has no general product, but an einsum of lazy tensors lowers to one."""
    left = string.ascii_lowercase[: len(left_shape)]
    shared = dict(zip(contracting[1] + batch[1], contracting[0] + batch[0], strict=True))
    right = "".join(
        left[shared[dim]] if dim in shared else string.ascii_uppercase[dim]
        for dim in range(len(right_shape))
    )
    free = [letter for letter in left + right if (letter in left) != (letter in right)]
    equation = f"{left},{right}->{''.join([*core.permuted(left, batch[0]), *free])}"
    operands = [xb.create_placeholder_tensor(shape, dtype) for shape in (left_shape, right_shape)]
    context = torch_xla._XLAC.lowering.LoweringContext("product")
    context.build([torch.einsum(equation, *operands)])
    return xb.computation_from_module_proto("product", context.hlo())


def _convolution(instr: Instr, x: Any, kernel: Any, *attrs: Any) -> Any:
    *geometry, groups, precision = attrs
    last = len(instr.shape) - 1
    image, window = tuple(range(1, last)), tuple(range(last - 1))
    numbers = 0, last, last - 1, last, 0, last, image, window, image
    return x.conv_general_dilated(kernel, *geometry, *numbers, groups, 1, precision)


def _gather(instr: Instr, x: Any, indices: Any) -> Any:
    last = indices.shape().rank - 1
    return xb.mkop(
        "Gather",
        (x.op, indices.op),
        offset_dims=tuple(range(last, len(instr.shape))),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
        index_vector_dim=last,
        slice_sizes=(1, *x.shape().sizes[1:]),
    )


def _scatter(instr: Instr, x: Any, indices: Any, updates: Any, combine: str) -> Any:
    last = indices.shape().rank - 1
    kept = tuple(range(last, updates.shape().rank))
    return x.scatter(indices, updates, _combiner(combine, instr.dtype), kept, (0,), (0,), last)


def _elementwise(name: str) -> Callable[..., Any]:
    return lambda instr, *operands: xb.mkop(name, [operand.op for operand in operands])


_RULES: dict[str, Callable[..., Any]] = {
    name: _elementwise(_RENAMED.get(name, name.capitalize())) for name in core.ELEMENTWISE
} | {
    "convert": lambda instr, x: x.cast(_shape(instr).dtype),
    "bitcast": lambda instr, x: x.bitcast(_shape(instr).dtype),
    "constant": lambda instr, builder, text: _scalar(
        builder, core.constant_value(text, instr.dtype), instr.dtype
    ),
    "iota": lambda instr, builder, dim: xb.Op.iota(builder, _shape(instr), dim),
    "broadcast": lambda instr, x, dims: x.broadcast_in_dim(instr.shape, dims),
    "reshape": lambda instr, x: x.reshape(instr.shape),
    "transpose": lambda instr, x, permutation: x.transpose(permutation),
    "slice": lambda instr, x, *bounds: x.slice(*bounds),
    "concatenate": lambda instr, *arguments: xb.Op.concat_in_dim(arguments[:-1], arguments[-1]),
    "pad": lambda instr, x, value, widths: x.pad(value, widths),
    "update": lambda instr, x, part, starts: x.dynamic_update_slice(
        part, [_scalar(x.builder(), start, torch.int64) for start in starts]
    ),
    "reverse": lambda instr, x, dims: x.rev(dims),
    "reduce": _reduce,
    "cumsum": _cumsum,
    "argsort": _argsort,
    "dot": _dot,
    "convolution": _convolution,
    "gather": _gather,
    "scatter": _scatter,
}
