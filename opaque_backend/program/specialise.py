"""A graph that is ready to call: it picks, and when needed compiles, a program for each call."""

import collections
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.graph.folding import split_constant_part
from opaque_backend.graph.inplace import write_in_place
from opaque_backend.graph.ir import Graph, bind_sizes, nested_calls
from opaque_backend.graph.partition import Policy, partition
from opaque_backend.graph.placement import place
from opaque_backend.lowering.regions import choose_lowerer
from opaque_backend.options import Options
from opaque_backend.program.compile import compile_plan
from opaque_backend.program.devices import Residents, lacking_dtypes
from opaque_backend.program.executable import Executable
from opaque_backend.program.progress import showing_progress
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.client import lost_to_fork
from opaque_backend.runtime.direct import direct_route
from opaque_backend.runtime.source import on_host

MAX_SPECIALISED = 16
_MAX_SIZES_TIMED = 1024
# An estimate of a compile, and of the share of a generic call that it saves.
_COMPILE_SECONDS, _COMPILE_SECONDS_PER_CALL, _SAVED_SHARE = 0.05, 0.003, 0.5


@dataclasses.dataclass
class Origin:
    """Where a graph came from, for reports."""

    kind: str = "inference"
    backward: Callable[[], "CompiledGraph"] | None = None


class CompiledGraph:
    """`frozen` holds the inputs that never change, by position."""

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
        written = {call.args[0] for call in graph.calls if call.is_aten and call.mutates}
        constant = {at: x for at, x in (frozen or {}).items() if graph.inputs[at] not in written}
        self._residents = Residents(constant)
        self._lock = threading.RLock()
        self._version = BINDINGS.version
        self._general: Executable | None = None
        self._specialised: collections.OrderedDict[Any, Executable] = collections.OrderedDict()
        self._seconds: dict[Any, float] = {}
        compile_seconds = _COMPILE_SECONDS + _COMPILE_SECONDS_PER_CALL * len(graph.calls)
        always = options.require_full_compilation or not options.shares_memory
        self._break_even = 0 if always else compile_seconds / _SAVED_SHARE

    def __call__(self, inputs: list[Any]) -> Any:
        if lost_to_fork():
            return self._without_xla(*inputs)
        if self._version != BINDINGS.version:
            self._forget_if_rebound()
        if not self.graph.symbols:
            return (self._general or self.general()).observed(self, inputs)
        sizes = tuple(symbol.read(inputs) for symbol in self.graph.symbols)
        if executable := self._specialised_for(sizes):
            return executable.observed(self, inputs)
        executable, start = self.general(), time.perf_counter()
        outputs = executable.observed(self, inputs)
        with self._lock:
            self._seconds[sizes] = self._seconds.pop(sizes, 0) + time.perf_counter() - start
            if len(self._seconds) > _MAX_SIZES_TIMED:
                del self._seconds[next(iter(self._seconds))]
        return outputs

    def general(self) -> Executable:
        """The program for every size. In it, calls of symbolic shape run in ATen."""
        with self._lock:
            self._general = self._general or self._compile(self.graph)
            return self._general

    def _specialised_for(self, sizes: tuple[int, ...]) -> Executable | None:
        with self._lock:
            if sizes in self._specialised:
                self._specialised.move_to_end(sizes)
            elif self._seconds.get(sizes, 0) >= self._break_even:
                symbols = {s.name: size for s, size in zip(self.graph.symbols, sizes, strict=True)}
                self._specialised[sizes] = self._compile(bind_sizes(self.graph, symbols))
                self._seconds.pop(sizes, None)
                if len(self._specialised) > MAX_SPECIALISED:
                    self._specialised.popitem(last=False)
            return self._specialised.get(sizes)

    def _compile(self, graph: Graph) -> Executable:
        options = self.options
        policy = Policy(
            options, user_lowered=set(BINDINGS.lowerings), lacking=lacking_dtypes(options)
        )
        with private._disable_current_modes(), showing_progress("partitioning"):
            graph = write_in_place(graph)
            if options.shares_memory:
                policy = dataclasses.replace(policy, direct_route=direct_route)
                graph = place(graph, options, BINDINGS.names())
            plan = partition(self._folded(graph) if self._residents.tensors else graph, policy)
            return compile_plan(plan, self.lowerer, options, self._residents)

    def _folded(self, graph: Graph) -> Graph:
        constant_part, rest = split_constant_part(graph, self._residents.tensors)
        with torch.no_grad():
            folded = on_host(constant_part)(*self._residents.tensors.values())
        rest.constants = rest.constants | dict(zip(constant_part.outputs, folded, strict=True))
        return rest

    def _forget_if_rebound(self) -> None:
        with self._lock:
            version, changed = BINDINGS.version, BINDINGS.changed_in
            if any(changed.get(call.name, 0) > self._version for call in nested_calls(self.graph)):
                self._general = None
                self._specialised.clear()
            self._version = version

    @functools.cached_property
    def _without_xla(self) -> Callable[..., Any]:
        return on_host(self.graph)
