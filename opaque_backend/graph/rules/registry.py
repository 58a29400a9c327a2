"""The table of rules, and the way from an op that has none to ops that do."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.graph.array import Array, Unlowerable, concatenate, full
from opaque_backend.graph.ir import mapped

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

RULES: dict[Any, Callable[..., Any]] = {}
# Ops whose decomposition in torch differs from eager, with the way it differs.
DISTRUSTED: dict[str, str] = {}

_OPEN_OPS: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("open", default=())
_MAX_LITERAL_ELEMENTS = 16


def rule[Rule: Callable[..., Any]](*ops: Any) -> Callable[[Rule], Rule]:
    """Registers a function of Arrays for overloads, or for all functional overloads of an op."""

    def register(function: Rule) -> Rule:
        for op in ops:
            packet = isinstance(op, private.OpOverloadPacket)
            for overload in [getattr(op, name) for name in op.overloads()] if packet else [op]:
                if not overload._schema.is_mutable:
                    assert overload not in RULES, overload
                    RULES[overload] = function
        return function

    return register


def apply(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs an op on Arrays, by its rule or else by torch's decomposition of it."""
    if op in RULES:
        result = RULES[op](*args, **kwargs)
        if result is not NotImplemented:
            return result
    name = op._schema.name
    if name in DISTRUSTED:
        raise Unlowerable(DISTRUSTED[name])
    view = _sibling(op, name.removesuffix("_copy"))
    if view is not None and view.is_view:
        return apply(view, *args, **kwargs)
    if _OPEN_OPS.get().count(op) > 2:
        raise Unlowerable(f"{name} has no lowering")
    opened = _OPEN_OPS.set((*_OPEN_OPS.get(), op))
    try:
        result = through_torch(private.decomposition_table.get(op, op.decompose), *args, **kwargs)
    finally:
        _OPEN_OPS.reset(opened)
    if result is NotImplemented:
        raise Unlowerable(f"{name} has no lowering")
    return result


def is_decomposing() -> bool:
    """Whether the op in hand is a piece of torch's decomposition of another."""
    return bool(_OPEN_OPS.get())


def through_torch(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Runs a function of tensors on Arrays."""
    args, kwargs = mapped((args, kwargs), _Traced, Array)
    with _Decomposing():
        result = function(*args, **kwargs)
    return mapped(result, _array_of, torch.Tensor)


def _sibling(op: Any, name: str) -> Any:
    """The same overload of another ATen op, if there is one."""
    packet = getattr(aten, name.removeprefix("aten::"), None) if op.namespace == "aten" else None
    sibling = getattr(packet, op._overloadname, None)
    return None if sibling is op else sibling


class _Traced(torch.Tensor):
    """An Array, dressed as a tensor for torch's decompositions."""

    array: Array
    # A write could not be passed on to the tensors that share this one's storage.
    aliased: bool

    def __new__(cls, array: Array, aliased: bool = True) -> "_Traced":
        traced = torch.Tensor._make_wrapper_subclass(
            cls, array.shape, dtype=array.dtype, device=torch.device("cpu")
        )
        traced.array, traced.aliased = array, aliased
        return traced

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise Unlowerable("its decomposition escapes tracing")


def _array_of(tensor: torch.Tensor) -> Array:
    if isinstance(tensor, _Traced):
        return tensor.array
    if not 0 < tensor.numel() <= _MAX_LITERAL_ELEMENTS:
        raise Unlowerable("its decomposition builds a table")
    with private._disable_current_modes():
        elements = tensor.flatten().tolist()
    return concatenate([full([1], x, tensor.dtype) for x in elements], 0).reshape(tensor.shape)


class _Decomposing(private.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        arrays, named = mapped((args, kwargs or {}), _array_of, torch.Tensor)
        if not op._schema.is_mutable:
            if op.is_view:
                args[0].aliased = True
            result = apply(op, *arrays, **named)
            return mapped(result, lambda array: _Traced(array, op.is_view), Array)
        functional = _sibling(op, op._schema.name.removesuffix("_"))
        target = args[0]
        if functional is None or not isinstance(target, _Traced) or target.aliased:
            raise Unlowerable("its decomposition writes in place")
        written = apply(functional, *arrays, **named)
        if written.shape != target.array.shape:
            raise Unlowerable("its decomposition resizes in place")
        target.array = written.to(target.dtype)
        return target
