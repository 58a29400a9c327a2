"""Reads a functional FX graph, with its metadata, into a Graph."""

import functools
import operator
import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import make_fx

from opaque_backend import private
from opaque_backend.errors import CompileError, at
from opaque_backend.graph import mutating, opaque, resize
from opaque_backend.graph.einsum import WholeEinsums
from opaque_backend.graph.ir import Call, Graph, Symbol, TensorType, Value, leaves, mapped
from opaque_backend.graph.sizes import Expr, SizeTable

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARY_FOLDERS = tuple(
    os.path.dirname(file) + os.sep for file in (torch.__file__, private.__file__)
)
_UNDESCRIBED = object()


def import_graph(
    module: fx.GraphModule, inline_ops: frozenset[str] = frozenset(), sizes: SizeTable | None = None
) -> Graph:
    sizes = sizes or SizeTable()
    examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
    symbols = _name_symbols(examples, sizes)
    graph = _Importer(sizes, inline_ops).read(module)
    graph.symbols = symbols
    return graph


def _name_symbols(examples: Sequence[Any], sizes: SizeTable) -> list[Symbol]:
    """Names the symbols among the inputs, then any size that they do not determine."""
    found: list[tuple[Any, int, str, int]] = []
    for position, example in enumerate(examples):
        if isinstance(example, torch.Tensor) and example.layout == torch.strided:
            found += [(size, position, "size", dim) for dim, size in enumerate(example.shape)]
            found += [(step, position, "stride", dim) for dim, step in enumerate(example.stride())]
        else:
            found.append((example, position, "value", 0))
    symbolic = [entry for entry in found if isinstance(entry[0], torch.SymInt)]
    symbols: list[Symbol] = []
    for size, position, part, dim in sorted(
        symbolic, key=lambda entry: not entry[0].node.expr.is_Symbol
    ):
        if sizes.size(size) is None:
            name = f"s{len(symbols)}"
            symbols.append(Symbol(name, position, part, dim, *sizes.name(size, name)))
    return symbols


@functools.lru_cache(maxsize=4096)
def _user_line(stack_trace: str) -> str:
    frames = _FRAME.findall(stack_trace)
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARY_FOLDERS)] or frames
    return ":".join(own[-1]) if own else ""


def origin(node: fx.Node) -> dict[str, str]:
    """The user's line and module path that a node stems from."""
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    path = list(modules.values())[-1][0] if modules else ""
    path = re.sub(r"^[LG]\['\w+'\]|\._modules|['\]]", "", path).replace("[", ".").strip(".")
    return {"source": _user_line(node.meta.get("stack_trace") or ""), "module": path}


