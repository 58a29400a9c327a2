"""Splits a Graph into a Plan, in one pass.

    a = sin(x); b = my_op(a); c = my_op(b); d = cos(c); return d.t()

    Region(sin) --a--> Island(my_op), Island(my_op) --c--> Region(cos, t) --> epilogue

A value crosses between XLA and the host only when the other side reads it, so `b` never does.
A view is taken late, on whichever side reads it, so islands and callers see eager's strides.
"""

import collections
import dataclasses
from collections.abc import Callable, Collection, Container
from typing import Any

import torch

from opaque_backend.errors import CompileError, at
from opaque_backend.graph import normalise
from opaque_backend.graph.control import ControlFlow, control_flow
from opaque_backend.graph.inplace import is_write_back, same_tensor
from opaque_backend.graph.ir import Call, Graph, TensorType, Value, leaves, rebuilt, view_roots
from opaque_backend.graph.normalise import Decomposition, Normaliser
from opaque_backend.graph.plan import Block, Control, Island, Plan, Region, can_carry
from opaque_backend.graph.regions import OpenRegion
from opaque_backend.options import Options

SYMBOLIC_RUN = "opaque_backend::symbolic_ops"
HOST_READ = "opaque_backend::read"
MAX_REGION_CALLS = 1000
FORCED = "listed in opaque_ops"

# Above this, saving a copy matters more than saving a Python frame.
_SMALL_BYTES = 1 << 16
_READS_STORAGE = ("aten::as_strided", "aten::as_strided_copy", "aten::as_strided_scatter")


@dataclasses.dataclass(frozen=True)
class Policy:
    """What the partition depends on besides the graph."""

    options: Options
    # The route that a call could take besides the ordinary one: "native", "ffi" or none.
    direct_route: Callable[[Call], str] = lambda call: ""
    user_lowered: Container[str] = frozenset()
    portable: bool = False
    normaliser: Normaliser = dataclasses.field(default_factory=Normaliser)
    # The dtypes that the device does not have.
    lacking: Collection[torch.dtype] = frozenset()

    @property
    def ordinary_route(self) -> str:
        return "python" if self.options.shares_memory else "host"


def partition(graph: Graph, policy: Policy) -> Plan:
    if policy.lacking:
        graph = _kept_on_host(graph, policy.lacking)
    block, epilogue = Block([], [], []), Island("epilogue")
    plan = Plan(
        graph.inputs, {}, graph.symbols, None, block, epilogue, graph.outputs, policy.portable
    )
    _Splitter(graph, policy, plan, block).split()
    block.inputs = list(dict.fromkeys(block.inputs))
    return plan


def _kept_on_host(graph: Graph, dtypes: Collection[torch.dtype]) -> Graph:
    def retyped(type: TensorType) -> TensorType:
        return dataclasses.replace(type, plain=False) if type.dtype in dtypes else type

    return rebuilt(graph, retyped, lambda size: size)


