"""The StableHLO of an export: an artifact for each region, and one for the whole program."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import InconclusiveDimensionOperation

from opaque_backend.errors import ExportError
from opaque_backend.exporting.signature import Signature
from opaque_backend.graph.ir import Value, leaves
from opaque_backend.graph.plan import Island, Plan, can_carry
from opaque_backend.lowering import artifacts
from opaque_backend.lowering.regions import lower_regions
from opaque_backend.program.custom_calls import attributes, target_name, typed
from opaque_backend.program.devices import as_numpy
from opaque_backend.program.stitch import Stitcher
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.client import traced_once, tracing


def module_inputs(plan: Plan) -> list[Value]:
    """The weights, the tensor inputs, then the seed if the program draws."""
    return [v for v in [*plan.inputs, plan.seed] if v is not None and can_carry(v, portable=True)]


def module_outputs(plan: Plan) -> list[Value]:
    """The tensor results, then the new value of each weight or input that the model updates."""
    updates = [call.args[1] for call in plan.epilogue.calls if call.name == "aten::copy_"]
    in_xla = set(plan.block.outputs)
    return [value for value in [*leaves(plan.outputs, Value), *updates] if value in in_xla]


def run_whole(stitcher: Stitcher, arrays: Sequence[Any], token: Any) -> tuple[list[Any], Any]:
    """From `module_inputs` to `module_outputs`."""
    plan = stitcher.plan
    given = dict(zip(module_inputs(plan), arrays, strict=True))
    fed = [
        given[v] if v in given else as_numpy(plan.constants[v].contiguous())
        for v in plan.block.inputs
    ]
    outputs, token = stitcher(fed, token)
    found = dict(zip(plan.block.outputs, outputs, strict=True))
    return [found[value] for value in module_outputs(plan)], token


def lower_plan(plan: Plan, signature: Signature, lowerer: str, platform: str) -> bytes:
    """Gives each region its artifact, and returns the stitched module's."""
    bounds = [f"{name} >= {low}" for name, (low, _) in signature.ranges.items() if low > 1]
    bounds += [f"{name} <= {high}" for name, (_, high) in signature.ranges.items() if high]
    dims = jax.export.symbolic_shape(",".join(signature.ranges), constraints=bounds)
    symbols = dict(zip(signature.ranges, dims, strict=True))
    regions = lower_regions(plan, lowerer, BINDINGS.lowerings, symbols, located=True)
    # Values that pass between islands on the host are no operands, so nothing else orders them.
    stitcher = Stitcher(
        plan,
        regions,
        functools.partial(_plain_custom_call, not plan.self_contained),
        symbols,
        located=True,
    )
    # An operand with no elements tells a module every size, whatever else it takes.
    sizes = [jax.ShapeDtypeStruct((0, *dims), bool)] if dims else []

    def exported(function: Callable[..., Any], values: Sequence[Value], extra: Any) -> Any:
        def main(*arrays: Any) -> Any:
            return function(*arrays[: len(values)])

        allowed = [
            jax.export.DisabledSafetyCheck.custom_call(target_name(i.name)) for i in plan.islands
        ]
        jitted, specs = jax.jit(main, keep_unused=True), [*map(stitcher.type, values), *extra]
        exporter = jax.export.export(jitted, platforms=[platform], disabled_checks=allowed)
        with traced_once(jitted, specs):
            return artifacts.tidied(exporter(*specs).mlir_module_serialized)

    with _explained(), tracing():
        lowered = {region: exported(run, region.operands, sizes) for region, run in regions.items()}
        from_shapes = all(symbol.part == "size" for symbol in signature.symbols)
        whole = module_inputs(plan)
        module = exported(
            lambda *arrays: run_whole(stitcher, arrays, None)[0],
            whole,
            [] if from_shapes else sizes,
        )
    for region, artifact in lowered.items():
        region.artifact = artifact
    return module


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except InconclusiveDimensionOperation as error:
        raise ExportError(
            "The dynamic sizes' ranges do not settle a shape. Narrow them with Dim(min=, "
            f"max=).\n{error}"
        ) from error


def _plain_custom_call(
    ordered: bool, island: Island, number: int, types: list[Any], operands: list[Any], token: None
) -> tuple[list[Any], None]:
    effects = ordered or any(call.effectful or call.is_random for call in island.calls)
    call = jax.ffi.ffi_call(target_name(island.name), types, has_side_effect=effects)
    attrs: Mapping[str, Any] = {name: typed(value) for name, value in attributes(island).items()}
    return list(call(*operands, **attrs)), token
