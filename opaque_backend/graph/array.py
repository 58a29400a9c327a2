"""A small NumPy-like layer over the core ops, in which the rules are written."""

import contextvars
import dataclasses
import math
import platform
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.builder import Builder
from opaque_backend.graph.core import COMPARISONS, Instr, permuted
from opaque_backend.graph.ir import COMPUTED_DTYPES, mapped
from opaque_backend.graph.sizes import SizeTable

HALF_DTYPES = (torch.float16, torch.bfloat16)
_ON_BOOLS = {"add": "or", "max": "or", "mul": "and", "min": "and"}


class Unlowerable(Exception):
    """The op under decomposition has no exact form in core ops. The message says why."""


@dataclasses.dataclass
class Trace:
    """The state of one op's decomposition."""

    sizes: SizeTable
    builder: Builder = dataclasses.field(default_factory=Builder)
    checks: list[tuple["Array", str]] = dataclasses.field(default_factory=list)
    # Present where random ops are to draw inside the program.
    random_key: "Array | None" = None

    def plain(self, size: torch.SymInt) -> Any:
        translated = self.sizes.size(size)
        if translated is None:
            raise Unlowerable(f"the size {size} has no plain form")
        return translated


TRACE: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")


def _operator(op: str, swap: bool = False) -> Callable[["Array", Any], "Array"]:
    return lambda self, other: binary(op, other, self) if swap else binary(op, self, other)


