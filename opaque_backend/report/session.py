"""Compiles a function afresh for a report, and watches the programs that it runs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.backend import opaque_stablehlo
from opaque_backend.options import Options
from opaque_backend.program.specialise import OBSERVER, Observer

_NO_LIMIT = 1 << 16


@dataclasses.dataclass(frozen=True)
class GraphBreak:
    """A place where Dynamo handed back to Python."""

    reason: str
    source: str


class Session:
    """`dynamic` and `fullgraph` go to `torch.compile`, and the rest are the backend's options."""

    def __init__(self, function: Callable[..., Any], options: Mapping[str, Any]) -> None:
        given = dict(options)
        settings = {
            "dynamic": given.pop("dynamic", False),
            "fullgraph": given.pop("fullgraph", False),
        }
        self.options = Options.parse(given)
        self.graph_breaks: list[GraphBreak] = []
        wrapper = isinstance(function, private.OptimizedModule)
        self.eager = function._orig_mod if wrapper else private.innermost_fn(function)  # type: ignore[attr-defined]

        # A backend that Dynamo has not seen makes it trace again, and so give its reasons again.
        @functools.wraps(opaque_stablehlo)
        def backend(module: Any, inputs: Any) -> Any:
            return opaque_stablehlo(module, inputs, options=given)

        self.compiled = torch.compile(self.eager, backend=backend, **settings)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """On leaving, drops what was compiled, so that it counts against no recompile limit."""
        codes: list[Any] = []
        hook = private.register_bytecode_hook(lambda code, _: codes.append(code))
        seen, breaks = len(private.input_codes.seen), len(private.graph_break_reasons)
        refusals = private.counters["unimplemented"].copy()
        limits = {"recompile_limit": _NO_LIMIT, "accumulated_recompile_limit": _NO_LIMIT}
        try:
            with torch._dynamo.config.patch(limits):
                yield
        finally:
            hook.remove()
            for code in filter(None, codes + [ref() for ref in private.input_codes.seen[seen:]]):
                private.reset_code(code)
            found = [
                GraphBreak(cause.reason, _last_line(cause.user_stack))
                for cause in private.graph_break_reasons[breaks:]
            ]
            whole_frames = private.counters["unimplemented"] - refusals
            found += [GraphBreak(reason, "") for reason in whole_frames]
            self.graph_breaks = list(dict.fromkeys(found))


def _last_line(stack: Any) -> str:
    return f"{stack[-1].filename}:{stack[-1].lineno}" if stack else ""


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    token = OBSERVER.set(observer)
    try:
        yield
    finally:
        OBSERVER.reset(token)
