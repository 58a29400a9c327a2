"""The host's half of a program: one Python function for each island, and the epilogue.

They share a call's state, a list that starts with the inputs and constants, and holds each host
value from the island that makes it until the last one that reads it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.errors import at
from opaque_backend.graph.inplace import is_write_back
from opaque_backend.graph.ir import Call, TensorType, Value, leaves
from opaque_backend.graph.plan import Island, Plan
from opaque_backend.graph.strides import with_strides
from opaque_backend.runtime import _bridge
from opaque_backend.runtime.buffers import as_held, dlpack_layout
from opaque_backend.runtime.callbacks import BINDINGS, resolve
from opaque_backend.runtime.source import Source, is_verified

_CPU = torch.device("cpu")
# From this size, torch's threads copy faster than one does.
_PARALLEL_COPY_BYTES = 1 << 18
# Their out= forms fill the tensor that they are given, where many others copy into it.
_WRITE_IN_PLACE = ("aten::mm", "aten::addmm", "aten::bmm", "aten::baddbmm")


# Makes a context for a piece of host work. The kind is "island" for a body, or "crossing" for
# the copies around one, or around the whole program.
type Span = Callable[[str, str], AbstractContextManager[Any]]


def spanned(span: Span | None, kind: str, name: str, function: Any) -> Any:
    def within(*args: Any, **kwargs: Any) -> Any:
        with span(kind, name):  # type: ignore[misc]
            return function(*args, **kwargs)

    return within if span else function


class HostCode:
    """`islands[n](state, *addresses)` takes its operands' buffers, then its results'.
    `epilogue(state, *arrays)` returns the program's outputs."""

    def __init__(self, plan: Plan, span: Span | None = None) -> None:
        self._plan, self._span = plan, span
        self._source = Source(self._resolve)
        self._slots = {value: slot for slot, value in enumerate([*plan.inputs, *plan.constants])}
        self._permanent = len(self._slots)
        islands = plan.islands
        self._reads = {
            island: self._read_from_state(island) for island in [*islands, plan.epilogue]
        }
        self._last_reader = {v: island for island, read in self._reads.items() for v in read}
        for value in self._last_reader:
            self._slots.setdefault(value, len(self._slots))
        self.rest_of_state = [
            *plan.constants.values(),
            *[None] * (len(self._slots) - self._permanent),
        ]
        names = [*map(self._write_island, islands), self._write_epilogue()]
        functions = self._source.compiled()
        *self.islands, self.epilogue = (functions[name] for name in names)
        for function, island in zip(self.islands, islands, strict=True):
            _name_in_tracebacks(function, island)
        self.islands = [
            spanned(span, "crossing", i.name, f) for f, i in zip(self.islands, islands, strict=True)
        ]
        self.epilogue = spanned(span, "crossing", "results", self.epilogue)

    def _resolve(self, call: Call) -> Any:
        reported = not call.glue and not is_write_back(call)
        return spanned(self._span if reported else None, "island", call.name, resolve(call))

    def _leaving(self, island: Island) -> list[Value]:
        epilogue = island is self._plan.epilogue
        return list(leaves(self._plan.outputs, Value)) if epilogue else island.results

    def _read_from_state(self, island: Island) -> list[Value]:
        local = {*island.operands, *(value for call in island.calls for value in call.results)}
        read = [value for call in island.calls for value in call.operands] + self._leaving(island)
        return [value for value in dict.fromkeys(read) if value not in local]

    def _held(self, value: Value) -> TensorType:
        return as_held(value.tensor, self._plan.order(value))

    def _over(self, value: Value, address: str, *owner: str) -> str:
        """Source for a tensor over an XLA buffer."""
        source = self._source
        arguments = ", ".join([address, source.constant(dlpack_layout(self._held(value))), *owner])
        from_dlpack, capsule = map(source.constant, (private._from_dlpack, _bridge.capsule))
        return f"{from_dlpack}({capsule}({arguments}))"

    def _empty(self, value: Value) -> str:
        type = self._held(value)
        shape, strides, dtype = map(self._source.constant, (type.shape, type.strides, type.dtype))
        empty, cpu = map(self._source.constant, (torch.empty_strided, _CPU))
        return f"{empty}({shape}, {strides}, dtype={dtype}, device={cpu})"

    def _receive(self, value: Value, address: str, borrow: bool, *owner: str) -> None:
        source, name, type = self._source, self._source.name(value), value.tensor
        if not type.nbytes:
            source.line(f"{name} = {self._empty(value)}")
        elif borrow or self._held(value) is not type:
            source.line(f"{name} = {self._over(value, address, *owner)}")
        elif type.nbytes >= _PARALLEL_COPY_BYTES:
            source.line(f"{name} = {self._empty(value)}.copy_({self._over(value, address)})")
        else:
            source.line(f"{name} = {self._empty(value)}")
            source.line(
                f"{source.constant(_bridge.copy)}({name}.data_ptr(), {address}, {type.nbytes})"
            )
        if self._held(value) is not type:
            source.line(f"{name} = {source.apply(with_strides, value, type.strides)}")

    def _send(self, value: Value, address: str, island: Island) -> None:
        source, name, type = self._source, self._source.name(value), value.tensor
        checked = type.plain and any(
            is_verified(c) and value in c.results for c in island.calls[-1:]
        )
        if not checked:
            source.check(value, source.constant(island.name))
        if self._held(value) is not type or type.nbytes >= _PARALLEL_COPY_BYTES:
            source.line(f"{self._over(value, address)}.copy_({name})" if type.nbytes else "pass")
        elif type.nbytes:
            if not checked:
                source.restride(value, type.strides)
            source.line(
                f"{source.constant(_bridge.copy)}({address}, {name}.data_ptr(), {type.nbytes})"
            )

    def _write_calls(self, island: Island, kept: list[Value], calls: list[Call]) -> None:
        source = self._source
        source.symbols(self._plan.symbols, "state")
        for value in self._reads[island]:
            slot = self._slots[value]
            source.line(f"{source.name(value)} = state[{slot}]")
            if slot >= self._permanent and self._last_reader[value] is island:
                source.line(f"state[{slot}] = None")
        source.calls(calls, {*kept, *self._leaving(island)})

    def _out_form(self, island: Island) -> Any:
        """The overload that writes the island's one result straight into XLA's buffer."""
        call = island.calls[-1] if island.borrows else None
        if call is None or not call.is_op or island.results != [call.result]:
            return None
        if call.name in BINDINGS.callbacks or self._held(call.result) is not call.result.type:
            return None
        if call.name not in _WRITE_IN_PLACE and torch.Tag.pointwise not in call.target.tags:
            return None
        wanted = [str(argument.type) for argument in call.target._schema.arguments]
        out = getattr(call.target.overloadpacket, "out", None)
        declared = out._schema.arguments if out else []
        matches = [str(a.type) for a in declared[:-1]] == wanted and declared[-1].name == "out"
        return out._op if out and matches and call.result.tensor.nbytes else None

    def _write_island(self, island: Island) -> str:
        source = self._source
        operands = [f"in{at}" for at in range(len(island.operands))]
        results = [f"out{at}" for at in range(len(island.results))]
        owning = island.calls[-1:] if island.borrows else island.calls
        owned = [value for call in owning for value in call.results]
        owned += [] if island.borrows else island.operands
        saved = [value for value in owned if self._slots.get(value, -1) >= self._permanent]
        with source.function(["state", *operands, *results]) as function:
            for value, address in zip(island.operands, operands, strict=True):
                self._receive(value, address, island.borrows)
            out_form = None if saved else self._out_form(island)
            if out_form is not None:
                self._write_calls(island, [*island.calls[-1].operands], island.calls[:-1])
                last, (result,) = island.calls[-1], island.results
                source.line(f"{source.name(result)} = {self._over(result, 'out0')}")
                source.line(
                    source.apply(
                        spanned(self._span, "island", last.name, out_form),
                        *last.args,
                        **last.kwargs,
                        out=result,
                    )
                )
            else:
                self._write_calls(island, saved, island.calls)
            for value in saved:
                name = source.name(value)
                if island.borrows and island.operands:
                    # Some ATen ops return their operand's storage without saying so.
                    source.line(
                        f"if not {name}.untyped_storage().resizable(): {name} = {name}.clone()"
                    )
                source.line(f"state[{self._slots[value]}] = {name}")
            for value, address in zip(island.results, results, strict=True):
                if out_form is None:
                    self._send(value, address, island)
        return function

    def _write_epilogue(self) -> str:
        source, epilogue = self._source, self._plan.epilogue
        arrays = [f"in{at}" for at in range(len(epilogue.operands))]
        with source.function(["state", *arrays]) as function:
            for value, array in zip(epilogue.operands, arrays, strict=True):
                self._receive(value, f"{array}.unsafe_buffer_pointer()", True, array)
            self._write_calls(epilogue, [], epilogue.calls)
            source.line(f"return {source.text(self._plan.outputs)}")
        return function


def _name_in_tracebacks(function: Callable[..., Any], island: Island) -> None:
    source = island.calls[-1].source if island.calls else ""
    function.__code__ = function.__code__.replace(co_name=f"island {island.name}{at(source)}")
