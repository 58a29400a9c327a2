"""`freeze`: a graph compiled once for each set of weights that it is called with."""

import weakref
from collections.abc import Sequence
from typing import Any

from opaque_backend.graph.ir import Graph
from opaque_backend.options import Options
from opaque_backend.program.specialise import CompiledGraph, Origin


class FrozenGraph:
    """Dynamo shares a graph among all instances of a module, so weights are known by identity."""

    def __init__(
        self, graph: Graph, options: Options, origin: Origin, weights: Sequence[int]
    ) -> None:
        self._arguments, self._positions = (graph, options, origin), weights
        self._compiled: dict[tuple[int, ...], CompiledGraph] = {}
        self._boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        key = tuple([id(inputs[at]) for at in self._positions])
        if key not in self._compiled:
            # Detached, so that the weights can die and take this entry with them.
            frozen = {at: inputs[at].detach() for at in self._positions}
            self._compiled[key] = CompiledGraph(*self._arguments, frozen)
            for at in self._positions:
                weakref.finalize(inputs[at], _forget, weakref.ref(self), key)
        return self._compiled[key](inputs)


def _forget(graph: weakref.ref[FrozenGraph], key: tuple[int, ...]) -> None:
    if alive := graph():
        alive._compiled.pop(key, None)
