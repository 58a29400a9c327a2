"""Finds the runs of calls, between ops that ATen runs, that are not worth a trip back to XLA.

Costs are in bytes of memory traffic.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Set

from opaque_backend.graph.cost import products
from opaque_backend.graph.ir import Call, Graph, Value, leaves, view_roots

# Dispatching one op, and changing from torch's threads to XLA's and back.
_CALL, _TRIP = 200_000, 700_000
# One thread copies each operand into XLA, which then reads it. A result is only written.
_INTO_XLA, _OUT_OF_XLA = 4, 2
# What ATen can lose on a product, where it may reach half of XLA's speed.
_PRODUCT = 0.2
# oneDNN takes longer to start.
_STARTS = {"aten::convolution": 1_200_000, "aten::convolution_backward": 3_000_000}


def short_runs(graph: Graph, eligible: Container[Call], needs_xla: Set[Call]) -> Iterator[Call]:
    roots = view_roots(graph.calls)
    placed = [call for call in graph.calls if call.placed]
    made_on_host = {value for call in placed for value in call.results}

    def size(values: Iterable[Value]) -> int:
        return sum(value.tensor.nbytes for value in set(values))

    returned = leaves(graph.outputs, Value)
    last_read = {roots.get(v, v): at for at, call in enumerate(graph.calls) for v in call.operands}
    last_read |= dict.fromkeys((roots.get(v, v) for v in returned), len(graph.calls))
    computing = [(at, call) for at, call in enumerate(graph.calls) if not call.is_view]
    for free, group in itertools.groupby(computing, lambda entry: entry[1] in eligible):
        positions, run = zip(*group, strict=True)
        if not free or not needs_xla.isdisjoint(run):
            continue
        taken = (v for call in run for v in call.operands if roots.get(v, v) in made_on_host)
        made = [value for call in run for value in call.results]
        given = (value for value in made if last_read.get(value, -1) > positions[-1])
        in_xla = _TRIP + _INTO_XLA * size(taken) + _OUT_OF_XLA * size(given)
        in_aten = sum(
            _STARTS.get(call.name, _CALL)
            + size(call.operands + call.results)
            + _PRODUCT * products(call)
            for call in run
        )
        if in_aten < in_xla:
            made_on_host.update(made)
            yield from run
