"""Writes calls as Python source. An interpreter would cost more than a small island's body.

The source holds only generated names. Every constant, and so all of the user's text, reaches it
through the namespace.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch

from opaque_backend.errors import at
from opaque_backend.graph.ir import Call, Graph, Record, Symbol, Value, leaves
from opaque_backend.graph.sizes import OPERATIONS, Expr
from opaque_backend.graph.trees import matching
from opaque_backend.runtime.buffers import restrided, verified
from opaque_backend.runtime.callbacks import BINDINGS, resolve


def is_verified(call: Call) -> bool:
    """Whether the user's code makes its results, so that they must be checked against the fake."""
    torchs_own = call.is_aten or call.name.startswith("higher_order::")
    return not call.glue and (not torchs_own or call.name in BINDINGS.callbacks)


class Source:
    """`resolver` says what to run for a call."""

    def __init__(self, resolver: Callable[[Call], Any] = resolve) -> None:
        self._resolver = resolver
        self._lines: list[str] = []
        self._indent = ""
        self._names: dict[Value, str] = {}
        self._namespace: dict[str, Any] = dict(OPERATIONS)
        self._constants: dict[int, str] = {}

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    @contextlib.contextmanager
    def function(self, parameters: Sequence[str]) -> Iterator[str]:
        name = f"f{len(self._lines)}"
        self.line(f"def {name}({', '.join(parameters)}):")
        self._indent += " "
        self.line("pass")
        yield name
        self._indent = self._indent[:-1]

    def compiled(self) -> dict[str, Any]:
        exec(compile("\n".join(self._lines), "<opaque_backend>", "exec"), self._namespace)
        return self._namespace

    def constant(self, constant: Any) -> str:
        name = self._constants.setdefault(id(constant), f"k{len(self._constants)}")
        self._namespace[name] = constant
        return name

    def name(self, value: Value) -> str:
        return self._names.setdefault(value, f"v{len(self._names)}")

    def text(self, tree: Any) -> str:
        if isinstance(tree, Value):
            return self.name(tree)
        if isinstance(tree, Expr):
            return str(tree)
        if isinstance(tree, Graph):
            return self.graph(tree)
        if isinstance(tree, Record):
            return f"{self.constant(tree.cls)}(**{self.text(tree.fields)})"
        if isinstance(tree, dict):
            items = (f"{self.constant(key)}: {self.text(item)}" for key, item in tree.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(tree, list | tuple):
            listed = "".join(f"{self.text(item)}," for item in tree)
            return f"[{listed}]" if isinstance(tree, list) else f"({listed})"
        return self.constant(tree)

    def apply(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
        arguments = [*map(self.text, args), *([f"**{self.text(kwargs)}"] if kwargs else [])]
        return f"{self.constant(function)}({', '.join(arguments)})"

    def symbols(self, symbols: Sequence[Symbol], inputs: str) -> None:
        for symbol in symbols:
            self.line(f"{symbol.name} = {self.constant(symbol.read)}({inputs})")

    def graph(self, graph: Graph) -> str:
        """Defines a function that runs the whole graph on the host."""
        inputs = list(map(self.name, graph.inputs))
        with self.function(inputs) as name:
            self.symbols(graph.symbols, f"[{', '.join(inputs)}]")
            for value, constant in graph.constants.items():
                self.line(f"{self.name(value)} = {self.constant(constant)}")
            self.calls(graph.calls, set(leaves(graph.outputs, Value)))
            self.line(f"return {self.text(graph.outputs)}")
        return name

    def calls(self, calls: Sequence[Call], kept: Collection[Value]) -> None:
        """Frees each value that is not `kept` after its last reader."""
        last_reader = {value: call for call in calls for value in call.operands}
        for call in calls:
            self._call(call)
            spent = [v for v in call.operands if last_reader[v] is call and v not in kept]
            if spent and call is not calls[-1]:
                self.line(f"del {', '.join(map(self.name, spent))}")

    def _call(self, call: Call) -> None:
        arguments = [*map(self.text, call.args)]
        arguments += [f"**{self.text(call.kwargs)}"] if call.kwargs else []
        invocation = f"{self.constant(self._resolver(call))}({', '.join(arguments)})"
        if not is_verified(call):
            self.line(f"{self._pattern(call.result)} = {invocation}")
            # Placement changes layouts, and ATen's results follow those of its operands.
            for value in call.results if call.placed else ():
                self.restride(value, value.tensor.strides)
            return
        op = self.constant(call.name + at(call.source))
        if isinstance(call.result, Value):
            self.line(f"{self.name(call.result)} = {invocation}")
        else:
            unpacked = (
                f"{self.constant(matching)}({invocation}, {self.constant(call.result)}, {op})"
            )
            self.line(f"{self.text(call.results)} = {unpacked}")
        for value in call.results:
            if value.type is not None:
                self._verify(value, op)

    def _pattern(self, result: Any) -> str:
        if isinstance(result, list | tuple) and result:
            return f"[{', '.join(map(self._pattern, result))}, *_]"
        return self.name(result) if isinstance(result, Value) else "_"

    def check(self, value: Value, op: str) -> None:
        name, type = self.name(value), value.tensor
        shape = self.constant(type.shape) if type.static else self.text(type.shape)
        dtype, tensor = self.constant(type.dtype), self.constant(torch.Tensor)
        self.line(
            f"if type({name}) is not {tensor} or {name}.shape != {shape} or {name}.dtype is not "
            f"{dtype}: {name} = {self.constant(verified)}({name}, {shape}, {dtype}, {op})"
        )

    def _verify(self, value: Value, op: str) -> None:
        self.check(value, op)
        # Later views were traced for the declared strides.
        if value.tensor.plain and None not in value.tensor.strides + value.tensor.shape:
            self.restride(value, value.tensor.strides)

    def restride(self, value: Value, strides: tuple[Any, ...]) -> None:
        name = self.name(value)
        wanted = self.constant(strides) if value.tensor.static else self.text(strides)
        lazy = f"{name}.is_neg()" + (f" or {name}.is_conj()" * value.tensor.dtype.is_complex)
        self.line(
            f"if {name}.stride() != {wanted} or {lazy}: "
            f"{name} = {self.constant(restrided)}({name}, {wanted})"
        )


def on_host(graph: Graph, resolver: Callable[[Call], Any] = resolve) -> Callable[..., Any]:
    source = Source(resolver)
    name = source.graph(graph)
    return source.compiled()[name]
