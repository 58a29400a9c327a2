"""Chooses a lowerer, and turns a Plan's regions into functions that JAX can trace."""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import lax

from opaque_backend.errors import CompileError, UnavailableError, at
from opaque_backend.graph.core import Function, Instr, inverse
from opaque_backend.graph.ir import Value, leaves, mapped
from opaque_backend.graph.plan import Plan, Region
from opaque_backend.lowering import with_jax
from opaque_backend.lowering.artifacts import Rewrite, call_artifact
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.lowering.locations import pieces, scope
from opaque_backend.lowering.worker_client import lower_in_worker

type Traceable = Callable[..., list[Any]]
_INSTALL = (
    'With Python 3.13 on x86-64 Linux, run pip install "torch==2.9.*" "torch-xla==2.9.*"'
    '. Elsewhere torch-xla has no build: use lowerer="jax".'
)


def choose_lowerer(asked: str) -> str:
    obstacle = "" if asked == "jax" else _torch_xla_obstacle()
    if obstacle and asked == "torch_xla":
        raise UnavailableError(f'lowerer="torch_xla" cannot be used: {obstacle}')
    return "jax" if obstacle or asked == "jax" else "torch_xla"


def _torch_xla_obstacle() -> str:
    try:
        installed = importlib.metadata.version("torch-xla")
    except importlib.metadata.PackageNotFoundError:
        return f"torch-xla is not installed. {_INSTALL}"
    if not (installed.startswith("2.9.") and torch.__version__.startswith("2.9.")):
        found = f"torch {torch.__version__} and torch-xla {installed}"
        return f"found {found}, where both must be 2.9. {_INSTALL}"
    return ""


def lower_regions(
    plan: Plan,
    lowerer: str,
    user_lowerings: Mapping[str, Callable[..., Any]],
    symbols: Mapping[str, Any] | None = None,
    located: bool = False,
    for_cpu: Rewrite | None = None,
) -> dict[Region, Traceable]:
    """With `located`, each op is traced under the scope of its label.

    `for_cpu` rewrites each stored region, if JAX lowers it for a CPU.
    """
    symbols = symbols or {}
    cut = {
        region: list(pieces(region.function, region.labels if located else None))
        for region in plan.regions
        if region.function and region.artifact is None
    }
    functions = list(dict.fromkeys(piece.function for parts in cut.values() for piece in parts))
    lowered: dict[Function, Traceable]
    if lowerer == "torch_xla" and functions:
        answers = zip(
            functions, lower_in_worker(list(map(_with_a_parameter, functions))), strict=True
        )
        lowered = {f: functools.partial(_call_lowered, f, artifact) for f, artifact in answers}
    else:
        lowered = {f: functools.partial(with_jax.trace, f, symbols) for f in functions}

    def run(region: Region, *arguments: Any) -> list[Any]:
        if region.artifact is not None:
            return _call_stored(plan, region, region.artifact, arguments, for_cpu)
        if region.function is None:
            with scope(region.calls[0].label if located else None):
                body = user_lowerings[region.calls[0].name]
                return trace_user_lowering(plan, region, body, symbols, *arguments)
        values = dict(enumerate(arguments))
        for function, label, reads, writes in cut[region]:
            with scope(label):
                results = lowered[function](*(values[at] for at in reads))
            values.update(zip(writes, results, strict=True))
        return [values[at] for at in region.function.outputs]

    return {region: functools.partial(run, region) for region in plan.regions}


def _with_a_parameter(function: Function) -> Function:
    """torch-xla finds its device from an operand, so a constant region is given a spare one."""
    if function.parameters:
        return function
    moved = (i._replace(operands=tuple(at + 1 for at in i.operands)) for i in function.body)
    spare = Instr("parameter", (), (0,), (), torch.float32)
    return Function((spare, *moved), tuple(at + 1 for at in function.outputs))


def _call_lowered(function: Function, artifact: bytes, *arguments: Any) -> list[Any]:
    outputs = (function.body[at] for at in function.outputs)
    results = [jax.ShapeDtypeStruct(instr.shape, JAX_DTYPES[instr.dtype]) for instr in outputs]
    # torch-xla's einsum takes no precision, so its products get the highest that any asked for.
    asked = {instr.attrs[-1] for instr in function.body if instr.op == "dot"}
    precision = next((level for level in ("highest", "high") if level in asked), "")
    return call_artifact(artifact, results, *(arguments or [np.float32(0)]), precision=precision)


def _call_stored(
    plan: Plan, region: Region, artifact: bytes, held: Sequence[Any], for_cpu: Rewrite | None
) -> list[Any]:
    """A stored region takes and returns row-major arrays."""
    types = [(v.tensor.shape, JAX_DTYPES[v.tensor.dtype]) for v in region.results]
    types += [((), np.dtype(bool))] * len(region.checks)
    specs = [jax.ShapeDtypeStruct(*type) for type in types]
    operands = logical_arrays(plan, region.operands, held)
    outputs = call_artifact(artifact, specs, *operands, for_cpu=for_cpu)
    count = len(region.results)
    return held_arrays(plan, region.results, outputs[:count]) + outputs[count:]


def logical_arrays(plan: Plan, values: Sequence[Value], held: Sequence[Any]) -> list[Any]:
    pairs = zip(values, held, strict=True)
    return [lax.transpose(array, inverse(plan.order(value))) for value, array in pairs]


def held_arrays(plan: Plan, values: Sequence[Value], logical: Sequence[Any]) -> list[Any]:
    pairs = zip(values, logical, strict=True)
    return [lax.transpose(array, plan.order(value)) for value, array in pairs]


def trace_user_lowering(
    plan: Plan, region: Region, body: Callable[..., Any], symbols: Mapping[str, Any], *held: Any
) -> list[Any]:
    (call,) = region.calls
    arrays = dict(zip(region.operands, logical_arrays(plan, region.operands, held), strict=True))
    args, kwargs = mapped((call.args, call.kwargs), arrays.__getitem__, Value)
    args, kwargs = with_jax.sized((args, kwargs), symbols)
    results = [jax.numpy.asarray(x) for x in leaves(body(*args, **kwargs)) if x is not None]
    actual = [(result.shape, result.dtype) for result in results]
    types = [value.tensor for value in region.results]
    expected = [(with_jax.sized(type.shape, symbols), JAX_DTYPES[type.dtype]) for type in types]
    if actual != expected:
        raise CompileError(
            f"The lowering registered for {call.name}{at(call.source)} returned {actual}, but the "
            f"op's fake kernel gives {expected}."
        )
    return held_arrays(plan, region.results, results)
