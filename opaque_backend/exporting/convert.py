"""From a captured model to a portable Plan, its weights and its signature."""

import dataclasses
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from opaque_backend.errors import ExportError
from opaque_backend.exporting.capture import Capture
from opaque_backend.exporting.decompositions import decomposed
from opaque_backend.exporting.signature import Nesting, Signature
from opaque_backend.graph.importer import import_graph
from opaque_backend.graph.ir import Call, Graph
from opaque_backend.graph.sizes import Expr, SizeTable
from opaque_backend.options import Options
from opaque_backend.runtime.checkpoints import ALIGNMENT

aten: Any = torch.ops.aten
_WEIGHTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


@dataclasses.dataclass
class Converted:
    """The graph takes the weights, then the inputs' leaves. It writes back what it updates."""

    graph: Graph
    weights: dict[str, torch.Tensor]
    # For each further name of a tied weight, the name that it is stored under.
    aliases: dict[str, str]
    signature: Signature


def convert(captured: Capture, table: Any, options: Options) -> Converted:
    program = decomposed(captured.program, table)
    specs = program.graph_signature.input_specs
    nodes = program.graph.find_nodes(op="placeholder")
    state = {**program.state_dict, **program.constants}
    weights, aliases = _untied(program, state)
    sizes = SizeTable()
    graph = import_graph(program.graph_module, options.inline_ops, sizes)
    by_name, inputs, leaves = {}, [], []
    for spec, node, value in zip(specs, nodes, graph.inputs, strict=True):
        # Callers may pass any strides, so nothing is assumed of them.
        value.type = value.type and value.type.contiguous()
        by_name[spec.target or node.name] = value
        if spec.kind == InputKind.USER_INPUT:
            inputs.append(value)
            example = getattr(spec.arg, "value", node.meta.get("val"))
            leaves.append(
                value.type
                or (sizes.size(example) if isinstance(example, torch.SymInt) else example)
            )
        elif spec.kind == InputKind.TOKEN:
            graph.constants[value] = torch.empty(0)
        elif spec.kind not in _WEIGHTS:
            raise ExportError(f"{spec.target} is a {spec.kind.name}, which cannot be exported.")
    outputs = []
    for spec, value in zip(program.graph_signature.output_specs, graph.outputs, strict=True):
        if spec.kind == OutputKind.USER_OUTPUT:
            outputs.append(value)
        elif spec.kind != OutputKind.TOKEN:
            name = aliases.get(spec.target, spec.target)
            graph.calls.append(
                Call("aten::copy_", aten.copy_.default, (by_name[name], value), {}, None)
            )
            if name in weights:
                # The model's own buffer stays as it is.
                weights[name] = weights[name].clone()
    asserted = [
        c for c in graph.calls if c.name == "aten::_assert_scalar" and isinstance(c.args[0], Expr)
    ]
    symbols = [
        dataclasses.replace(s, input=inputs.index(graph.inputs[s.input])) for s in graph.symbols
    ]
    signature = Signature(
        _parameters(captured),
        leaves,
        Nesting.of(captured.outputs),
        symbols,
        _ranges(program, sizes, [symbol.name for symbol in symbols]),
        list(dict.fromkeys([*sizes.assumptions(), *(call.args[0] for call in asserted)])),
    )
    calls = [call for call in graph.calls if call not in asserted]
    graph = Graph([*map(by_name.__getitem__, weights), *inputs], calls, outputs, graph.constants)
    return Converted(graph, weights, aliases, signature)


def _untied(
    program: ExportedProgram, state: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Points the readers of a tied weight at its first name."""
    first: dict[Any, Any] = {}
    weights, aliases = {}, {}
    nodes = program.graph.find_nodes(op="placeholder")
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
        if spec.kind not in _WEIGHTS:
            continue
        weight = state[spec.target].detach()
        if weight.layout != torch.strided or not weight.is_cpu:
            raise ExportError(f"{spec.target} must be a dense CPU tensor to be exported.")
        key = weight.data_ptr() or spec.target, weight.shape, weight.stride(), weight.dtype
        name, original = first.setdefault(key, (spec.target, node))
        if original is not node:
            node.replace_all_uses_with(original)
            aliases[spec.target] = name
        elif (
            weight.data_ptr() % ALIGNMENT
            or not weight.is_contiguous()
            or weight.is_conj()
            or weight.is_neg()
        ):
            weights[name] = weight.clone(memory_format=torch.contiguous_format)
        else:
            weights[name] = weight
    return weights, aliases


def _parameters(captured: Capture) -> dict[str, Nesting]:
    args, kwargs = Nesting.of(captured.inputs).children
    names = captured.parameter_names[: len(args.children)]
    if len(set(names)) != len(args.children):
        names = [f"args_{at}" for at in range(len(args.children))]
    return dict(zip([*names, *kwargs.context], args.children + kwargs.children, strict=True))


def _ranges(program: ExportedProgram, sizes: SizeTable, names: list[str]) -> dict[str, Any]:
    ranges: dict[str, Any] = dict.fromkeys(names, (1, None))
    for expr, bounds in program.range_constraints.items():
        size = sizes.translate(expr)
        if isinstance(size, Expr) and size.op == "symbol":
            high = int(bounds.upper) if bounds.upper < 2**62 else None
            # Dim.AUTO and Dim.DYNAMIC start at 2, yet torch lets them take 1.
            low = 1 if bounds.lower < 2 or (bounds.lower == 2 and not high) else int(bounds.lower)
            ranges[size.args[0]] = low, high
    return ranges
