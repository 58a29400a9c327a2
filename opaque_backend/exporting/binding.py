"""Makes a stored Plan runnable: at one set of sizes, with the islands that this process has."""

from collections.abc import Mapping

from opaque_backend.errors import IslandError
from opaque_backend.exporting.archive import Contents
from opaque_backend.exporting.codec import Decoder, Unbound
from opaque_backend.graph.plan import Block, Control, Island, Plan, Region
from opaque_backend.lowering.artifacts import with_static_shapes
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.direct import direct_route


def bound_plan(contents: Contents, sizes: Mapping[str, int], on_host_route: bool) -> Plan:
    decoder = Decoder(contents.attachments, sizes)
    plan: Plan = decoder.decode(contents.manifest["plan"])
    refuse_unbound(decoder.unbound)
    for region in plan.regions if sizes else ():
        assert region.artifact is not None
        shapes = [value.tensor.shape for value in region.operands]
        region.artifact = with_static_shapes(region.artifact, shapes, (0, *sizes.values()))
    _choose_routes(plan.block, on_host_route)
    # On torch's own memory, tensors cross in eager's order, so that XLA can cancel transposes.
    plan.portable = on_host_route
    return plan


def refuse_unbound(targets: Mapping[str, Unbound]) -> None:
    bound = BINDINGS.names()
    if missing := [
        target.schema or target.name for target in targets.values() if target.name not in bound
    ]:
        raise IslandError(
            "\n  ".join([f"{len(missing)} island(s) of this program are not bound:", *missing])
            + "\nImport the module or load the library that defines each one, or bind its name "
            "with ob.register_callback(name, fn) or ob.register_ffi_target(name, library, symbol)."
        )


def _choose_routes(block: Block, on_host_route: bool) -> None:
    for at, step in enumerate(block.steps):
        if isinstance(step, Control):
            for body in step.bodies:
                _choose_routes(body, on_host_route)
        if not isinstance(step, Island):
            continue
        call = step.calls[-1]
        alone = step.calls == [call] and (step.operands, step.results) == (
            call.operands,
            call.results,
        )
        if alone and call.name in BINDINGS.lowerings:
            block.steps[at] = Region(step.operands, step.results, calls=[call])
        elif on_host_route:
            step.route = "host"
        elif alone:
            step.route = direct_route(call) or step.route


def stored_plan(contents: Contents, on_host_route: bool = False) -> Plan:
    """The Plan as it is stored, with the routes that its islands would take now."""
    plan: Plan = Decoder(contents.attachments).decode(contents.manifest["plan"])
    _choose_routes(plan.block, on_host_route)
    return plan
