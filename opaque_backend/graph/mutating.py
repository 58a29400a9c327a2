"""Turns torch's functional wrapper of a mutating op back into copies, views and the op."""

from collections.abc import Callable
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.graph.ir import Call, TensorType, Value, leaves, mapped
from opaque_backend.graph.strides import view_from, with_strides

aten: Any = torch.ops.aten
_WRAPPERS = ("higher_order::auto_functionalized", "higher_order::auto_functionalized_v2")

# The call that protects a base from the write. `inplace` drops it where that is safe.
SCRATCH_COPY = "opaque_backend::scratch_copy"


def is_wrapper(call: Call) -> bool:
    wraps_op = call.name in _WRAPPERS and isinstance(call.args[0], private.OpOverload)
    # An op with out= arguments has no base to write to, and stays wrapped.
    return wraps_op and call.kwargs.get("_all_bases") != []


def unwrapped(wrapper: Call, offset_of: Callable[[Value], Any]) -> list[Call]:
    """The wrapper returns the op's results, then the new state of each mutated base.

    `offset_of` gives a value's storage offset while it was traced.
    """
    op, kwargs = wrapper.args[0], dict(wrapper.kwargs)
    names, types = private.get_mutable_args(op)
    bases = kwargs.pop("_all_bases", None)
    with_views = bases is not None
    bases = bases if with_views else [kwargs[name] for name in names]
    split = len(wrapper.result) - len(bases)
    returned, written = wrapper.result[:split], wrapper.result[split:]
    # Views are placed by their offset in the storage, so they need a copy of all of it.
    clone = private.clone_preserve_strides if with_views else with_strides
    calls = [
        Call(SCRATCH_COPY, clone, (base,), {}, copy, glue=True)
        for base, copy in zip(leaves(bases, Value), leaves(written, Value), strict=True)
    ]

    def view(info: Any) -> Value:
        base: Value = written[info.base_index]
        if placed := _placed(info, base.tensor, offset_of(bases[info.base_index])):
            calls.append(
                Call("aten::as_strided", view_from, (base, *placed), {}, Value(), glue=True)
            )
            return calls[-1].results[0]
        if hasattr(info, "stride"):
            target, args = aten.as_strided.default, (info.size, info.stride, info.storage_offset)
        elif hasattr(info, "start"):
            target, args = aten.slice.Tensor, (info.dim, info.start, info.end)
        else:
            return base
        calls.append(wrapper.derive(target, (base, *args), Value(), glue=True))
        return calls[-1].results[0]

    if with_views:
        views = private.read_view_information_from_args(names, types, kwargs, bases)
        kwargs |= mapped(views, lambda info: info and view(info))
    else:
        kwargs |= dict(zip(names, written, strict=True))
    result = returned[0] if split == 1 else tuple(returned)
    return [*calls, wrapper.derive(op, (), result, kwargs=kwargs).with_all_arguments()]


def _placed(info: Any, base: TensorType, base_offset: Any) -> tuple[Any, Any, int] | None:
    """A view's shape, strides and offset from its base, where these are plain numbers.

    Torch counts from the start of the storage, even for a slice. That is wrong for a base with an
    offset of its own, and the offset at run time need not be the traced one.
    """
    if not isinstance(base_offset, int):
        return None
    if isinstance(getattr(info, "storage_offset", None), int):
        return info.size, info.stride, info.storage_offset - base_offset
    if base_offset and base.static and isinstance(getattr(info, "start", None), int):
        shape = [info.end - info.start if d == info.dim else n for d, n in enumerate(base.shape)]
        return shape, base.strides, info.start * base.strides[info.dim] - base_offset
    return None
