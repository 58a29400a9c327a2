"""A Plan compiled for devices of the user's own JAX, with real transfers. Public JAX API only."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import lax

from opaque_backend.errors import IslandError, UnavailableError
from opaque_backend.graph.ir import Value, leaves
from opaque_backend.graph.plan import Block, Island, Plan
from opaque_backend.options import Options
from opaque_backend.program.devices import Residents, as_numpy, find_device, lacking_dtypes, whole
from opaque_backend.program.dumps import dump
from opaque_backend.program.executable import XLA_OPTIONS, Executable, Transfers
from opaque_backend.program.host_route import addresses, host_callback
from opaque_backend.program.progress import stage
from opaque_backend.program.sharding import Sharding
from opaque_backend.program.stitch import ISLAND_FAILED, TOKEN
from opaque_backend.runtime.buffers import fed_view
from opaque_backend.runtime.client import traced_once
from opaque_backend.runtime.host import HostCode

# A device runs one program at a time. Taking turns here lets a callback find its caller.
_turn = threading.RLock()
_launcher = concurrent.futures.ThreadPoolExecutor(1, "opaque_backend")


@dataclasses.dataclass
class _Call:
    """JAX's threads post each island here, and the calling thread runs it."""

    requests: queue.SimpleQueue[Any] = dataclasses.field(default_factory=queue.SimpleQueue)
    error: BaseException | None = None


_running: list[_Call] = []


class _Fetched:
    """A result in host memory that torch may own and write to."""

    def __init__(self, array: Any) -> None:
        self.array = np.array(whole(array), order="C")

    def unsafe_buffer_pointer(self) -> int:
        return addresses([self.array])[0]


class DeviceExecutable(Executable):
    def __init__(
        self,
        plan: Plan,
        lowerer: str,
        options: Options,
        residents: Residents,
        sharding: Sharding | None,
    ) -> None:
        self._residents, self._sharding = residents, sharding
        self._updates = _keep_updates_on_device(plan, residents)
        super().__init__(plan, lowerer)
        for value in plan.block.inputs + [v for step in plan.block.walk() for v in step.results]:
            if value.tensor.dtype in lacking_dtypes(options):
                raise UnavailableError(
                    f"This program computes in {value.tensor.dtype}, which {options.device} lacks. "
                    "Export it again with that device, to keep those ops on the host."
                )
        first = sharding.mesh.devices.flat[0] if sharding else find_device(options)
        self._first_device = jax.sharding.make_single_device_sharding(first)
        self._places = list(map(self._place, self._fed_slots))
        self._constants = Residents(dict(enumerate(plan.constants.values(), len(plan.inputs))))
        self._per_shard = {
            number: _alone(plan, sharding.on_one_shard(island))
            for number, island in enumerate(plan.islands)
            if sharding and island.name in sharding.per_shard
        }
        self.transfers = self._count_transfers()
        stage("compiling for the device")
        dump(options.dump_dir, f"{id(self):x}", "stablehlo.mlir", self.as_text)
        with jax.enable_x64(True):
            self.compiled = self._lowered().compile(XLA_OPTIONS)

    def _place(self, position: int) -> Any:
        return self._sharding.of_input(position) if self._sharding else self._first_device

    def _lowered(self) -> Any:
        pairs = zip(self._fed_specs(), self._places, strict=True)
        specs = [spec.update(sharding=place) for spec, place in pairs]
        # An update must fit the next call. XLA lays out the rest, or they stay on the one device.
        free = None if self._sharding else self._first_device
        results = [free] * len(self.plan.epilogue.operands) + list(map(self._place, self._updates))
        results += [free] * self._has_token
        call_island = functools.partial(
            _call_on_host, self._first_device, self._sharding, self._per_shard
        )
        with jax.enable_x64(True), jax.disable_jit(False):
            main = jax.jit(self._main(call_island), keep_unused=True, out_shardings=results)
            with traced_once(main, specs) as traced:
                return traced.lower()

    def _module(self) -> Any:
        return self._lowered().compiler_ir()

    def _count_transfers(self) -> Transfers:
        def size(values: Any) -> int:
            return sum(value.tensor.nbytes for value in leaves(values, Value))

        staying = {*self._residents.tensors, *self._constants.tensors}
        fed = [
            v
            for v, at in zip(self.plan.block.inputs, self._fed_slots, strict=True)
            if at not in staying
        ]
        return Transfers(
            size([fed, *(island.results for island in self.plan.islands)]),
            size([self.plan.epilogue.operands, *(island.operands for island in self.plan.islands)]),
        )

    def _array(self, value: Value, slot: int, place: Any, tensor: torch.Tensor) -> Any:
        home = next((r for r in (self._residents, self._constants) if slot in r.tensors), None)
        if home is not None and slot in home.arrays:
            return home.arrays[slot]
        held = as_numpy(
            fed_view(tensor.detach(), value.tensor, self.plan.order(value)).contiguous()
        )
        # JAX's CPU devices would share the tensor's memory, which a resident must outlast.
        array = jax.make_array_from_callback(
            held.shape, place, (held.copy() if home else held).__getitem__
        )
        if home is not None:
            home.arrays[slot] = array
        return array

    def _run(self, tensors: Sequence[torch.Tensor], state: list[Any]) -> list[Any]:
        with _taking_turn() as call:
            with jax.enable_x64(True):
                fed = zip(
                    self.plan.block.inputs, self._fed_slots, self._places, tensors, strict=True
                )
                arrays = [self._array(*each) for each in fed]
            outputs = (
                self._serve(call, arrays, state) if self._has_islands else self._execute(arrays)
            )
            token = [_Fetched(outputs.pop())] if self._has_token else []
            returned = len(self.plan.epilogue.operands)
            if not token or token[0].array >= 0:
                self._residents.arrays.update(zip(self._updates, outputs[returned:], strict=True))
                self._residents.updated.update(self._updates)
        return [*map(_Fetched, outputs[:returned]), *token]

    def _execute(self, arrays: list[Any]) -> list[Any]:
        with jax.enable_x64(True):
            return list(jax.block_until_ready(self.compiled(*arrays)))

    def _serve(self, call: _Call, arrays: list[Any], state: list[Any]) -> list[Any]:
        running = _launcher.submit(self._execute, arrays)
        running.add_done_callback(lambda _: call.requests.put(None))
        while not running.done():
            done: Any = None
            try:
                if request := call.requests.get():
                    number, buffers, done = request
                    if call.error is None:
                        host = (
                            self._per_shard[number][1]
                            if number in self._per_shard
                            else self._host.islands[number]
                        )
                        host(state, *buffers)
            except BaseException as error:
                # Ctrl-C too. The device cannot be stopped, but it runs no further island.
                call.error = call.error or error
            finally:
                if done is not None:
                    done.set()
        if call.error is not None:
            raise call.error
        return running.result()


