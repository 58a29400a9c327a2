"""`ob.profile`: where a call's time goes."""

import collections
import contextlib
import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from opaque_backend.program.executable import Executable
from opaque_backend.report.document import Bar, Document, Part, Table, Text
from opaque_backend.report.session import Session, Snapshot, deferred, observing

_SECONDS_PER_TURN = 0.1
_TURNS = 3


@dataclasses.dataclass(repr=False)
class Profile(Document):
    """Seconds for one call. The parts come from separate, instrumented calls, scaled to `total`."""

    total: float
    eager: float | None
    xla: float
    islands: dict[str, float]
    copies: float
    # Guards, graph breaks and the rest of Python.
    outside: float

    def _parts(self) -> Iterator[Part]:
        ratio = f", {self.eager / self.total:.2f} times as fast as eager" if self.eager else ""
        yield Text(f"{self.total * 1e3:.3f} ms a call{ratio}.")
        rows = [("eager", self.eager, "")] if self.eager else []
        rows += [("compiled", self.total, ""), ("XLA", self.xla, "region")]
        rows += [(name, seconds, "island") for name, seconds in self.islands.items()]
        rows += [("copies and checks", self.copies, ""), ("outside the programs", self.outside, "")]
        longest = max(self.total, self.eager or 0)
        cells = [
            (name, f"{s * 1e3:.3f}", f"{s / self.total:.0%}", Bar(s / longest, kind))
            for name, s, kind in rows
        ]
        yield Table(["Where", "ms", "Of compiled", ""], cells)


class _Stopwatch:
    """Adds up time by span, leaving out the spans inside each."""

    def __init__(self) -> None:
        self.seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
        self._inner = [0.0]

    @contextlib.contextmanager
    def span(self, kind: str, name: str) -> Iterator[None]:
        self._inner.append(0.0)
        start = time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self.seconds[kind, name] += elapsed - self._inner.pop()
            self._inner[-1] += elapsed

    def of_kind(self, kind: str) -> dict[str, float]:
        found = {name: seconds for (each, name), seconds in self.seconds.items() if each == kind}
        return dict(sorted(found.items(), key=lambda item: -item[1]))


def profile(function: Callable[..., Any], **options: Any) -> Callable[..., Profile]:
    """`profile(fn, **options)(*args)` calls `fn` many times, compiled and in eager."""
    return deferred(_profile, function, options)


def _profile(function: Any, options: dict[str, Any], /, *args: Any, **kwargs: Any) -> Profile:
    session, watch = Session(function, options), _Stopwatch()
    snapshot = Snapshot(session.eager, (args, kwargs))
    instrumented = functools.cache(lambda executable: executable.with_spans(watch.span))

    def warm_up(graph: Any, executable: Executable, inputs: Sequence[Any]) -> Any:
        snapshot.add(inputs)
        instrumented(executable)
        return executable(inputs)

    def timed(graph: Any, executable: Executable, inputs: Sequence[Any]) -> Any:
        with watch.span("xla", ""):
            return instrumented(executable)(inputs)

    def in_span() -> None:
        with watch.span("outside", ""), observing(timed):
            session.compiled(*args, **kwargs)

    runs = [lambda: session.compiled(*args, **kwargs), in_span]
    runs += [lambda: session.eager(*args, **kwargs)] * (session.eager is not session.compiled)
    with session.open():
        try:
            with observing(warm_up):
                runs[0]()
            turns = [[_median_seconds(run) for run in runs] for _ in range(_TURNS)]
        finally:
            snapshot.restore()
    total, _, *eager = map(statistics.median, zip(*turns, strict=True))
    scale = total / sum(watch.seconds.values())
    xla, copies, outside = (
        scale * sum(watch.of_kind(k).values()) for k in ("xla", "crossing", "outside")
    )
    islands = {name: scale * seconds for name, seconds in watch.of_kind("island").items()}
    return Profile(total, eager[0] if eager else None, xla, islands, copies, outside)


def _median_seconds(run: Callable[[], Any]) -> float:
    times: list[float] = []
    while sum(times) < _SECONDS_PER_TURN:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
