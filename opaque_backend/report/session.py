"""Compiles a function afresh for a report, and watches the programs that it runs."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.backend import opaque_stablehlo
from opaque_backend.exporting.program import Program
from opaque_backend.graph.strides import once
from opaque_backend.options import Options
from opaque_backend.program.executable import OBSERVER, Observer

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
        # What Dynamo captured calls to, before tracing dissolved any of it.
        self.targets: list[Any] = []
        wrapper = isinstance(function, private.OptimizedModule)
        self.eager = function._orig_mod if wrapper else private.innermost_fn(function)  # type: ignore[attr-defined]

        # A backend that Dynamo has not seen makes it trace again, and so give its reasons again.
        def backend(module: Any, inputs: Any) -> Any:
            self.targets += [node.target for node in module.graph.nodes]
            return opaque_stablehlo(module, inputs, options=given)

        backend.__name__ = opaque_stablehlo.__name__
        self.compiled: Callable[..., Any] = function
        if not isinstance(function, Program):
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
            causes = private.graph_break_reasons[breaks:]
            found = [GraphBreak(cause.reason, _last_line(cause.user_stack)) for cause in causes]
            located = {cause.reason.partition("\n")[0] for cause in causes}
            for reason in private.counters["unimplemented"] - refusals:
                if reason.partition("\n")[0] not in located:
                    found.append(GraphBreak(reason, ""))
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


class Snapshot:
    """The tensors that a call can change, and the random state, so that it can be undone."""

    def __init__(self, function: Any, arguments: Any) -> None:
        owner = getattr(function, "__self__", function)
        # The ones that outlive the call.
        self.named: dict[str, torch.Tensor] = {}
        self._before: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._random = torch.get_rng_state()
        self.add(private.tree_leaves(arguments), noun="input")
        if isinstance(owner, torch.nn.Module):
            state = {**dict(owner.named_parameters()), **dict(owner.named_buffers())}
            self.add(state.values(), compared=False)
            self.named |= state

    def add(self, tensors: Any, compared: bool = True, noun: str = "captured tensor") -> None:
        for tensor in tensors:
            if isinstance(tensor, torch.Tensor) and id(tensor) not in self._before:
                self._before[id(tensor)] = tensor, tensor.detach().clone()
                if compared:
                    self.named[f"{noun} {len(self.named)}"] = tensor

    def restore(self) -> None:
        torch.set_rng_state(self._random)
        for tensor, before in reversed(self._before.values()):
            if tensor.layout == torch.strided and not tensor.detach().equal(before):
                each = once(tensor.stride())
                # Through .data, so that autograd sees no write.
                tensor.data[each].copy_(before[each])


def deferred(
    tool: Callable[..., Any], function: Any, options: dict[str, Any]
) -> Callable[..., Any]:
    """`tool(fn, **options)(*args)`, with the options checked at once."""
    Options.parse({k: v for k, v in options.items() if k not in ("dynamic", "fullgraph")})
    return functools.partial(tool, function, options)
