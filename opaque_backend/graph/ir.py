"""The graph that every later stage reads: typed values and calls, with no tie to FX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from opaque_backend import private
from opaque_backend.graph.sizes import Expr, evaluate

# Regions compute in these. Any other dtype is handled by islands.
COMPUTED_DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)
CARRIED_DTYPES = COMPUTED_DTYPES | {torch.complex64, torch.complex128}

# Their results share their operand's storage, though their schemas do not say so.
_UNDECLARED_VIEWS = {"aten::_unsafe_view", "aten::unsafe_split", "aten::unsafe_split_with_sizes"}

# A module path and a source line.
type Label = tuple[str, str]


@dataclasses.dataclass(frozen=True)
class TensorType:
    shape: tuple[Any, ...]
    dtype: torch.dtype
    strides: tuple[Any, ...]
    # False where the bytes are not the values: sparse, conjugated, negated or meta tensors.
    plain: bool = True

    @classmethod
    def dense(
        cls, shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] | None = None
    ) -> "TensorType":
        """The type whose dimensions lie in memory in `order`, outermost first."""
        strides, step = [0] * len(shape), 1
        for dim in reversed(range(len(shape)) if order is None else order):
            strides[dim] = step
            step *= max(shape[dim], 1)
        return cls(tuple(shape), dtype, tuple(strides))

    def contiguous(self) -> "TensorType":
        if all(isinstance(size, int) for size in self.shape):
            return TensorType.dense(self.shape, self.dtype)
        return TensorType(self.shape, self.dtype, (None,) * len(self.shape))

    @functools.cached_property
    def static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape + self.strides)

    @functools.cached_property
    def order(self) -> tuple[int, ...] | None:
        """The dimensions, outermost first, if the elements fill their memory exactly once."""
        if not self.static:
            return None
        if 0 in self.shape:
            return tuple(range(len(self.shape)))
        long = [dim for dim, size in enumerate(self.shape) if size != 1]
        ranked = iter(sorted(long, key=lambda dim: -self.strides[dim]))
        order = tuple(dim if size == 1 else next(ranked) for dim, size in enumerate(self.shape))
        expected = TensorType.dense(self.shape, self.dtype, order).strides
        return order if all(self.strides[dim] == expected[dim] for dim in long) else None

    @property
    def nbytes(self) -> int:
        return int(math.prod(self.shape) * self.dtype.itemsize)

    def bound(self, symbols: Mapping[str, int]) -> "TensorType":
        shape, strides = (
            tuple(evaluate(size, symbols) for size in sizes) for sizes in (self.shape, self.strides)
        )
        return TensorType(shape, self.dtype, strides, self.plain)

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{str(self.dtype).removeprefix('torch.')}[{sizes}]"


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """A tensor, or any other object if it has no type."""

    type: TensorType | None = None

    @property
    def tensor(self) -> TensorType:
        assert self.type is not None
        return self.type


class Record(NamedTuple):
    """A named tuple, dataclass or special dict among a call's arguments or results."""

    cls: Any
    fields: dict[str, Any]


@dataclasses.dataclass(eq=False)
class Call:
    """`result = target(*args, **kwargs)`. All three nest Values among constants."""

    name: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    source: str = ""
    module: str = ""
    effectful: bool = False
    # Bookkeeping on the host around a real op. It joins an island and is never reported.
    glue: bool = False
    # Set where a pass wants an island although the op could be lowered.
    placed: str = ""

    @functools.cached_property
    def operands(self) -> list[Value]:
        return list(dict.fromkeys(leaves((self.args, self.kwargs), Value)))

    @property
    def results(self) -> list[Value]:
        return list(leaves(self.result, Value))

    @property
    def label(self) -> Label:
        return self.module, self.source

    @property
    def is_op(self) -> bool:
        return isinstance(self.target, private.OpOverload)

    @property
    def is_aten(self) -> bool:
        """One of torch's own ops, which keeps no operand and returns what it declares."""
        return self.name.startswith(("aten::", "prims::"))

    @property
    def is_collective(self) -> bool:
        return self.name.startswith("_c10d_functional::")

    @property
    def is_view(self) -> bool:
        return (
            self.is_op and self.is_aten and (self.target.is_view or self.name in _UNDECLARED_VIEWS)
        )

    @property
    def is_size_arithmetic(self) -> bool:
        return self.glue and not (self.is_aten or any(value.type for value in self.results))

    @property
    def is_random(self) -> bool:
        tagged = self.is_op and torch.Tag.nondeterministic_seeded in self.target.tags
        # Attention and dropout have the tag even where they do not drop.
        given = self.named_args() if tagged else {}
        return tagged and bool(given.get("dropout_p", True)) and given.get("train") is not False

    @property
    def mutates(self) -> bool:
        return bool(getattr(getattr(self.target, "_schema", None), "is_mutable", False))

    @property
    def is_pure(self) -> bool:
        """An ATen call whose only effect is its result, which its operands decide."""
        return self.is_aten and not (self.mutates or self.effectful or self.is_random)

    def derive(self, target: Any, args: Sequence[Any], result: Any, **fields: Any) -> "Call":
        """A call of another op that stems from the same line of the user's code."""
        fields = {"kwargs": {}, "source": self.source, "module": self.module} | fields
        return Call(target._schema.name, target, tuple(args), result=result, **fields)

    def with_all_arguments(self) -> "Call":
        """An op's call with its defaults spelled out, so that a callback needs none of its own."""
        schema, given = self.target._schema.arguments, self.named_args()
        args = tuple(given[arg.name] for arg in schema if not arg.kwarg_only)
        kwargs = {arg.name: given[arg.name] for arg in schema if arg.kwarg_only}
        return dataclasses.replace(self, args=args, kwargs=kwargs)

    def named_args(self) -> dict[str, Any]:
        """An op's arguments by name, with the defaults filled in."""
        schema = self.target._schema.arguments
        given = dict(zip((arg.name for arg in schema), self.args, strict=False)) | self.kwargs
        return {arg.name: given.get(arg.name, arg.default_value) for arg in schema}


