"""A graph that is ready to call: it picks, and when needed compiles, a program for each call."""

import collections
import contextvars
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.graph.folding import split_constant_part
from opaque_backend.graph.inplace import write_in_place
from opaque_backend.graph.ir import Graph, bind_sizes, leaves
from opaque_backend.graph.partition import Policy, partition
from opaque_backend.graph.placement import place
from opaque_backend.lowering.regions import choose_lowerer
from opaque_backend.options import Options
from opaque_backend.program.executable import Executable
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.client import lost_to_fork
from opaque_backend.runtime.direct import direct_route
from opaque_backend.runtime.source import on_host

MAX_SPECIALISED = 16
_MAX_SIZES_TIMED = 1024
# A generous estimate of a compile, and of the share of a generic call that it saves.
_COMPILE_SECONDS, _COMPILE_SECONDS_PER_CALL, _SAVED_SHARE = 0.05, 0.003, 0.5

# Where set, it runs each call in place of `executable(inputs)`. The reports watch through it.
Observer = Callable[["CompiledGraph", Executable, Sequence[Any]], Any]
OBSERVER: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)


@dataclasses.dataclass
class Origin:
    """Where a graph came from, for reports."""

    kind: str = "inference"
    backward: Callable[[], "CompiledGraph"] | None = None


class CompiledGraph:
    def __init__(
        self,
        graph: Graph,
        options: Options,
        origin: Origin,
        frozen: Mapping[int, Any] | None = None,
    ) -> None:
        self.graph, self.options, self.origin = graph, options, origin
        # Asks AOTAutograd to pass the inputs as one list.
        self._boxed_call = True
        self.lowerer = choose_lowerer(options.lowerer)
        self._frozen = frozen
        self._lock = threading.RLock()
        self._version = BINDINGS.version
        self._general: Executable | None = None
        self._specialised: collections.OrderedDict[Any, Executable] = collections.OrderedDict()
        self._seconds: dict[Any, float] = {}
        calls = len(graph.calls)
        self._break_even = (_COMPILE_SECONDS + _COMPILE_SECONDS_PER_CALL * calls) / _SAVED_SHARE

    def __call__(self, inputs: list[Any]) -> Any:
        if lost_to_fork():
            return self._without_xla(*inputs)
        if self._version != BINDINGS.version:
            self._forget_if_rebound()
        if not self.graph.symbols:
            return self._run(self._general or self.general(), inputs)
        sizes = tuple(symbol.read(inputs) for symbol in self.graph.symbols)
        if executable := self._specialised_for(sizes):
            return self._run(executable, inputs)
        executable, start = self.general(), time.perf_counter()
        outputs = self._run(executable, inputs)
        with self._lock:
            self._seconds[sizes] = self._seconds.pop(sizes, 0) + time.perf_counter() - start
            if len(self._seconds) > _MAX_SIZES_TIMED:
                del self._seconds[next(iter(self._seconds))]
        return outputs

    def _run(self, executable: Executable, inputs: list[Any]) -> Any:
        observer = OBSERVER.get()
        return executable(inputs) if observer is None else observer(self, executable, inputs)

    def general(self) -> Executable:
        """The program for every size. In it, calls of symbolic shape run in ATen."""
        with self._lock:
            self._general = self._general or self._compile(self.graph)
            return self._general

    def _specialised_for(self, sizes: tuple[int, ...]) -> Executable | None:
        with self._lock:
            if sizes in self._specialised:
                self._specialised.move_to_end(sizes)
            elif (
                self.options.require_full_compilation
                or self._seconds.get(sizes, 0) > self._break_even
            ):
                symbols = {s.name: size for s, size in zip(self.graph.symbols, sizes, strict=True)}
                self._specialised[sizes] = self._compile(bind_sizes(self.graph, symbols))
                self._seconds.pop(sizes, None)
                if len(self._specialised) > MAX_SPECIALISED:
                    self._specialised.popitem(last=False)
            return self._specialised.get(sizes)

    def _compile(self, graph: Graph) -> Executable:
        policy = Policy(self.options, direct_route, user_lowered=set(BINDINGS.lowerings))
        with private.unset_fake_temporarily():
            graph = place(write_in_place(graph), self.options, BINDINGS.names())
            plan = partition(self._folded(graph) if self._frozen else graph, policy)
            return Executable(plan, self.lowerer, self.options)

    def _folded(self, graph: Graph) -> Graph:
        assert self._frozen is not None
        constant_part, rest = split_constant_part(graph, self._frozen)
        with torch.no_grad():
            folded = on_host(constant_part)(*self._frozen.values())
        rest.constants = rest.constants | dict(zip(constant_part.outputs, folded, strict=True))
        return rest

    def _forget_if_rebound(self) -> None:
        with self._lock:
            version = BINDINGS.version
            if any(BINDINGS.changed_in.get(name, 0) > self._version for name in _names(self.graph)):
                self._general = None
                self._specialised.clear()
            self._version = version

    @functools.cached_property
    def _without_xla(self) -> Callable[..., Any]:
        return on_host(self.graph)


def _names(graph: Graph) -> set[str]:
    inner = (_names(body) for call in graph.calls for body in leaves(call.args, Graph))
    return {call.name for call in graph.calls}.union(*inner)