class _Splitter:
    """Fills one block: the Plan's own, or the body of some control flow."""

    def __init__(self, graph: Graph, policy: Policy, plan: Plan, block: Block) -> None:
        self._graph, self._policy, self._plan, self._block = graph, policy, plan, block
        self._nested = block is not plan.block
        plan.constants.update(graph.constants)
        self._given = {*graph.constants, *(() if self._nested else graph.inputs)}
        self._in_xla = set(block.inputs)
        self._on_host = {value for value in self._given if not self._must_cross(value)}
        self._open: dict[Region, OpenRegion] = {}
        self._region_of: dict[Value, OpenRegion] = {}
        self._island_of: dict[Value, Island] = {}
        # Views and size arithmetic wait here for a reader.
        self._deferred: dict[Value, Call] = {}
        self._unlowerable_views: set[Value] = set()
        self._roots = view_roots(graph.calls)
        # XLA may read a buffer at any time, so it gets only copies of what islands write to.
        in_place = [call for call in graph.calls if call.target is same_tensor]
        self._written = {call.result for call in in_place}
        self._written |= {call.args[0] for call in in_place} & self._given
        host_reads = [graph.outputs, *(call.operands for call in graph.calls if not call.is_aten)]
        self._read_on_host = set(map(self._root, leaves(host_reads, Value)))
        self._draws = 0

    def split(self) -> None:
        preparation: list[Call] = []
        write_backs = []
        for call in self._graph.calls:
            if is_write_back(call):
                write_backs.append(call)
            elif call.glue and not call.is_size_arithmetic:
                preparation.append(call)
            elif preparation:
                self._add_island([*preparation, call], str(self._decomposed(call)))
                preparation = []
            else:
                self._place(call)
        self._block.outputs = self._graph.outputs if self._nested else self._finish(write_backs)
        self._read_in_xla(self._block.outputs)
        for region in self._open.values():
            region.close()

    def _place(self, call: Call) -> None:
        forced = call.name in self._policy.options.opaque_ops
        if call.name in self._policy.user_lowered and not forced and self._all_carried(call):
            self._add_step(Region(call.operands, call.results, calls=[call]))
        elif not forced and (flow := control_flow(call, self._policy.portable)):
            self._add_control(call, flow)
        elif call.is_size_arithmetic:
            self._deferred.update(dict.fromkeys(call.results, call))
        elif call.is_view and not forced:
            self._deferred.update(dict.fromkeys(call.results, call))
            if call.args[0] in self._unlowerable_views or isinstance(self._decomposed(call), str):
                self._unlowerable_views.update(call.results)
        elif isinstance(verdict := self._decomposed(call), str):
            self._add_island([call], verdict)
        else:
            self._lower(call, verdict)

    def _decomposed(self, call: Call) -> Decomposition | str:
        if call.name in self._policy.options.opaque_ops:
            return FORCED
        # A loop's body would repeat its draws on each turn.
        may_draw = self._policy.options.rng == "xla" and not self._nested
        verdict = call.placed or self._policy.normaliser.decompose(call, may_draw)
        if self._policy.lacking:
            types: list[Any] = [value.type for value in call.operands + call.results if value.type]
            types += verdict.function.body if isinstance(verdict, Decomposition) else ()
            if call.is_aten and any(type.dtype in self._policy.lacking for type in types):
                return f"{normalise.NO_LOWERING}: the device lacks 64-bit floats"
        return verdict

    def _root(self, value: Value) -> Value:
        return self._roots.get(value, value)

    def _all_carried(self, call: Call) -> bool:
        return all(can_carry(v, self._policy.portable) for v in call.operands + call.results)

    def _must_cross(self, value: Value) -> bool:
        return self._policy.portable and can_carry(value, portable=True)

    def _add_step(self, step: Region | Island | Control) -> None:
        self._read_in_xla(step.operands)
        self._block.steps.append(step)
        self._in_xla.update(step.results)

    def _add_control(self, call: Call, flow: ControlFlow) -> None:
        blocks = [Block(body.inputs, [], []) for body in flow.bodies]
        for body, block in zip(flow.bodies, blocks, strict=True):
            _Splitter(body, self._policy, self._plan, block).split()
        self._add_step(
            Control(flow.kind, flow.operands, call.results, blocks, flow.carried, flow.scanned)
        )

    def _lower(self, call: Call, decomposition: Decomposition) -> None:
        operands, draw = call.operands, None
        if decomposition.draws:
            seed = self._plan.seed = self._plan.seed or Value(TensorType.dense((), torch.int64))
            self._draws += 1
            operands, draw = [*operands, seed], (seed, self._draws)
        for operand in operands:
            self._bring_to_xla(operand)
        steps = self._block.steps
        region = self._open.get(steps[-1]) if steps and isinstance(steps[-1], Region) else None
        if region is None or len(region.region.calls) >= MAX_REGION_CALLS:
            region = OpenRegion(self._policy.portable)
            self._open[region.region] = region
            steps.append(region.region)
        self._read_in_xla([operand for operand in operands if not region.holds(operand)])
        region.add(call, decomposition, draw)
        self._in_xla.update(call.results)
        self._region_of.update(dict.fromkeys(call.results, region))

    def _read_in_xla(self, values: list[Value]) -> None:
        for value in values:
            self._bring_to_xla(value)
            if value in self._region_of:
                self._region_of[value].export(value)

    def _bring_to_xla(self, value: Value) -> None:
        views: list[tuple[Call, Decomposition]] = []
        while value not in self._in_xla:
            view = self._deferred.get(value)
            verdict = self._decomposed(view) if view else None
            if value in self._island_of:
                self._island_of[value].results.append(value)
                self._in_xla.add(value)
            elif self._root(value) in self._written:
                reader = Island(HOST_READ, route=self._policy.ordinary_route, results=[value])
                self._bring_to_host(value, reader, set())
                self._add_step(reader)
            elif view and isinstance(verdict, Decomposition):
                views.append((view, verdict))
                value = view.args[0]
            elif view:
                self._add_island([view], str(verdict))
            else:
                self._plan.block.inputs.append(value)
                self._in_xla.add(value)
        for view, decomposition in reversed(views):
            self._lower(view, decomposition)

    def _bring_to_host(
        self, value: Value, island: Island, local: set[Value], whole: bool = False
    ) -> None:
        """`local` is what the island has so far. With `whole`, a view brings its base along."""
        replays = []
        while value not in self._on_host and value not in local:
            replay = self._deferred.get(value)
            if replay is None or (not whole and self._crosses_alone(value)):
                island.operands.append(value)
                local.add(value)
                break
            replays.append(replay)
            if not replay.is_view:
                break
            whole |= replay.name in _READS_STORAGE
            value = replay.args[0]
        for replay in reversed(replays):
            for operand in replay.operands[replay.is_view :]:
                self._bring_to_host(operand, island, local)
            island.calls.append(dataclasses.replace(replay, glue=True))
            local.update(replay.results)

    def _crosses_alone(self, view: Value) -> bool:
        if self._policy.portable:
            return self._must_cross(view)
        dense = view.type is not None and view.type.order is not None
        return (
            dense and view not in self._unlowerable_views and self._root(view) not in self._on_host
        )

    def _add_island(self, calls: list[Call], reason: str) -> None:
        call = calls[-1]
        self._refuse_if_required(call, reason)
        route = self._route(call) if len(calls) == 1 else self._policy.ordinary_route
        island = Island(call.name, reason, route)
        plain_results = all(value.type and value.type.plain for value in call.results)
        island.borrows = call.is_aten and not call.is_view and plain_results
        if route in ("native", "ffi"):
            island.calls, island.operands, island.results = calls, call.operands, call.results
            self._add_step(island)
            return
        local: set[Value] = set()
        for part in calls:
            for operand in part.operands:
                self._bring_to_host(operand, island, local, part.name in _READS_STORAGE)
            island.calls.append(part)
            local.update(part.results)
        produced = [value for part in calls for value in part.results]
        island.results = list(filter(self._must_cross, produced))
        if reason == normalise.SYMBOLIC:
            island.name, island.borrows = SYMBOLIC_RUN, False
        self._add_step(island)
        self._island_of.update(dict.fromkeys(produced, self._joined_with_previous(island)))
        kept = call.results if island.borrows else local
        self._on_host.update(value for value in kept if not self._must_cross(value))

    def _joined_with_previous(self, island: Island) -> Island:
        previous = self._block.steps[-2:][0]
        if not isinstance(previous, Island) or previous is island:
            return island
        if not previous.name == island.name == SYMBOLIC_RUN:
            return island
        previous.calls += island.calls
        previous.operands += island.operands
        self._block.steps.pop()
        return previous

    def _route(self, call: Call) -> str:
        route, values = self._policy.direct_route(call), call.operands + call.results
        if route == "ffi" and not self._all_carried(call):
            raise CompileError(
                f"{call.name}{at(call.source)} is bound to an FFI handler, which takes only "
                "dense tensors whose shapes are known."
            )
        if route == "native":
            if not self._all_carried(call) or any(v.tensor.order is None for v in values):
                return self._policy.ordinary_route
            copied = [v for v in call.operands if call.is_aten or self._root(v) in self._on_host]
            copied += [v for v in call.results if call.is_aten or v in self._read_on_host]
            if any(value.tensor.nbytes > _SMALL_BYTES for value in copied):
                return self._policy.ordinary_route
        return route or self._policy.ordinary_route

    def _refuse_if_required(self, call: Call, reason: str) -> None:
        unlowered = reason.startswith((normalise.NO_LOWERING, normalise.DATA_DEPENDENT))
        if self._policy.options.require_full_compilation and call.is_aten and unlowered:
            raise CompileError(
                f"{call.name}{at(call.source)} cannot be lowered ({reason}), and "
                "require_full_compilation is set. Give it a body with ob.register_lowering, or "
                "list it in opaque_ops."
            )

    def _finish(self, write_backs: list[Call]) -> list[Value]:
        """Fills the epilogue, and returns what it takes from XLA."""
        epilogue, outputs = self._plan.epilogue, list(leaves(self._graph.outputs, Value))
        local: set[Value] = set()
        for call in write_backs:
            if self._policy.portable:
                local.add(call.args[0])
            for operand in call.operands:
                self._bring_to_host(operand, epilogue, local)
            epilogue.calls.append(call)
            local.update(call.results)
        sharing = collections.Counter(map(self._root, set(outputs)))
        for output in outputs:
            aliased = sharing[self._root(output)] > 1 and not self._policy.portable
            self._bring_to_host(output, epilogue, local, whole=aliased)
        return epilogue.operands