@dataclasses.dataclass(frozen=True)
class Symbol:
    """Where a call's inputs hold a symbol's value: the input itself, a size, or a stride."""

    name: str
    input: int
    part: str
    dim: int = 0
    # What is found there is `scale * symbol + offset`.
    scale: int = 1
    offset: int = 0

    def read(self, inputs: Sequence[Any]) -> int:
        given = inputs[self.input]
        if self.part != "value":
            given = (given.shape if self.part == "size" else given.stride())[self.dim]
        return (int(given) - self.offset) // self.scale


@dataclasses.dataclass(eq=False)
class Graph:
    inputs: list[Value]
    calls: list[Call]
    outputs: Any
    constants: dict[Value, Any] = dataclasses.field(default_factory=dict)
    symbols: list[Symbol] = dataclasses.field(default_factory=list)

    def with_calls(self, calls: list[Call]) -> "Graph":
        return dataclasses.replace(self, calls=calls)


def leaves(tree: Any, kind: Any = object) -> Iterator[Any]:
    if isinstance(tree, Record):
        tree = tree.fields
    if isinstance(tree, dict):
        tree = list(tree.values())
    if isinstance(tree, list | tuple):
        for item in tree:
            yield from leaves(item, kind)
    elif isinstance(tree, kind):
        yield tree


def mapped(tree: Any, function: Callable[[Any], Any], kind: Any = object) -> Any:
    """`tree` with `function` applied to its leaves of `kind`."""
    if isinstance(tree, Record):
        return Record(tree.cls, mapped(tree.fields, function, kind))
    if isinstance(tree, dict):
        return {key: mapped(item, function, kind) for key, item in tree.items()}
    if isinstance(tree, list):
        return [mapped(item, function, kind) for item in tree]
    if isinstance(tree, tuple):
        return tuple(mapped(item, function, kind) for item in tree)
    return function(tree) if isinstance(tree, kind) else tree


def bind_sizes(graph: Graph, symbols: Mapping[str, int]) -> Graph:
    """A copy of a symbolic graph for one set of sizes."""
    bound = rebuilt(graph, lambda type: type.bound(symbols), lambda size: evaluate(size, symbols))
    return dataclasses.replace(bound, symbols=[])


def rebuilt(
    graph: Graph, retype: Callable[[TensorType], TensorType], resize: Callable[[Expr], Any]
) -> Graph:
    """A copy with new values. Arithmetic on sizes that have become numbers is done now."""
    copies: dict[Value, Any] = {}

    def bind(leaf: Any) -> Any:
        if isinstance(leaf, Expr):
            return resize(leaf)
        if isinstance(leaf, Graph):
            return rebuilt(leaf, retype, resize)
        if isinstance(leaf, Value):
            if leaf not in copies:
                copies[leaf] = Value(leaf.type and retype(leaf.type))
            return copies[leaf]
        return leaf

    calls = []
    for call in graph.calls:
        args, kwargs, result = mapped((call.args, call.kwargs, call.result), bind)
        bound = dataclasses.replace(call, args=args, kwargs=kwargs, result=result)
        if bound.is_size_arithmetic and not any(leaves((args, kwargs), Value | Expr)):
            copies[call.result] = call.target(*args, **kwargs)
        else:
            calls.append(bound)
    constants = {bind(value): constant for value, constant in graph.constants.items()}
    return Graph(
        mapped(graph.inputs, bind), calls, mapped(graph.outputs, bind), constants, graph.symbols
    )


def nested_calls(graph: Graph) -> Iterator[Call]:
    """The graph's calls, and those of the graphs that they take."""
    for call in graph.calls:
        yield call
        for body in leaves(call.args, Graph):
            yield from nested_calls(body)


def view_roots(calls: Sequence[Call]) -> dict[Value, Value]:
    """For each view, the value that owns its storage."""
    roots: dict[Value, Value] = {}
    for call in calls:
        if call.is_view:
            roots.update(dict.fromkeys(call.results, roots.get(call.args[0], call.args[0])))
    return roots


def without_dead_calls(graph: Graph) -> Graph:
    """Drops ATen calls that a rewrite left unread."""
    live = set(leaves(graph.outputs, Value))
    calls = []
    for call in reversed(graph.calls):
        if not call.is_pure or not call.results or live.intersection(call.results):
            live.update(call.operands)
            calls.append(call)
    return graph.with_calls(calls[::-1])