@contextlib.contextmanager
def _taking_turn() -> Iterator[_Call]:
    with _turn:
        if _running:
            raise IslandError(
                "An island on the host route called a program on a device, which is busy "
                "waiting for it."
            )
        _running.append(_Call())
        try:
            yield _running[0]
        finally:
            _running.clear()


def _keep_updates_on_device(plan: Plan, residents: Residents) -> dict[int, Value]:
    """Takes the write-backs of residents out of the epilogue. Returns their new values."""
    positions = {plan.inputs[at]: at for at in residents.tensors}
    writes = [c for c in plan.epilogue.calls if c.name == "aten::copy_" and c.args[0] in positions]
    writes = [call for call in writes if call.args[1] in plan.block.outputs]
    calls = [call for call in plan.epilogue.calls if call not in writes]
    read = {*leaves(plan.outputs, Value), *(value for call in calls for value in call.operands)}
    operands = [value for value in plan.epilogue.operands if value in read]
    plan.epilogue = dataclasses.replace(plan.epilogue, calls=calls, operands=operands)
    updates = {positions[call.args[0]]: call.args[1] for call in writes}
    # One output each, since each must be laid out like its weight.
    plan.block.outputs = [*operands, *updates.values()]
    return updates


def _alone(plan: Plan, island: Island) -> tuple[Island, Callable[..., None]]:
    lone = dataclasses.replace(plan, block=Block([], [island], []), epilogue=Island(""), outputs=[])
    return island, HostCode(lone).islands[0]


def _ask_caller(number: int, operands: list[Any], results: list[Any]) -> None:
    (*operands, token), (*results, next_token) = operands, results
    call, done = _running[0], threading.Event()
    if token >= 0:
        call.requests.put((number, addresses(operands + results), done))
        # Ctrl-C can strike the caller just as it takes the request.
        while not done.wait(0.05) and call.error is None:
            pass
    next_token[...] = token if token < 0 or call.error is None else ISLAND_FAILED


def _call_on_host(
    first_device: Any,
    sharding: Sharding | None,
    per_shard: dict[int, Any],
    island: Island,
    number: int,
    types: list[Any],
    operands: list[Any],
    token: Any,
) -> tuple[list[Any], Any]:
    body = functools.partial(_ask_caller, number)
    if sharding is None or number not in per_shard:
        # Tied to one device, it sees whole tensors and runs once.
        once = functools.partial(jax.pure_callback, sharding=first_device if sharding else None)
        *results, token = host_callback(body, [*types, TOKEN], [*operands, token], once)
        return results, token
    shards = zip(types, per_shard[number][0].results, strict=True)
    local = [type.update(shape=value.tensor.shape) for type, value in shards]

    def on_shard(operands: list[Any], token: Any) -> tuple[list[Any], Any]:
        *results, token = host_callback(body, [*local, TOKEN], [*operands, token])
        return results, lax.pmin(token, sharding.mesh.axis_names)

    given, made = ((specs, jax.P()) for specs in sharding.island_specs(island))
    spread = jax.shard_map(
        on_shard, mesh=sharding.mesh, in_specs=given, out_specs=made, check_vma=False
    )
    return spread(operands, token)
