"""What users are told about each island."""

import dataclasses

from opaque_backend.graph import normalise
from opaque_backend.graph.partition import FORCED
from opaque_backend.graph.placement import FASTER_IN_ATEN
from opaque_backend.graph.plan import Plan

_REMEDIES = {
    normalise.CUSTOM_OP: "Use inline_ops if it wraps torch code, or ob.register_lowering.",
    normalise.PYTHON_FUNCTION: "Give it a JAX body with ob.register_lowering.",
    normalise.NO_LOWERING: "Give it a JAX body with ob.register_lowering.",
    normalise.TORCH_GENERATOR: 'Pass rng="xla" if the draws need not be eager\'s.',
    normalise.SYMBOLIC: "It runs in ATen until a size recurs often enough to be specialised.",
    normalise.DATA_DEPENDENT: "Use a fixed shape, with padding or a mask.",
    FORCED: "Remove it from opaque_ops.",
    FASTER_IN_ATEN: "None needed. require_full_compilation=True lowers it.",
}


@dataclasses.dataclass(frozen=True)
class IslandInfo:
    op: str
    reason: str
    route: str
    source: str
    module: str

    @property
    def remedy(self) -> str:
        return _REMEDIES.get(self.reason.partition(":")[0], "")


def islands_of(plan: Plan) -> list[IslandInfo]:
    return [
        IslandInfo(
            call.name,
            island.reason,
            island.route.replace("ffi", "native"),
            call.source,
            call.module,
        )
        for island in plan.islands
        for call in island.reported_calls
    ]
