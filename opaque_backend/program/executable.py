"""A compiled Plan: one PJRT program, and the host code around it."""

import abc
import contextvars
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import torch
from jax import lax
from jax.experimental.scheduling_groups import xla_metadata_call

from opaque_backend import private
from opaque_backend.graph.partition import MAX_REGION_CALLS
from opaque_backend.graph.plan import Plan
from opaque_backend.lowering.artifacts import flatten
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.lowering.regions import lower_regions
from opaque_backend.program.stitch import CallIsland, Stitcher, raise_failed_check
from opaque_backend.runtime import _bridge
from opaque_backend.runtime.buffers import fed_type
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.host import HostCode, Span

# Eager rounds each 16-bit result.
XLA_OPTIONS: dict[str, Any] = {"xla_allow_excess_precision": False}

# Where set, it runs each call in place of `executable(inputs)`. The reports watch through it.
# Its first argument is the CompiledGraph, or None for a Program.
type Observer = Callable[[Any, "Executable", Sequence[Any]], Any]
OBSERVER: contextvars.ContextVar[Observer | None] = contextvars.ContextVar("observer", default=None)

# XLA orders the kernels of one function in more than quadratic time, so a larger program keeps
# its full regions as functions of their own.
_MAX_INLINED_CALLS = 4000

_profiler = torch.autograd.profiler


class Transfers(NamedTuple):
    """The bytes that cross between host and device in one call, once weights are in place."""

    to_device: int = 0
    from_device: int = 0


class Executable(abc.ABC):
    transfers = Transfers()

    def __init__(self, plan: Plan, lowerer: str) -> None:
        self.plan, self.lowerer = plan, lowerer
        self._user_lowerings = dict(BINDINGS.lowerings)
        self._host = HostCode(plan)
        self._checks = plan.checks
        self._has_islands = bool(plan.islands)
        self._has_token = plan.has_token
        slots = {value: slot for slot, value in enumerate([*plan.inputs, *plan.constants])}
        self._fed_slots = [slots.get(value, -1) for value in plan.block.inputs]

    @abc.abstractmethod
    def _run(self, tensors: Sequence[torch.Tensor], state: list[Any]) -> list[Any]:
        """The block's outputs and then any token, each with an `unsafe_buffer_pointer`."""

    @abc.abstractmethod
    def _module(self) -> Any:
        """A fresh copy of the StableHLO."""

    def observed(self, graph: Any, inputs: Sequence[Any]) -> Any:
        """Runs as `self(inputs)` does, in sight of any report or `torch.profiler`."""
        if observer := OBSERVER.get():
            return observer(graph, self, inputs)
        if not _profiler._is_profiler_enabled:
            return self(inputs)
        with _profiler.record_function("opaque_backend program"):
            return self._recorded(inputs)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        state: list[Any] = [*inputs, *self._host.rest_of_state]
        if self.plan.seed is not None:
            state.append(torch.empty((), dtype=torch.int64, device="cpu").random_())
        # JAX's arrays would hold the code of every caller, and Dynamo frees a graph with its code.
        with private.TracebackScope():
            outputs = self._run([state[slot] for slot in self._fed_slots], state)
        if self._has_token:
            raise_failed_check(
                self._checks, _bridge.read_token(outputs[-1].unsafe_buffer_pointer())
            )
            del outputs[-1]
        return self._host.epilogue(state, *outputs)

    def with_spans(self, span: Span) -> Self:
        """The same program, with each piece of host work inside `span(kind, name)`."""
        timed = copy.copy(self)
        timed._host = HostCode(self.plan, span)
        return timed

    @functools.cached_property
    def _recorded(self) -> Self:
        return self.with_spans(lambda kind, name: _profiler.record_function(f"{kind} {name}"))

    def as_text(self) -> str:
        module = self._module()
        flatten(module)
        return str(module)

    def _fed_specs(self) -> list[Any]:
        types = [fed_type(value.tensor, self.plan.order(value)) for value in self.plan.block.inputs]
        return [jax.ShapeDtypeStruct(type.shape, JAX_DTYPES[type.dtype]) for type in types]

    def _main(self, call_island: CallIsland) -> Callable[..., list[Any]]:
        """It takes the fed inputs, then a token if it is given one."""
        regions = lower_regions(self.plan, self.lowerer, self._user_lowerings)
        if sum(len(region.calls) for region in regions) > _MAX_INLINED_CALLS:
            apart = functools.partial(xla_metadata_call, inlineable="false")
            regions = {
                r: apart(run) if len(r.calls) >= MAX_REGION_CALLS else run
                for r, run in regions.items()
            }
        stitcher = Stitcher(self.plan, regions, call_island)
        held = [stitcher.type(value).shape for value in self.plan.block.inputs]

        def main(*arrays: Any) -> list[Any]:
            pairs = zip(arrays, held, strict=False)
            inputs = [lax.broadcast_in_dim(x, shape, range(x.ndim)) for x, shape in pairs]
            outputs, token = stitcher(
                inputs, arrays[-1] if len(arrays) > len(held) else np.int32(0)
            )
            return outputs + [token] * self._has_token

        return main