@dataclasses.dataclass(eq=False)
class Array:
    position: int
    shape: tuple[Any, ...]
    dtype: torch.dtype
    # The dimensions along which an op's operand is known only to repeat.
    repeats: tuple[int, ...] = ()

    __add__, __radd__ = _operator("add"), _operator("add", swap=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", swap=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", swap=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", swap=True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    eq, ne = _operator("eq"), _operator("ne")

    def __neg__(self) -> "Array":
        return unary("neg", self)

    def __invert__(self) -> "Array":
        return unary("not", self)

    def __abs__(self) -> "Array":
        return unary("abs", self) if self.dtype.is_signed else self

    def __bool__(self) -> bool:
        raise Unlowerable("it branches on its data")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def axis(self, dim: int) -> int:
        return dim % max(self.ndim, 1)

    def others(self, dims: Iterable[int]) -> list[int]:
        return sorted(set(range(self.ndim)).difference(dims))

    def resized(self, dim: int, *sizes: Any) -> tuple[Any, ...]:
        """The shape with `sizes` in place of `dim`."""
        return (*self.shape[:dim], *sizes, *self.shape[dim + 1 :])

    def to(self, dtype: torch.dtype) -> "Array":
        if dtype == self.dtype:
            return self
        if dtype == torch.bool:
            return self.ne(0)
        if self.dtype.is_floating_point and not dtype.is_floating_point:
            return _truncated(self.widened(), dtype)
        return emit("convert", [self], self.shape, dtype)

    def widened(self) -> "Array":
        """In the dtype that torch computes in."""
        return self.to(torch.float32) if self.dtype in HALF_DTYPES else self

    def reshape(self, shape: Sequence[Any]) -> "Array":
        return emit("reshape", [self], shape, self.dtype)

    def transpose(self, permutation: Iterable[int]) -> "Array":
        dims = tuple(permutation)
        return emit("transpose", [self], permuted(self.shape, dims), self.dtype, dims)

    def spread(self, shape: Sequence[Any], dims: Iterable[int]) -> "Array":
        """Broadcasts, with this array's dimensions at `dims` of the result."""
        kept = [
            (size, dim)
            for size, dim in zip(self.shape, dims, strict=True)
            if not is_one(size) or is_one(shape[dim])
        ]
        source = self.reshape([size for size, _ in kept])
        return emit("broadcast", [source], shape, self.dtype, tuple(dim for _, dim in kept))

    def expand(self, shape: Sequence[Any]) -> "Array":
        return self.spread(shape, range(len(shape) - self.ndim, len(shape)))

    def slice(self, dim: int, start: Any, count: Any, step: int = 1) -> "Array":
        starts, limits, steps = [0] * self.ndim, list(self.shape), [1] * self.ndim
        starts[dim], limits[dim], steps[dim] = start, start + (count - 1) * step + 1, step
        if statically_known_true(count == 0):
            return full(self.resized(dim, 0), 0, self.dtype)
        attrs = tuple(starts), tuple(limits), tuple(steps)
        return emit("slice", [self], self.resized(dim, count), self.dtype, *attrs)

    def pad(self, widths: dict[int, tuple[Any, Any, int]], value: Any) -> "Array":
        every = tuple(widths.get(dim, (0, 0, 0)) for dim in range(self.ndim))
        shape = [
            low + high + size + (torch.sym_max(size - 1, 0) * interior if interior else 0)
            for size, (low, high, interior) in zip(self.shape, every, strict=True)
        ]
        return emit("pad", [self, scalar(value, self.dtype)], shape, self.dtype, every)

    def reduce(self, combine: str, dims: Iterable[int], keepdim: bool = False) -> "Array":
        axes = tuple(sorted(dims)) if self.ndim else ()
        if not axes:
            return self
        if self.dtype == torch.bool:
            combine = _ON_BOOLS.get(combine, combine)
        kept = permuted(self.shape, self.others(axes))
        reduced = emit("reduce", [self], kept, self.dtype, combine, axes)
        if not keepdim:
            return reduced
        return reduced.reshape([1 if dim in axes else size for dim, size in enumerate(self.shape)])


def emit(
    op: str, operands: Sequence[Array], shape: Sequence[Any], dtype: torch.dtype, *attrs: Any
) -> Array:
    if dtype not in COMPUTED_DTYPES:
        raise Unlowerable(f"it computes in {dtype}")
    trace = TRACE.get()
    plain_attrs, plain_shape = mapped((attrs, tuple(shape)), trace.plain, torch.SymInt)
    positions = tuple(operand.position for operand in operands)
    position = trace.builder.add(Instr(op, positions, plain_attrs, plain_shape, dtype))
    return Array(position, tuple(shape), dtype)


def is_one(size: Any) -> bool:
    return same_size(size, 1)


def same_size(left: Any, right: Any) -> bool:
    return bool(statically_known_true(left == right))


def scalar(value: Any, dtype: torch.dtype) -> Array:
    if isinstance(value, Array):
        return value.to(dtype)
    if isinstance(value, torch.SymInt):
        return emit("size", [], (), torch.int64, value).to(dtype)
    if not isinstance(value, int | float):
        raise Unlowerable(f"it takes a {type(value).__name__}")
    if dtype.is_floating_point:
        return emit("constant", [], (), dtype, repr(float(value)))
    if dtype == torch.bool:
        return emit("constant", [], (), dtype, repr(int(bool(value))))
    limits = torch.iinfo(dtype)
    wrapped = (int(value) - limits.min) % 2**limits.bits + limits.min
    return emit("constant", [], (), dtype, repr(wrapped))


def full(shape: Sequence[Any], value: Any, dtype: torch.dtype) -> Array:
    return scalar(value, dtype).expand(shape)


def iota(shape: Sequence[Any], dim: int) -> Array:
    return emit("iota", [], shape, torch.int64, dim)


def broadcast_shape(arrays: Sequence[Array]) -> list[Any]:
    shape: list[Any] = [1] * max(array.ndim for array in arrays)
    for array in arrays:
        for dim, size in enumerate(array.shape, len(shape) - array.ndim):
            if not is_one(size):
                shape[dim] = size
    return shape


def _aligned(*operands: Any) -> list[Array]:
    """Operands of one dtype and shape. As in torch, a 0-d array yields its dtype."""
    arrays = [operand for operand in operands if isinstance(operand, Array)]
    dtype = max(arrays, key=lambda array: array.ndim).dtype
    if any(array.ndim and array.dtype != dtype for array in arrays):
        raise Unlowerable("its decomposition mixes dtypes")
    shape = broadcast_shape(arrays)
    return [scalar(operand, dtype).expand(shape) for operand in operands]


def unary(op: str, x: Array) -> Array:
    wide = x.widened()
    return emit(op, [wide], x.shape, wide.dtype).to(x.dtype)


def binary(op: str, left: Any, right: Any) -> Array:
    left, right = _aligned(left, right)
    dtype = left.dtype
    left, right = left.widened(), right.widened()
    if op in COMPARISONS:
        if dtype == torch.bool:
            left, right = left.to(torch.uint8), right.to(torch.uint8)
        return emit(op, [left, right], left.shape, torch.bool)
    if dtype == torch.bool:
        op = _ON_BOOLS.get(op, op)
        if op not in ("and", "or", "xor"):
            raise Unlowerable(f"it applies {op} to booleans")
    return emit(op, [left, right], left.shape, left.dtype).to(dtype)


def where(condition: Array, on_true: Any, on_false: Any) -> Array:
    on_true, on_false = _aligned(on_true, on_false)
    shape = broadcast_shape([condition, on_true])
    operands = [array.expand(shape) for array in (condition, on_true, on_false)]
    return emit("select", operands, shape, on_true.dtype)


def concatenate(arrays: Sequence[Array], dim: int) -> Array:
    if len(arrays) == 1:
        return arrays[0]
    shape = arrays[0].resized(dim, sum(array.shape[dim] for array in arrays))
    return emit("concatenate", arrays, shape, arrays[0].dtype, dim)


def bitcast(x: Array, dtype: torch.dtype) -> Array:
    return emit("bitcast", [x], x.shape, dtype)


def float_bits(x: Array) -> Array:
    return bitcast(x, {2: torch.int16, 4: torch.int32, 8: torch.int64}[x.dtype.itemsize])


def require(condition: Array, message: str) -> None:
    """Makes the call fail with `message` unless `condition` holds everywhere."""
    TRACE.get().checks.append((condition.reduce("and", range(condition.ndim)), message))


def _truncated(x: Array, dtype: torch.dtype) -> Array:
    """Float to integer as torch's C++ does it. XLA alone would saturate."""
    through = torch.int64 if dtype in (torch.int64, torch.uint8) else torch.int32
    converted = emit("convert", [x], x.shape, through)
    if platform.machine() == "x86_64":
        lowest = torch.iinfo(through).min
        converted = where(abs(x) < -float(lowest), converted, lowest)
    return converted.to(dtype)
