"""Finds the first call whose compiled result differs from eager's, and writes a script for it."""

import dataclasses
import inspect
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from opaque_backend.errors import ExportError
from opaque_backend.exporting.program import export
from opaque_backend.graph.ir import Call, Value, leaves, mapped
from opaque_backend.graph.opaque import opaque
from opaque_backend.graph.sizes import Expr, evaluate
from opaque_backend.program.specialise import CompiledGraph, Origin
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.source import on_host

_SCRIPT = '''"""Compares one op, as it was compiled, with what eager gave for the same inputs."""

import importlib
import pathlib

import torch

import opaque_backend as ob

OP, SOURCE = {op!r}, {source!r}
for module in {modules!r}:  # Where its island is defined.
    importlib.import_module(module)

here = pathlib.Path(__file__).parent
inputs, expected = torch.load(here / "tensors.pt", weights_only=True)
program = ob.load(here / "op.program")
print(OP, "at", SOURCE, program.as_text(), sep="\\n")
torch.testing.assert_close(program(*inputs), expected, equal_nan=True, rtol={rtol}, atol={atol})
'''

# Takes a compiled and an eager tensor, and says how they differ, if they do.
type Compare = Callable[[Any, Any], str]


@dataclasses.dataclass
class Culprit:
    op: str
    source: str
    module: str
    # "forward" or "backward"
    phase: str
    difference: str
    # None for an op that cannot be saved alone, such as control flow.
    script: Path | None


def find_culprit(
    compiled: CompiledGraph, inputs: Sequence[Any], compare: Compare, tolerance: Any
) -> Culprit | None:
    """Runs the graph both ways, with every intermediate tensor as an output."""
    graph = compiled.graph
    suspects = [
        call for call in graph.calls if not call.glue and not (call.is_aten and call.mutates)
    ]
    every = list(dict.fromkeys(v for call in suspects for v in call.operands + call.results))
    exposed = dataclasses.replace(graph, outputs=every)
    runs = (
        on_host(exposed, lambda call: call.target),
        lambda *given: CompiledGraph(exposed, compiled.options, Origin())(list(given)),
    )
    eager, actual = (dict(zip(every, _afresh(run, inputs), strict=True)) for run in runs)
    for call in suspects:
        for value in call.results:
            if value.type and (difference := compare(actual[value], eager[value])):
                sizes = {symbol.name: symbol.read(inputs) for symbol in graph.symbols}
                script = _write_script(call, eager, sizes, compiled, tolerance(value.tensor.dtype))
                phase = "backward" if compiled.origin.kind == "backward" else "forward"
                return Culprit(call.name, call.source, call.module, phase, difference, script)
    return None


def _afresh(run: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        return run(*mapped(list(inputs), torch.clone, torch.Tensor))


def _write_script(
    call: Call,
    eager: dict[Value, Any],
    sizes: dict[str, int],
    compiled: CompiledGraph,
    tolerance: Any,
) -> Path | None:
    """The op travels as a saved Program, so the script runs even if it came from a notebook."""
    tensors = [value for value in call.operands if value.type]
    target = call.target
    if not call.is_op:
        target = opaque(
            target,
            name=call.name,
            fake=lambda *_, **__: mapped(
                call.result, lambda v: torch.empty(eager[v].shape, dtype=eager[v].dtype), Value
            ),
        )

    def alone(*operands: torch.Tensor) -> list[torch.Tensor]:
        known = eager | dict(zip(tensors, operands, strict=True))
        args, kwargs = mapped((call.args, call.kwargs), lambda size: evaluate(size, sizes), Expr)
        args, kwargs = mapped((args, kwargs), known.__getitem__, Value)
        results = zip(leaves(target(*args, **kwargs)), leaves(call.result), strict=True)
        return [result for result, value in results if value is not None]

    inputs = [eager[value].detach().clone() for value in tensors]
    folder = Path(tempfile.mkdtemp(prefix="opaque_backend_"))
    try:
        export(alone, inputs, strategy="nostrict", lowerer=compiled.lowerer).save(
            folder / "op.program"
        )
    except ExportError:
        folder.rmdir()
        return None
    torch.save(
        (inputs, [eager[value].detach().clone() for value in call.results]), folder / "tensors.pt"
    )
    defining = inspect.getmodule(BINDINGS.callbacks.get(call.name))
    modules = [defining.__name__] if defining and defining is not sys.modules["__main__"] else []
    text = _SCRIPT.format(
        op=call.name, source=call.source, modules=modules, rtol=tolerance, atol=tolerance
    )
    (script := folder / "reproduce.py").write_text(text, encoding="utf-8")
    return script
