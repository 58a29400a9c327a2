"""Joins the decompositions of consecutive calls into one region."""

from opaque_backend.graph.builder import Builder
from opaque_backend.graph.core import Instr, inverse, permuted
from opaque_backend.graph.exponents import with_exact_exponents
from opaque_backend.graph.ir import Call, Value
from opaque_backend.graph.normalise import Decomposition
from opaque_backend.graph.outer_products import with_outer_products_as_read
from opaque_backend.graph.plan import Check, Region, held_order
from opaque_backend.graph.sums import with_merged_sums


class OpenRegion:
    """A region whose results are not known until every later step has said what it reads."""

    def __init__(self, portable: bool) -> None:
        self.region = Region()
        self._portable = portable
        self._builder = Builder()
        self._positions: dict[Value, int] = {}
        self._checks: dict[int, Check] = {}
        self._exported: dict[Value, None] = {}

    def holds(self, value: Value) -> bool:
        return value in self._positions

    def add(self, call: Call, decomposition: Decomposition, draw: tuple[Value, int] | None) -> None:
        """`draw` is the program's seed, and a number that no other call has."""
        self._builder.label = call.label
        arguments = [self._position(operand) for operand in call.operands]
        if draw is not None:
            seed, dtype = self._position(draw[0]), draw[0].tensor.dtype
            offset = self._builder.add(Instr("constant", (), (str(draw[1]),), (), dtype))
            arguments.append(self._builder.add(Instr("add", (seed, offset), (), (), dtype)))
        outputs = self._builder.inline(decomposition.function, arguments)
        results = call.results
        self._positions.update(zip(results, outputs, strict=False))
        for position, message in zip(outputs[len(results) :], decomposition.checks, strict=True):
            self._checks.setdefault(position, Check(message, call.name, call.source))
        self.region.calls.append(call)

    def export(self, value: Value) -> None:
        self._exported[value] = None

    def close(self) -> None:
        region, builder = self.region, self._builder
        region.results, region.checks = list(self._exported), list(self._checks.values())
        outputs = [
            builder.transpose(self._positions[value], held_order(value.tensor, self._portable))
            for value in region.results
        ]
        code = with_outer_products_as_read(builder.finish([*outputs, *self._checks]))
        region.function, region.labels = with_exact_exponents(with_merged_sums(code))

    def _position(self, value: Value) -> int:
        if value not in self._positions:
            type, order = value.tensor, held_order(value.tensor, self._portable)
            held = self._builder.parameter(permuted(type.shape, order), type.dtype)
            self._positions[value] = self._builder.transpose(held, inverse(order))
            self.region.operands.append(value)
        return self._positions[value]
