"""A Program as a JAX function."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import torch
from jax import lax

from opaque_backend.errors import ExportError, InputError
from opaque_backend.exporting.archive import Contents
from opaque_backend.exporting.binding import bound_plan, stored_plan
from opaque_backend.exporting.modules import module_inputs, module_outputs, run_whole
from opaque_backend.exporting.signature import Nesting, Signature
from opaque_backend.graph.ir import Value
from opaque_backend.graph.plan import Island, Plan
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.lowering.regions import lower_regions
from opaque_backend.program.cpu_kernels import suit_users_jax
from opaque_backend.program.devices import as_numpy
from opaque_backend.program.host_route import addresses, host_callback
from opaque_backend.program.stitch import Stitcher, raise_failed_check
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.host import HostCode


def as_jax(
    contents: Contents, signature: Signature, weights: dict[str, torch.Tensor]
) -> tuple[dict[str, Any], Callable[..., Any]]:
    stored = stored_plan(contents)
    if not stored.self_contained:
        ops = dict.fromkeys(i.name for i in stored.islands if not i.self_contained)
        raise ExportError(
            f"as_jax needs every value to be a tensor of known shape, but {', '.join(ops)} "
            "makes or takes one that is not. Call the Program itself instead."
        )

    def function(weights: dict[str, Any], /, *args: Any, seed: Any = None, **kwargs: Any) -> Any:
        flat = signature.flatten(args, kwargs)
        plan = bound_plan(
            contents, signature.sizes(flat, jax.Array | np.ndarray), on_host_route=True
        )
        if plan.seed is not None and seed is None:
            raise InputError("This program draws random numbers. Pass an integer as seed=.")
        names = dict(
            zip(plan.inputs, [*contents.manifest["weights"], *signature.paths], strict=True)
        )
        given = dict(
            zip(
                plan.inputs,
                [*(weights[n] for n in contents.manifest["weights"]), *flat],
                strict=True,
            )
        )
        given[plan.seed], names[plan.seed] = seed, "seed"  # type: ignore[index]
        found = dict(zip(module_outputs(plan), _traced(plan, given, names), strict=True))
        result = _as_pytree(
            signature.results, iter([found[x] if isinstance(x, Value) else x for x in plan.outputs])
        )
        updated = {names[call.args[0]]: found[call.args[1]] for call in plan.epilogue.calls}
        return (result, updated) if updated else result

    return {name: _weight(name, weight) for name, weight in weights.items()}, function


def _weight(name: str, tensor: torch.Tensor) -> Any:
    exact = as_numpy(tensor)
    narrow = exact.astype(jax.dtypes.canonicalize_dtype(exact.dtype), copy=False)
    if narrow.dtype != exact.dtype and (exact.dtype != np.int64 or (narrow != exact).any()):
        raise InputError(f"The weight {name} needs 64 bits. Turn on jax_enable_x64.")
    return jnp.array(narrow)


def _traced(plan: Plan, given: dict[Value, Any], names: dict[Value, str]) -> list[Any]:
    """Computes in torch's dtypes. Without x64, integers enter and leave as JAX's 32-bit ones."""
    inputs = {value: jnp.asarray(given[value]) for value in module_inputs(plan)}
    ends = {
        v: jax.dtypes.canonicalize_dtype(JAX_DTYPES[v.tensor.dtype])
        for v in [*inputs, *module_outputs(plan)]
    }
    for value, dtype in ends.items():
        exact = JAX_DTYPES[value.tensor.dtype]
        if dtype != exact != np.int64:
            raise InputError(f"{names.get(value, 'A result')} is {exact}. Turn on jax_enable_x64.")
        if value in inputs and inputs[value].dtype not in (dtype, exact):
            raise InputError(f"{names[value]} must be {dtype}, but is {inputs[value].dtype}.")
    functions = HostCode(plan).islands

    def call_island(island: Island, number: int, types: Any, operands: Any, token: Any) -> Any:
        def body(operands: list[Any], results: list[Any]) -> None:
            with torch.no_grad():
                functions[number]([], *addresses(operands + results))

        ordered = functools.partial(jax.experimental.io_callback, ordered=True)
        effects = any(call.effectful or call.is_random for call in island.calls)
        return host_callback(
            body, types, operands, ordered if effects else jax.pure_callback
        ), token

    regions = lower_regions(plan, "jax", BINDINGS.lowerings, for_cpu=suit_users_jax)
    stitcher = Stitcher(plan, regions, call_island)
    with jax.enable_x64(True):
        arrays = [array.astype(JAX_DTYPES[value.tensor.dtype]) for value, array in inputs.items()]
        outputs, token = run_whole(stitcher, arrays, np.int32(0))
        outputs = [
            jnp.asarray(x).astype(ends[v])
            for v, x in zip(module_outputs(plan), outputs, strict=True)
        ]
    if checks := plan.checks:
        report = functools.partial(
            jax.debug.callback, lambda token: raise_failed_check(checks, int(token))
        )
        lax.cond(token < 0, report, lambda _: None, token)
    return outputs


def _as_pytree(nesting: Nesting, leaves: Any) -> Any:
    """JAX does not know torch's result classes, so they become dicts."""
    if not nesting.kind:
        return next(leaves)
    items = [_as_pytree(child, leaves) for child in nesting.children]
    if nesting.keys and nesting.kind != "namedtuple":
        return dict(zip(nesting.keys, items, strict=True))
    return items if nesting.kind == "builtins.list" else tuple(items)
