"""A Plan: regions, islands and control flow, in program order.

A value in XLA is held with its dimensions in memory order (`Plan.order`), so that crossing to
torch or back never moves an element.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

from opaque_backend.graph.core import Function, permuted
from opaque_backend.graph.ir import CARRIED_DTYPES, Call, Label, Symbol, TensorType, Value, leaves


@dataclasses.dataclass(frozen=True)
class Check:
    """A condition on the data, and the error that eager raises when it fails."""

    message: str
    op: str
    source: str


@dataclasses.dataclass(eq=False)
class Region:
    """Lowered code. It returns its results, then one boolean for each check."""

    operands: list[Value] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    checks: list[Check] = dataclasses.field(default_factory=list)
    calls: list[Call] = dataclasses.field(default_factory=list)
    # None where the user registered a lowering for the region's one call.
    function: Function | None = None
    labels: tuple[Label, ...] = ()
    # The lowered function. A region that has one needs nothing else to run.
    artifact: bytes | None = None

    @property
    def is_user_lowered(self) -> bool:
        return self.function is None and self.artifact is None


@dataclasses.dataclass(eq=False)
class Island:
    """Calls that run on the host. `operands` and `results` are what crosses from and to XLA."""

    name: str
    reason: str = ""
    route: str = "python"
    calls: list[Call] = dataclasses.field(default_factory=list)
    operands: list[Value] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)
    # Whether it reads XLA's buffers where they lie, rather than copies that torch owns.
    borrows: bool = False

    @property
    def self_contained(self) -> bool:
        """Whether all that it takes and makes passes through XLA."""
        made = {value for call in self.calls for value in call.results}
        taken = {value for call in self.calls for value in call.operands} - made
        results = {value for call in self.reported_calls for value in call.results}
        return taken <= set(self.operands) and results <= set(self.results)

    @property
    def reported_calls(self) -> list[Call]:
        return [call for call in self.calls if not call.glue]


@dataclasses.dataclass(eq=False)
class Control:
    """`cond`, `while_loop` or `scan`. The first `carried` operands of a loop change each turn,
    and a scan takes a row of the next `scanned`."""

    kind: str
    operands: list[Value]
    results: list[Value]
    bodies: list["Block"]
    carried: int = 0
    scanned: int = 0


@dataclasses.dataclass(eq=False)
class Block:
    inputs: list[Value]
    steps: list[Region | Island | Control]
    outputs: list[Value]

    def walk(self) -> Iterator[Region | Island | Control]:
        for step in self.steps:
            yield step
            if isinstance(step, Control):
                for body in step.bodies:
                    yield from body.walk()


@dataclasses.dataclass(eq=False)
class Plan:
    inputs: list[Value]
    constants: dict[Value, Any]
    symbols: list[Symbol]
    # Drawn from torch's generator on each call, where the program draws its own numbers.
    seed: Value | None
    # What XLA runs.
    block: Block
    # Views and write-backs that follow it. Its operands are the block's outputs.
    epilogue: Island
    outputs: Any
    # Whether tensors are held in row-major order, as exports need. The partition of such a Plan
    # also passes every tensor through XLA that it can.
    portable: bool

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.block.walk() if isinstance(step, Region)]

    @property
    def islands(self) -> list[Island]:
        return [step for step in self.block.walk() if isinstance(step, Island)]

    @property
    def checks(self) -> list[Check]:
        return [check for region in self.regions for check in region.checks]

    @property
    def has_token(self) -> bool:
        return bool(self.islands or self.checks)

    @property
    def self_contained(self) -> bool:
        in_xla = set(leaves(self.outputs, Value)) <= set(self.block.outputs)
        return in_xla and all(island.self_contained for island in self.islands)

    def order(self, value: Value) -> tuple[int, ...]:
        return held_order(value.tensor, self.portable)

    def held_shape(self, value: Value) -> tuple[Any, ...]:
        return permuted(value.tensor.shape, self.order(value))


def held_order(type: TensorType, portable: bool) -> tuple[int, ...]:
    return (not portable and type.order) or tuple(range(len(type.shape)))


def can_carry(value: Value, portable: bool) -> bool:
    """Whether an XLA buffer can hold the value."""
    type = value.type
    if type is None or not type.plain or type.dtype not in CARRIED_DTYPES:
        return False
    return None not in type.shape if portable else type.static
