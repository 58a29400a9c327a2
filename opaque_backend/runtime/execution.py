"""Runs a compiled program on torch's memory, with its islands served by the bridge."""

import functools
import heapq
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.graph.ir import TensorType
from opaque_backend.graph.plan import Plan
from opaque_backend.runtime import _bridge
from opaque_backend.runtime.buffers import Feeder
from opaque_backend.runtime.client import cpu_device
from opaque_backend.runtime.direct import direct_table

# A client runs at most 32 programs at once, and one that waits in an island keeps its place.
# Further calls go to another client, or islands that call compiled code could wait forever.
_CALLS_PER_CLIENT = 28
# The ids of calls that are not running now, as a heap.
_idle_calls: list[int] = []


@functools.cache
def _token(call: int, device: Any) -> tuple[Any, torch.Tensor]:
    with private._disable_current_modes():
        token = torch.tensor(call, dtype=torch.int32, device="cpu")
    return Feeder([TensorType.dense((), torch.int32)], [()], device).arrays([token])[0], token


def _execute(loaded: Any, arrays: list[Any]) -> list[Any]:
    shards = loaded.execute_sharded(arrays).disassemble_into_single_device_arrays()
    outputs = [array for (array,) in shards]
    outputs[-1].block_until_ready()
    return outputs


class Runner:
    def __init__(self, plan: Plan, loaded: Any, islands: list[Callable[..., None]]) -> None:
        self._plan, self._islands = plan, islands
        self._threads = torch.get_num_threads()
        self._table = direct_table(plan)
        self._serves = any(island.route == "python" for island in plan.islands)
        self._copies = {0: self._on(loaded)}

    def _on(self, loaded: Any) -> tuple[Any, Feeder, Any]:
        fed, (device,) = self._plan.block.inputs, loaded.local_devices()
        feeder = Feeder([value.tensor for value in fed], list(map(self._plan.order, fed)), device)
        return loaded, feeder, device

    def __call__(self, tensors: Sequence[torch.Tensor], state: list[Any]) -> list[Any]:
        if not self._islands:
            loaded, feeder, _ = self._copies[0]
            return _execute(loaded, feeder.arrays(tensors))
        try:
            call = heapq.heappop(_idle_calls)
        except IndexError:
            call = _bridge.new_call()
        try:
            client = call // _CALLS_PER_CLIENT
            if client not in self._copies:
                device, program = cpu_device(self._threads, client), self._copies[0][0].serialize()
                self._copies[client] = self._on(
                    device.client.deserialize_executable(program, [device])
                )
            loaded, feeder, device = self._copies[client]
            arrays = [*feeder.arrays(tensors), _token(call, device)[0]]
            job = functools.partial(_execute, loaded, arrays)
            return _bridge.run(call, self._table, self._islands, state, job, self._serves)
        finally:
            heapq.heappush(_idle_calls, call)
