"""Makes islands of the ops that ATen runs faster than XLA on a CPU."""

import dataclasses

from opaque_backend.graph.ir import Call, Graph
from opaque_backend.options import Options

FASTER_IN_ATEN = "faster in ATen"


def place(graph: Graph, options: Options) -> Graph:
    if options.require_full_compilation:
        return graph
    return graph.with_calls(
        [dataclasses.replace(c, placed=FASTER_IN_ATEN) if _faster(c) else c for c in graph.calls]
    )


def _faster(call: Call) -> bool:
    return call.name == "aten::topk"
