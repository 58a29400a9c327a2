"""Chooses a lowerer, and turns a Plan's regions into functions that JAX can trace."""

import functools
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import torch

from opaque_backend.errors import CompileError, UnavailableError, at
from opaque_backend.graph.core import Function, Instr, inverse
from opaque_backend.graph.ir import Value, leaves, mapped
from opaque_backend.graph.plan import Plan, Region
from opaque_backend.lowering import with_jax
from opaque_backend.lowering.artifacts import call_artifact
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.lowering.worker_client import lower_in_worker

Traceable = Callable[..., list[Any]]
_INSTALL = 'pip install "torch==2.9.*" "torch-xla==2.9.*"'


def choose_lowerer(asked: str) -> str:
    obstacle = "" if asked == "jax" else _torch_xla_obstacle()
    if obstacle and asked == "torch_xla":
        raise UnavailableError(f'lowerer="torch_xla" cannot be used: {obstacle}')
    return "jax" if obstacle or asked == "jax" else "torch_xla"


def _torch_xla_obstacle() -> str:
    try:
        installed = importlib.metadata.version("torch-xla")
    except importlib.metadata.PackageNotFoundError:
        has_wheel = (sys.platform, platform.machine()) == ("linux", "x86_64")
        where = "" if has_wheel else ' It has wheels for x86-64 Linux only: use lowerer="jax" here.'
        return f"torch-xla is not installed. Add opaque_backend[xla] with: {_INSTALL}{where}"
    if not (installed.startswith("2.9.") and torch.__version__.startswith("2.9.")):
        found = f"torch {torch.__version__} and torch-xla {installed}"
        return f"it needs torch 2.9 and torch-xla 2.9, but found {found}. Run: {_INSTALL}"
    return ""


def lower_regions(
    plan: Plan,
    lowerer: str,
    user_lowerings: Mapping[str, Callable[..., Any]],
    symbols: Mapping[str, Any] | None = None,
) -> dict[Region, Traceable]:
    functions = [region.function for region in plan.regions if region.function]
    functions = [function for function in dict.fromkeys(functions) if function.outputs]
    artifacts = {}
    if lowerer == "torch_xla" and functions:
        answers = lower_in_worker(list(map(_with_a_parameter, functions)))
        artifacts = dict(zip(functions, answers, strict=True))

    def traceable(region: Region) -> Traceable:
        if region.function is None:
            body = user_lowerings[region.calls[0].name]
            return functools.partial(trace_user_lowering, plan, region, body, symbols or {})
        if region.function in artifacts:
            return functools.partial(_call_lowered, region.function, artifacts[region.function])
        return functools.partial(with_jax.trace, region.function, region.labels, symbols or {})

    return {region: traceable(region) for region in plan.regions}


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
    return call_artifact(artifact, results, *(arguments or [np.float32(0)]))


def trace_user_lowering(
    plan: Plan, region: Region, body: Callable[..., Any], symbols: Mapping[str, Any], *held: Any
) -> list[Any]:
    (call,) = region.calls
    arrays = {
        value: jax.numpy.transpose(array, inverse(plan.order(value)))
        for value, array in zip(region.operands, held, strict=True)
    }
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
    return [
        x.transpose(plan.order(value)) for x, value in zip(results, region.results, strict=True)
    ]