class _Importer:
    def __init__(self, sizes: SizeTable, inline_ops: frozenset[str]) -> None:
        self._sizes = sizes
        self._inline_ops = inline_ops
        self._calls: list[Call] = []
        self._constants: dict[Value, Any] = {}
        self._examples: dict[Value, Any] = {}
        self._missized: set[Value] = set()

    def read(self, module: fx.GraphModule) -> Graph:
        examples = [node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]
        inputs = [self._value(example) for example in examples]
        known = map(self._known, examples, inputs)
        outputs = self._walk(module, list(known), None)
        return Graph(inputs, self._calls, outputs, self._constants)

    def _walk(self, module: fx.GraphModule, arguments: list[Any], at: dict[str, str] | None) -> Any:
        env: dict[fx.Node, Any] = {}
        remaining = iter(arguments)
        for node in module.graph.nodes:
            args, kwargs = mapped((node.args, node.kwargs), env.__getitem__, fx.Node)
            if node.op == "placeholder":
                env[node] = next(remaining)
            elif node.op == "get_attr":
                env[node] = self._attribute(operator.attrgetter(node.target)(module))
            elif node.op == "output":
                return args[0]
            elif node.target is operator.getitem and not isinstance(args[0], Value):
                env[node] = args[0] and args[0][args[1]]
            else:
                env[node] = self._call(node, args, kwargs, at or origin(node))

    def _attribute(self, attribute: Any) -> Any:
        if isinstance(attribute, fx.GraphModule):
            return _Importer(self._sizes, self._inline_ops).read(attribute)
        value = self._value(attribute)
        self._constants[value] = attribute
        return value

    def _value(self, example: Any) -> Value:
        value = Value()
        if isinstance(example, torch.Tensor):
            if example.device.type not in ("cpu", "meta"):
                raise CompileError(
                    f"A tensor is on {example.device}, but this backend takes and returns CPU "
                    "tensors. Move the model and its inputs with .cpu()."
                )
            strided = example.layout == torch.strided and not example.is_nested
            plain = strided and example.is_cpu and not (example.is_conj() or example.is_neg())
            shape = () if example.is_nested else tuple(map(self._sizes.size, example.shape))
            strides = map(self._sizes.size, example.stride()) if strided else [0] * len(shape)
            value.type = TensorType(shape, example.dtype, tuple(strides), plain)
        self._examples[value] = example
        return value

    def _known(self, example: Any, otherwise: Any) -> Any:
        """A size that the inputs determine needs no value and no call."""
        size = (
            self._sizes.size(example) if isinstance(example, torch.SymInt | torch.SymBool) else None
        )
        if isinstance(size, Expr):
            self._examples[size] = example  # type: ignore[index]
        return otherwise if size is None else size

    def _call(self, node: fx.Node, args: Any, kwargs: Any, at: dict[str, str]) -> Any:
        target: Any = node.target
        example = _example(node)
        if (size := self._known(example, None)) is not None:
            return size
        result = mapped(example, lambda leaf: None if leaf is None else self._value(leaf))
        if node.op == "call_method":
            target = getattr(torch.Tensor, target)
        call = Call(_name(target), target, args, kwargs, result, at["source"], at["module"])
        if target is torch.ops.higher_order.with_effects:
            return self._without_token(call)
        if call.name == "aten::_unique" or self._missized.intersection(call.operands):
            self._forget_sizes(call.results)
        self._append(call)
        return call.result

    def _forget_sizes(self, values: list[Value]) -> None:
        """Torch finds the size of `_unique`, which `index_fill`'s gradient uses, from zeros."""
        for value in values:
            if value.type and (unknown := (None,) * len(value.type.shape)):
                value.type = TensorType(unknown, value.type.dtype, unknown)
                self._missized.add(value)

    def _without_token(self, wrapped: Call) -> Any:
        """Islands run in program order anyway, so the token passes straight through."""
        token, target, *args = wrapped.args
        _, *results = wrapped.result or (None, None)
        result = results[0] if len(results) == 1 else tuple(results)
        origin = wrapped.source, wrapped.module
        call = Call(_name(target), target, tuple(args), wrapped.kwargs, result, *origin, True)
        self._append(call)
        return token, *results

    def _append(self, call: Call) -> None:
        if call.name in self._inline_ops and call.is_op:
            call.result = self._inline(call)
        elif opaque.is_wrapper(call):
            self._calls.append(opaque.unwrapped(call))
        elif resize.is_wrapper(call):
            self._calls.append(resize.unwrapped(call))
        elif mutating.is_wrapper(call):
            self._calls.extend(mutating.unwrapped(call))
        elif call.name == "_c10d_functional::wait_tensor":
            # The island of a collective has already waited, so that its result can be copied.
            call.result = call.args[0]
        elif call.is_op and not call.is_aten:
            call.effectful |= call.is_collective
            self._calls.append(call.with_all_arguments())
        else:
            on_scalars = not any(v.type for v in call.results) and not call.is_op
            call.glue = on_scalars and not isinstance(call.target, private.HigherOrderOperator)
            self._calls.append(call)

    def _inline(self, call: Call) -> Any:
        """Traces the op's CPU kernel. Autograd has already run, so its own backward stays."""
        arguments = list(dict.fromkeys(leaves((call.args, call.kwargs), Value | Expr)))

        def kernel(*examples: Any) -> Any:
            given = dict(zip(arguments, examples, strict=True))
            args, kwargs = mapped((call.args, call.kwargs), given.__getitem__, Value | Expr)
            with WholeEinsums():
                return call.target.redispatch(
                    private.DispatchKeySet(private.DispatchKey.CPU), *args, **kwargs
                )

        examples = [self._examples[argument] for argument in arguments]
        functional = private.dispatch_functionalize(kernel, private.FunctionalTensorMode())
        try:
            with private.detect_fake_mode(examples), torch.no_grad():
                body = make_fx(functional)(*examples)
        except Exception as error:
            raise CompileError(
                f"{call.name}{at(call.source)} is in inline_ops, but its body cannot be traced: "
                f"{error}\nRemove it from inline_ops to run it as an island."
            ) from error
        body.graph.eliminate_dead_code()
        return self._walk(body, arguments, {"source": call.source, "module": call.module})


def _example(node: fx.Node) -> Any:
    """The node's metadata. Nodes that the partitioner adds have it only on their parts."""
    parts: dict[Any, fx.Node] = {
        user.args[1]: user for user in node.users if user.target is operator.getitem
    }
    if node.meta.get("val") is not None or not node.users:
        return node.meta.get("val")
    if not parts:
        return None if "val" in node.meta else _UNDESCRIBED
    return [_example(parts[at]) if at in parts else None for at in range(max(parts) + 1)]


def _name(target: Any) -> str:
    if isinstance(target, private.OpOverload):
        return str(target._schema.name)
    if isinstance(target, private.HigherOrderOperator):
        return f"higher_order::{target.name()}"
    return opaque.function_name(target)
