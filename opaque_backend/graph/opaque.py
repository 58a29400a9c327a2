"""Any Python function as an island.

Tracing would run a plain function, so each call becomes one generic op that carries a key to
its call site. The importer turns that op back into a call of the function.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from opaque_backend import private
from opaque_backend.errors import IslandError
from opaque_backend.graph.annotations import signature
from opaque_backend.graph.ir import Call, leaves
from opaque_backend.graph.trees import decode, encode, hollowed, matching

_library = torch.library.Library("opaque_backend", "FRAGMENT")
_WRAPPERS = ("opaque_backend::call", "opaque_backend::call_with_effects")
_keys = itertools.count()
# A decorated function owns its Definition, and a Definition its sites.
_known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_latest = threading.local()
# The newest function of each name, which is how a loaded Program finds them.
FUNCTIONS: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
# Where set, it is told a function's name before the function runs outside a program.
RUNS_FOR_REAL: contextvars.ContextVar[Any] = contextvars.ContextVar("runs", default=None)


def function_name(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return f"{getattr(function, '__module__', None) or 'python'}::{name}"


@dataclasses.dataclass(eq=False)
class Definition:
    name: str
    function: Callable[..., Any]
    fake: Callable[..., Any]
    backward: Callable[..., Any] | None = None
    effectful: bool = False
    sites: dict[str, "_Site"] = dataclasses.field(default_factory=dict)
    key: int = dataclasses.field(default_factory=_keys.__next__)

    def __post_init__(self) -> None:
        _known[self.key] = self
        # Builtins such as NumPy's ufuncs take no weak reference.
        with contextlib.suppress(TypeError):
            FUNCTIONS[self.name] = self.function

    @functools.cached_property
    def gradient(self) -> "Definition":
        def shapes(grad: Any, *args: Any, **kwargs: Any) -> list[torch.Tensor]:
            return [torch.empty_like(x) for x in _leaves((args, kwargs)) if _differentiable(x)]

        name = f"{self.name}_backward"
        return Definition(name, self._gradients, shapes, effectful=self.effectful)

    def _gradients(self, grad: Any, *args: Any, **kwargs: Any) -> list[Any]:
        if self.backward is None:
            raise IslandError(
                f"{self.name} has no gradient. Pass backward= to ob.opaque, or detach its inputs."
            )
        given, grads = _leaves((args, kwargs)), _leaves(self.backward(grad, *args, **kwargs))
        if len(grads) != len(given):
            given = [x for x in given if isinstance(x, torch.Tensor)]
        if len(grads) != len(given):
            raise IslandError(
                f"The backward of {self.name} returned {len(grads)} gradients for {len(given)} "
                "tensor arguments. Return one for each, or None."
            )
        pairs = ((x, g) for x, g in zip(given, grads, strict=True) if _differentiable(x))
        return [torch.zeros_like(x) if g is None else g for x, g in pairs]


@dataclasses.dataclass(eq=False)
class _Site:
    definition: Definition
    arguments: tuple[Any, ...]
    result: tuple[Any, ...]
    key: int = dataclasses.field(default_factory=_keys.__next__)

    def bound(self, tensors: Sequence[Any], sizes: Sequence[Any], records: bool = False) -> Any:
        return decode(self.arguments, [*tensors, *sizes], records)


def _leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    hollowed(encode(tree), object, found)
    return found


def _differentiable(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex())


def as_tensor(result: Any) -> Any:
    """Lets a function return NumPy arrays."""
    if not isinstance(result, np.ndarray | np.generic):
        return result
    return torch.from_numpy(np.require(np.asarray(result), requirements=["C", "W"]))


def _run_site(tensors: list[torch.Tensor], sizes: list[int], key: int) -> list[torch.Tensor]:
    site = _known[key]
    args, kwargs = site.bound(tensors, sizes)
    expected = decode(site.result, [True] * len(list(leaves(site.result))), records=True)
    result = site.definition.function(*args, **kwargs)
    return [as_tensor(leaf) for leaf in matching(result, expected, site.definition.name)]


def _fake_site(tensors: list[torch.Tensor], sizes: list[int], key: int) -> list[torch.Tensor]:
    args, kwargs = _known[key].bound(tensors, sizes)
    found = _leaves(_known[key].definition.fake(*args, **kwargs))
    # A fake such as `lambda x: x` describes a result. It does not promise an alias.
    return [torch.empty_like(x) for x in found if x is not None]


for _name in _WRAPPERS:
    torch.library.define(
        _name, "(Tensor[] tensors, SymInt[] sizes, int site) -> Tensor[]", lib=_library
    )
    torch.library.impl(_name, "CompositeExplicitAutograd", _run_site, lib=_library)
    torch.library.register_fake(_name, _fake_site, lib=_library)
private._register_effectful_op(
    torch.ops.opaque_backend.call_with_effects.default, private._EffectType.ORDERED
)


@contextlib.contextmanager
def _rehearsal(tensors: Sequence[Any]) -> Iterator[None]:
    """For a run of a fake that only shows how results nest. It leaves no node and no size."""
    mode = private.detect_fake_mode(tensors)
    context = private.FakeImplCtx(mode, torch.ops.opaque_backend.call.default)
    with (
        disable_proxy_modes_tracing(),
        private.set_ctx_getter(lambda: context),
        mode.shape_env.ignore_fresh_unbacked_symbols()
        if mode.shape_env
        else contextlib.nullcontext(),
    ):
        yield


def _traced(definition: Definition, arguments: Any, tensors: Sequence[Any]) -> tuple[Any, Any]:
    given = list(tensors)
    arguments = hollowed(arguments, torch.SymInt, given)
    args, kwargs = decode(arguments, given)
    with _rehearsal(tensors):
        described = definition.fake(*args, **kwargs)
    if strays := [x for x in _leaves(described) if not isinstance(x, torch.Tensor | None)]:
        raise IslandError(
            f"The fake of {definition.name} returned a {type(strays[0]).__name__}. "
            "An island's results must be tensors or None, in any nesting."
        )
    results: list[Any] = []
    site = _Site(definition, arguments, hollowed(encode(described), torch.Tensor, results))
    site = definition.sites.setdefault(repr((site.arguments, site.result)), site)
    _known[site.key] = site
    ops = torch.ops.opaque_backend
    op = ops.call_with_effects if definition.effectful or not results else ops.call
    return site.result, op(list(tensors), given[len(tensors) :], site.key)


def _eager(definition: Definition, arguments: Any, tensors: Sequence[Any]) -> tuple[Any, Any]:
    if warn := RUNS_FOR_REAL.get():
        warn(definition.name)
    args, kwargs = decode(arguments, tensors)
    results: list[Any] = []
    result = encode(definition.function(*args, **kwargs))
    return hollowed(result, torch.Tensor | np.ndarray | np.generic, results), map(
        as_tensor, results
    )


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, definition: Definition, arguments: Any, *tensors: Any) -> tuple[Any, ...]:
        run = _eager if private.detect_fake_mode(tensors) is None else _traced
        ctx.result, results = run(definition, arguments, tensors)
        ctx.definition, ctx.arguments, _latest.result = definition, arguments, ctx.result
        ctx.save_for_backward(*tensors)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        args, kwargs = decode(ctx.arguments, ctx.saved_tensors)
        call = encode(((decode(ctx.result, grads), *args), kwargs))
        found = iter(_call_encoded(str(ctx.definition.gradient.key), call))
        return None, None, *(next(found) if _differentiable(x) else None for x in ctx.saved_tensors)


def _call_encoded(key: str, encoded: tuple[Any, ...]) -> tuple[torch.Tensor, ...]:
    definition = _known[int(key)]
    args, kwargs = decode(encoded)
    if kwargs and definition.backward is not None:
        # Gradients are matched to arguments by position.
        bound = signature(definition.function).bind(*args, **kwargs)
        encoded = encode((bound.args, bound.kwargs))
    floats: list[Any] = []
    encoded = encode(decode(hollowed(encoded, torch.SymFloat, floats), list(map(float, floats))))
    tensors: list[Any] = []
    arguments = hollowed(encoded, torch.Tensor, tensors)
    results: tuple[torch.Tensor, ...] = _Apply.apply(definition, arguments, *tensors)
    return results


_call_in_graph = torch.compiler.allow_in_graph(_call_encoded)


@torch.compiler.assume_constant_result
def _latest_result() -> Any:
    """How the call just made nests its results. Dynamo reads it right after its fake run."""
    return _latest.result


def wrap(definition: Definition) -> Callable[..., Any]:
    # As text, because Dynamo may make an int symbolic.
    key = str(definition.key)

    @functools.wraps(definition.function, updated=())
    def island(*args: Any, **kwargs: Any) -> Any:
        results = _call_in_graph(key, encode((args, kwargs)))
        return decode(_latest_result(), results)

    island.__dict__.update(island_name=definition.name, definition=definition)
    return island


def _like_first_tensor(*args: Any, **kwargs: Any) -> Any:
    return next((x for x in _leaves((args, kwargs)) if isinstance(x, torch.Tensor)), None)


def opaque(
    function: Callable[..., Any] | None = None,
    *,
    fake: Callable[..., Any] = _like_first_tensor,
    backward: Callable[..., Any] | None = None,
    effectful: bool = False,
    name: str | None = None,
) -> Any:
    """Makes a Python function an island: compiled code calls it, and never looks inside.

    `fake` takes the same arguments and returns empty tensors like the results. By default the
    result is like the first tensor argument. `backward(grad, *args, **kwargs)` returns one
    gradient for each tensor argument. An `effectful` function runs even if its result is unused.
    """
    if function is None:
        return functools.partial(
            opaque, fake=fake, backward=backward, effectful=effectful, name=name
        )
    return wrap(Definition(name or function_name(function), function, fake, backward, effectful))


def is_wrapper(call: Call) -> bool:
    return call.name in _WRAPPERS


def unwrapped(wrapper: Call) -> Call:
    tensors, sizes, key = wrapper.args
    site = _known[key]
    args, kwargs = site.bound(tensors, sizes, records=True)
    return dataclasses.replace(
        wrapper,
        name=site.definition.name,
        target=site.definition.function,
        args=args,
        kwargs=kwargs,
        result=decode(site.result, wrapper.result or (), records=True),
    )
