"""`ob.explain`: what compiled, what did not, and why."""

import collections
import dataclasses
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

from opaque_backend import private
from opaque_backend.graph.fakes import fake_stub, lacks_fake
from opaque_backend.lowering.regions import choose_lowerer
from opaque_backend.program.executable import Executable
from opaque_backend.program.islands import IslandInfo, islands_of
from opaque_backend.program.specialise import CompiledGraph
from opaque_backend.report.session import GraphBreak, Session, observing

_OP_NAME = re.compile(r"(\w+)(?:::|\.)(\w+)(?:\.(\w+))?")


@dataclasses.dataclass(repr=False)
class Report:
    lowerer: str
    graph_breaks: list[GraphBreak]
    # For each op that has no fake kernel, source for one.
    missing_fakes: dict[str, str]
    _ran: dict[Executable, CompiledGraph]

    @property
    def programs(self) -> int:
        """How many PJRT programs the call ran."""
        return len(self._ran)

    @property
    def islands(self) -> list[IslandInfo]:
        return [island for executable in self._ran for island in islands_of(executable.plan)]

    def as_text(self) -> str:
        """The StableHLO of each program."""
        return "\n".join(executable.as_text() for executable in self._ran)

    def __repr__(self) -> str:
        lowered = sum(len(r.calls) for executable in self._ran for r in executable.plan.regions)
        lines = [
            f"{self.programs} program(s) through {self.lowerer}: {lowered} op(s) in StableHLO, "
            f"{len(self.islands)} island(s), {len(self.graph_breaks)} graph break(s)"
        ]
        for island, count in collections.Counter(
            dataclasses.replace(island, module="") for island in self.islands
        ).items():
            lines.append(
                f"  {count} x {island.op} [{island.route}] {island.reason}  {island.source}"
            )
        lines += [
            f"Graph break at {b.source}: {b.reason.splitlines()[0]}" for b in self.graph_breaks
        ]
        lines += [f"{op} has no fake kernel:\n{stub}" for op, stub in self.missing_fakes.items()]
        return "\n".join(lines)


def explain(function: Callable[..., Any], **options: Any) -> Callable[..., Report]:
    """`explain(fn, **options)(*args)` compiles and runs `fn` once, and returns a Report."""
    return functools.partial(_explain, function, options)


def _explain(function: Any, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Report:
    session = Session(function, options)
    ran: dict[Executable, CompiledGraph] = {}

    def record(graph: CompiledGraph, executable: Executable, inputs: Sequence[Any]) -> Any:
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
    names = [call.name for graph in ran.values() for call in graph.graph.calls if not call.is_aten]
    mentions = " ".join([failure, *names, *(cause.reason for cause in session.graph_breaks)])
    stubs = {op.name(): fake_stub(op) for op in _ops_without_fakes(mentions)}
    return Report(choose_lowerer(session.options.lowerer), session.graph_breaks, stubs, ran)


def _ops_without_fakes(text: str) -> list[Any]:
    registered = set(private._dispatch_get_all_op_names())
    names = (
        f"{namespace}::{name}" + (f".{overload}" if overload not in ("", "default") else "")
        for namespace, name, overload in _OP_NAME.findall(text.replace("torch.ops.", ""))
        if namespace != "aten"
    )
    ops = (private.lookup_op(name) for name in dict.fromkeys(names) if name in registered)
    return list(filter(lacks_fake, ops))
