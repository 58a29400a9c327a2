"""Runs a compiled program on torch's memory, with its islands served by the bridge."""

import copy
import functools
import heapq
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import torch

from opaque_backend import private
from opaque_backend.graph.ir import TensorType
from opaque_backend.graph.plan import Control, Plan, Region
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.runtime import _bridge
from opaque_backend.runtime.buffers import Feeder, dlpack_layout
from opaque_backend.runtime.client import cpu_device
from opaque_backend.runtime.direct import direct_table
from opaque_backend.runtime.host import Span, spanned
from opaque_backend.runtime.spares import SPARES, Kind
from opaque_backend.runtime.thread_pools import Threading

# A client runs at most 32 programs at once, and one that waits in an island keeps its place.
# Further calls go to another client, or islands that call compiled code could wait forever.
_CALLS_PER_CLIENT = 28
# The ids of calls that are not running now, as a heap.
_idle_calls: list[int] = []
# Newer versions of jaxlib have no such checks.
_UNCHECKED = (
    {"_skip_checks": True} if "_skip_checks" in private.array_result_handler.__doc__ else {}
)


@functools.cache
def _token(call: int, device: Any) -> tuple[Any, torch.Tensor]:
    with private._disable_current_modes():
        token = torch.tensor(call, dtype=torch.int32, device="cpu")
    return Feeder([TensorType.dense((), torch.int32)], [()], device).arrays([token])[0], token


class _Loaded:
    """The program on one client."""

    def __init__(self, plan: Plan, loaded: Any, donated: dict[int, TensorType]) -> None:
        self._loaded = loaded
        fed, (self.device,) = plan.block.inputs, loaded.local_devices()
        self.arrays = Feeder(
            [v.tensor for v in fed], list(map(plan.order, fed)), self.device
        ).arrays
        types = [(plan.held_shape(v), JAX_DTYPES[v.tensor.dtype]) for v in plan.block.outputs]
        types += [((), JAX_DTYPES[torch.int32])] * plan.has_token
        self._results = len(types)
        types += [(t.shape, JAX_DTYPES[t.dtype]) for at, t in donated.items() if at >= len(types)]
        here = jax.sharding.make_single_device_sharding(self.device)
        self._handlers = [
            private.array_result_handler(jax.core.ShapedArray(*type), here, True, **_UNCHECKED)
            for type in types
        ]
        self._donated = {
            at: Kind(self.device, dlpack_layout(type), type.nbytes) for at, type in donated.items()
        }
        if donated:
            weakref.finalize(self, SPARES.clear)

    def execute(self, arrays: list[Any]) -> list[Any]:
        if self._donated:
            arrays = arrays + SPARES.take(self._donated.values())
        outputs = self._loaded.execute_sharded(arrays).consume_with_handlers(self._handlers)
        outputs[-1].block_until_ready()
        for at, kind in self._donated.items():
            outputs[at] = SPARES.lend(kind, outputs[at])
        return outputs[: self._results]


class Runner:
    def __init__(
        self,
        plan: Plan,
        loaded: Any,
        serialised: bytes,
        threading: Threading,
        donated: dict[int, TensorType],
        islands: list[Callable[..., None]],
    ) -> None:
        self._plan, self._islands = plan, islands
        self._serialised = serialised if islands else b""
        self._threads, self._parks = threading
        self._table = direct_table(plan)
        # Serving also watches for Ctrl-C, which a loop of native islands must be able to see.
        self._serves = any(
            step.kind == "while_loop" if isinstance(step, Control) else step.route == "python"
            for step in plan.block.walk()
            if not isinstance(step, Region)
        )
        self._wrap = functools.partial(_Loaded, plan, donated=donated)
        self._copies = {0: self._wrap(loaded)}

    def with_spans(self, islands: list[Callable[..., None]], span: Span) -> "Runner":
        """Native islands then run through Python as well, so that they can be timed."""
        timed, first = copy.copy(self), copy.copy(self._copies[0])
        first.arrays = spanned(span, "crossing", "inputs", first.arrays)
        timed._islands, timed._serves, timed._copies = islands, True, {0: first}
        timed._table = direct_table(self._plan, ["ffi"])
        return timed

    def __call__(self, tensors: Sequence[torch.Tensor], state: list[Any]) -> list[Any]:
        parked = torch.get_num_threads() if self._parks else 0
        if not self._islands:
            loaded = self._copies[0]
            return _bridge.run_parked(parked, loaded.execute, loaded.arrays(tensors))
        try:
            call = heapq.heappop(_idle_calls)
        except IndexError:
            call = _bridge.new_call()
        try:
            client = call // _CALLS_PER_CLIENT
            if client not in self._copies:
                device = cpu_device(self._threads, client)
                again = device.client.deserialize_executable(self._serialised, [device])
                self._copies[client] = self._wrap(again)
            loaded = self._copies[client]
            arrays = [*loaded.arrays(tensors), _token(call, loaded.device)[0]]
            job = functools.partial(loaded.execute, arrays)
            return _bridge.run(call, self._table, self._islands, state, job, self._serves, parked)
        finally:
            heapq.heappush(_idle_calls, call)
