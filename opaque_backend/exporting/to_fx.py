"""A Program as an FX graph: one call for each region, and each island's own call again."""

import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from opaque_backend.errors import FileError
from opaque_backend.exporting.archive import Contents
from opaque_backend.exporting.binding import bound_plan, refuse_unbound
from opaque_backend.exporting.codec import Decoder
from opaque_backend.exporting.signature import Nesting, Signature
from opaque_backend.graph.ir import Call, Graph, Record, Value, bind_sizes, leaves
from opaque_backend.graph.plan import Block, Island, Plan
from opaque_backend.graph.sizes import Expr, evaluate
from opaque_backend.options import Options
from opaque_backend.program.compile import compile_plan
from opaque_backend.program.executable import Executable
from opaque_backend.program.specialise import MAX_SPECIALISED
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.source import on_host


def to_fx(
    contents: Contents, signature: Signature, weights: dict[str, Any], options: Options
) -> fx.GraphModule:
    decoder = Decoder(contents.attachments)
    plan: Plan = decoder.decode(contents.manifest["plan"])
    refuse_unbound(decoder.unbound)
    writer = _Writer(signature, plan, weights)

    @functools.lru_cache(MAX_SPECIALISED)
    def executables(sizes: Any) -> dict[int, Executable]:
        sized = bound_plan(contents, dict(sizes), not options.shares_memory)
        return {
            at: compile_plan(_alone(sized, at), contents.manifest["lowerer"], options)
            for at in range(len(sized.block.steps))
            if not _is_python_call(plan.block.steps[at])
        }

    def runner(at: int) -> Callable[..., Any]:
        def region(*operands: Any, **sizes: int) -> Any:
            return executables(tuple(sizes.items()))[at](operands)

        return region

    for at, step in enumerate(plan.block.steps):
        if isinstance(step, Island) and _is_python_call(step):
            writer.calls(step.calls)
        else:
            operands = writer.nodes(tuple(_inputs(plan, at)))
            writer.unpack(
                writer.graph.call_function(runner(at), operands, writer.sizes), step.results
            )
    writer.calls(plan.epilogue.calls)
    writer.output(plan.outputs)
    return fx.GraphModule(writer.root, writer.graph, "Program")


def _is_python_call(step: Any) -> bool:
    return isinstance(step, Island) and step.name not in {*BINDINGS.handlers, *BINDINGS.lowerings}


def _inputs(plan: Plan, at: int) -> list[Value]:
    return [
        value
        for value in dict.fromkeys(plan.block.steps[at].operands)
        if value is not plan.seed and value not in plan.constants
    ]


def _alone(plan: Plan, at: int) -> Plan:
    step, inputs = plan.block.steps[at], _inputs(plan, at)
    seed = plan.seed if plan.seed in step.operands else None
    constants = [value for value in plan.block.inputs if value in plan.constants]
    block = Block([*inputs, *constants, *filter(None, [seed])], [step], step.results)
    return Plan(
        inputs,
        plan.constants,
        [],
        seed,
        block,
        Island("epilogue", operands=step.results),
        step.results,
        True,
    )


class _Writer:
    def __init__(self, signature: Signature, plan: Plan, weights: dict[str, Any]) -> None:
        self.graph, self.root, self._signature = fx.Graph(), torch.nn.Module(), signature
        # FX writes a placeholder's name into source code.
        names = (n if n.isidentifier() else f"arg{at}" for at, n in enumerate(signature.parameters))
        parameters = list(map(self.graph.placeholder, names))
        flat = []
        for (name, nesting), node in zip(signature.parameters.items(), parameters, strict=True):
            flat += self._leaves_of(node, nesting, name) if nesting.kind else [node]
        stored = [self._attribute(name, weight) for name, weight in weights.items()]
        self._env = dict(zip(plan.inputs, stored + flat, strict=True))
        self._env |= {
            value: self._attribute("constant", held) for value, held in plan.constants.items()
        }
        self.sizes: dict[str, Any] = {}
        if signature.symbols:

            def checked_sizes(*inputs: Any) -> dict[str, int]:
                return signature.sizes(inputs)

            sizes = self.graph.call_function(checked_sizes, tuple(flat))
            self.sizes = {s.name: self._item(sizes, s.name) for s in signature.symbols}

    def _item(self, node: fx.Node, key: Any) -> fx.Node:
        return self.graph.call_function(operator.getitem, (node, key))

    def _leaves_of(self, node: fx.Node, nesting: Nesting, name: str) -> list[fx.Node]:
        def flatten(given: Any) -> list[Any]:
            return list(nesting.flatten(given, name))

        flat = self.graph.call_function(flatten, (node,))
        return [self._item(flat, at) for at, _ in enumerate(nesting.paths(name))]

    def _attribute(self, name: str, held: Any) -> fx.Node:
        name = f"{re.sub(r'[^0-9A-Za-z]', '_', name)}_{len(self.graph.nodes)}"
        name = name if name.isidentifier() else f"_{name}"
        self.root.register_buffer(name, held)
        return self.graph.get_attr(name)

    def nodes(self, tree: Any) -> Any:
        if isinstance(tree, Record):
            return self.graph.call_function(
                _named(lambda **fields: tree.cls(**fields), "record"), (), self.nodes(tree.fields)
            )
        if isinstance(tree, dict):
            return {key: self.nodes(item) for key, item in tree.items()}
        if isinstance(tree, list | tuple):
            return type(tree)(map(self.nodes, tree))
        if isinstance(tree, Expr):
            return self.graph.call_function(
                _named(lambda **sizes: evaluate(tree, sizes), "size"), (), self.sizes
            )
        if isinstance(tree, Graph):
            return self.graph.call_function(
                _named(lambda **sizes: on_host(bind_sizes(tree, sizes)), "subgraph"), (), self.sizes
            )
        return self._env[tree] if isinstance(tree, Value) else tree

    def calls(self, calls: list[Call]) -> None:
        for call in calls:
            if not all(str(keyword).isidentifier() for keyword in call.kwargs):
                raise FileError(f"{call.name} takes a keyword that is no Python name.")
            target = call.target if call.glue else BINDINGS.callbacks.get(call.name, call.target)
            self.unpack(
                self.graph.call_function(target, self.nodes(call.args), self.nodes(call.kwargs)),
                call.result,
            )

    def unpack(self, node: fx.Node, result: Any) -> None:
        if isinstance(result, Value):
            self._env[result] = node
        elif isinstance(result, Record):
            for field, part in result.fields.items():
                self.unpack(self.graph.call_function(getattr, (node, field)), part)
        elif result is not None:
            for key, part in result.items() if isinstance(result, dict) else enumerate(result):
                if any(leaves(part, Value)):
                    self.unpack(self._item(node, key), part)

    def output(self, outputs: list[Any]) -> None:
        results, flat = self._signature.results, self.nodes(outputs)
        if _is_builtin(results):
            self.graph.output(results.build(iter(flat)))
        else:
            build = _named(lambda *leaves: results.build(iter(leaves)), "build_result")
            self.graph.output(self.graph.call_function(build, tuple(flat)))


def _is_builtin(nesting: Nesting) -> bool:
    return (not nesting.kind or nesting.kind.startswith("builtins.")) and all(
        map(_is_builtin, nesting.children)
    )


def _named(function: Any, name: str) -> Any:
    function.__name__ = name
    return function
