"""An island as a StableHLO custom call."""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from opaque_backend.graph.ir import Value, leaves
from opaque_backend.graph.plan import Island
from opaque_backend.graph.sizes import Expr
from opaque_backend.lowering.artifacts import multiple_results

_custom_call = multiple_results("opaque_island")


def target_name(island_name: str) -> str:
    return re.sub(r"[^\w.]", "_", island_name.replace("::", "."), flags=re.ASCII)


def attributes(island: Island) -> dict[str, Any]:
    """The op's constant arguments, by name."""
    if len(island.reported_calls) != 1:
        return {}
    (call,) = island.reported_calls
    positional = {f"arg{at}": argument for at, argument in enumerate(call.args)}
    named = call.named_args() if getattr(call.target, "_schema", None) else positional | call.kwargs
    found = {name: _attribute(argument) for name, argument in named.items()}
    return {name: attribute for name, attribute in found.items() if attribute is not None}


def _attribute(argument: Any) -> Any:
    parts = list(leaves(argument))
    if argument is None or any(isinstance(part, Value) or callable(part) for part in parts):
        return None
    if isinstance(argument, bool | str):
        return argument
    numbers = all(type(x) is float or (type(x) is int and abs(x) < 2**63) for x in parts)
    listed = isinstance(argument, list | tuple)
    if numbers and parts == (list(argument) if listed else [argument]):
        return tuple(parts) if listed else argument
    printable = all(
        type(part).__module__ in ("builtins", "torch", Expr.__module__) for part in parts
    )
    return str(argument) if printable else None


def custom_call(
    target: str, attrs: dict[str, Any], results: Sequence[Any], *operands: Any
) -> list[Any]:
    avals = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    # JAX reuses a lowering for equal parameters, and 1 == 1.0 == True.
    keyed = tuple((name, value, repr(value)) for name, value in attrs.items())
    return list(_custom_call.bind(*operands, target=target, attrs=keyed, results=avals))


def typed(value: Any) -> Any:
    """An attribute with the width that an FFI handler should expect."""
    if isinstance(value, tuple):
        return np.array(value, np.float64 if float in map(type, value) else np.int64)
    return {int: np.int64, float: np.float64}.get(type(value), lambda same: same)(value)


def _lower(ctx: Any, *operands: Any, target: str, attrs: Any, results: Any) -> Any:
    config = {name: mlir.ir_attribute(typed(value)) for name, value, _ in attrs}
    return jax.ffi.ffi_lowering(target, backend_config=config)(ctx, *operands)


mlir.register_lowering(_custom_call, _lower)
