"""`ob.explain`: what compiled, what did not, and why."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opaque_backend import private
from opaque_backend.graph import normalise
from opaque_backend.graph.cost import flops
from opaque_backend.graph.fakes import fake_stub, lacks_fake
from opaque_backend.graph.ir import Call, nested_calls
from opaque_backend.lowering.regions import choose_lowerer
from opaque_backend.program.executable import Executable, Transfers
from opaque_backend.program.islands import IslandInfo, islands_of
from opaque_backend.program.specialise import CompiledGraph
from opaque_backend.report.document import Document, Folded, Part, Table, Text
from opaque_backend.report.picture import picture
from opaque_backend.report.session import GraphBreak, Session, deferred, observing

_OP_NAME = re.compile(r"(\w+)(?:::|\.)(\w+)(?:\.(\w+))?")


@dataclasses.dataclass(repr=False)
class Report(Document):
    """`programs`, `islands` and `as_text` cover what the call ran. `backward` has the rest."""

    lowerer: str
    graph_breaks: list[GraphBreak]
    # For each op that has no fake kernel, source for one.
    missing_fakes: dict[str, str]
    # Each program's graph, which a Program does not have.
    _ran: dict[Executable, CompiledGraph | None]
    # The programs that a backward pass would run, if anything needs a gradient.
    backward: "Report | None" = None

    @property
    def programs(self) -> int:
        """How many PJRT programs there are."""
        return len(self._ran)

    @property
    def islands(self) -> list[IslandInfo]:
        return [island for executable in self._ran for island in islands_of(executable.plan)]

    @property
    def transfers(self) -> Transfers:
        each = (executable.transfers for executable in self._ran)
        return Transfers(*map(sum, zip(Transfers(), *each, strict=True)))

    @functools.cached_property
    def flop_share(self) -> float | None:
        """The share of matrix and convolution FLOPs that XLA runs. Black boxes count as none."""
        normaliser = normalise.Normaliser()

        def cost(call: Call) -> int:
            decomposed = normaliser.decompose(call)
            return 0 if isinstance(decomposed, str) else flops(decomposed.function)

        lowered = [c for e in self._ran for region in e.plan.regions for c in region.calls]
        every = [c for e, g in self._ran.items() if g for c in nested_calls(g.graph)]
        total = sum(map(cost, every))
        symbolic = any(graph and graph.graph.symbols for graph in self._ran.values())
        return sum(map(cost, lowered)) / total if total and not symbolic else None

    def as_text(self) -> str:
        """The StableHLO of each program."""
        return "\n".join(executable.as_text() for executable in self._ran)

    def _parts(self) -> Iterator[Part]:
        yield from self._sections("Forward" if self.backward else "Program", "report")
        if self.backward:
            yield Text("Backward pass", "h4")
            yield from self.backward._sections("Backward", "report.backward")

    def _summary(self) -> str:
        counts = {
            "program": self.programs,
            "island": len(self.islands),
            "graph break": len(self.graph_breaks),
        }
        summary = ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
        summary += f". Lowered through {self.lowerer}."
        if self.flop_share is not None:
            summary += f" XLA runs {self.flop_share:.0%} of the matrix and convolution FLOPs."
        if any(self.transfers):
            summary += " Each call sends {:,} bytes to the device and {:,} back.".format(
                *self.transfers
            )
        if symbolic := sum(island.reason == normalise.SYMBOLIC for island in self.islands):
            summary += f" {symbolic} ops have symbolic shapes, and run in ATen until specialised."
        return summary

    def _sections(self, title: str, handle: str) -> Iterator[Part]:
        yield Text(self._summary())
        for number, executable in enumerate(self._ran, 1):
            yield Text(f"{title} {number}" if self.programs > 1 else title, "h4")
            yield picture(executable.plan)
        if self.islands:
            alike = collections.Counter(
                (i.op, i.reason, i.route, _short(i.source), i.remedy) for i in self.islands
            )
            yield Text("Islands", "h4")
            yield Table(
                ["Count", "Op", "Reason", "Route", "Source", "Remedy"],
                [(n, *row) for row, n in alike.items()],
            )
        if self.graph_breaks:
            yield Text("Graph breaks", "h4")
            yield Table(
                ["Source", "Cause"],
                [(_short(b.source), _cause(b.reason)) for b in self.graph_breaks],
            )
        for op, stub in self.missing_fakes.items():
            yield Text(
                f"{op} has no fake kernel. Call ob.infer_fake on it, or complete this:", "h4"
            )
            yield Text(stub, "pre")
        if self._ran:
            yield Folded("StableHLO", self.as_text, f"{handle}.as_text()")


def _short(source: str) -> str:
    return os.path.basename(source)


def _cause(reason: str) -> str:
    """The headline and explanation of Dynamo's message."""
    return " ".join(
        line.strip().removeprefix("Explanation: ") + "." * (at == 0)
        for at, line in enumerate(reason.strip().splitlines()[:2])
    )


def explain(function: Callable[..., Any], **options: Any) -> Callable[..., Report]:
    """`explain(fn, **options)(*args)` compiles and runs `fn` once, and returns a Report.

    `fn` may also be a Program. `dynamic` and `fullgraph` are passed on to `torch.compile`.
    """
    return deferred(_explain, function, options)


def _explain(function: Any, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Report:
    session = Session(function, options)
    ran: dict[Executable, CompiledGraph | None] = {}

    def record(graph: CompiledGraph | None, executable: Executable, inputs: Sequence[Any]) -> Any:
        ran[executable] = graph
        return executable(inputs)

    failure = ""
    try:
        with session.open(), observing(record):
            session.compiled(*args, **kwargs)
    except private.TorchDynamoException as error:
        failure = str(error)
        if not _ops_without_fakes(failure):
            raise
    ops = [
        str(t)
        for t in session.targets
        if isinstance(t, private.OpOverload | private.OpOverloadPacket)
    ]
    mentions = " ".join([failure, *ops, *(cause.reason for cause in session.graph_breaks)])
    stubs = {op.name(): fake_stub(op) for op in _ops_without_fakes(mentions)}
    lowerer = next(
        (executable.lowerer for executable in ran), choose_lowerer(session.options.lowerer)
    )
    forwards = [graph for graph in ran.values() if graph and graph.origin.kind == "forward"]
    backwards = [graph.origin.backward() for graph in reversed(forwards) if graph.origin.backward]
    backward = Report(lowerer, [], {}, {graph.general(): graph for graph in backwards})
    return Report(lowerer, session.graph_breaks, stubs, ran, backward if backwards else None)


def _ops_without_fakes(text: str) -> list[Any]:
    names = (
        f"{namespace}::{name}" + (f".{overload}" if overload not in ("", "default") else "")
        for namespace, name, overload in _OP_NAME.findall(text.replace("torch.ops.", ""))
        if namespace not in ("aten", "profiler")
    )
    ops = map(
        private.lookup_op, sorted(set(names).intersection(private._dispatch_get_all_op_names()))
    )
    return list(filter(lacks_fake, ops))
