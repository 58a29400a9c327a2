"""Turns torch's functional wrapper of a mutating op back into copies, views and the op."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend import private
from opaque_backend.graph.ir import Call, Value, leaves, mapped
from opaque_backend.graph.strides import view_from, with_strides

aten: Any = torch.ops.aten
_WRAPPERS = ("higher_order::auto_functionalized", "higher_order::auto_functionalized_v2")

# The call that protects a base from the write. `inplace` drops it where that is safe.
SCRATCH_COPY = "opaque_backend::scratch_copy"


def is_wrapper(call: Call) -> bool:
    wraps_op = call.name in _WRAPPERS and isinstance(call.args[0], private.OpOverload)
    # An op with out= arguments has no base to write to, and stays wrapped.
    return wraps_op and call.kwargs.get("_all_bases") != []


def exact_views(examples: Sequence[Any]) -> Any:
    """A context to trace in. Torch's newer wrapper misplaces a view whose base has an offset."""
    tensors = (x for x in examples if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    if all(statically_known_true(x.storage_offset() == 0) for x in tensors):
        return contextlib.nullcontext()
    return torch._inductor.config.patch(enable_auto_functionalized_v2=False)


def unwrapped(wrapper: Call) -> list[Call]:
    """The wrapper returns the op's results, then the new state of each mutated base."""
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
        if hasattr(info, "stride"):
            # The base had no offset when it was traced, but it may have one now.
            args = base, info.size, info.stride, info.storage_offset
            calls.append(Call("aten::as_strided", view_from, args, {}, Value(), glue=True))
        elif hasattr(info, "start"):
            args = base, info.dim, info.start, info.end
            calls.append(wrapper.derive(aten.slice.Tensor, args, Value(), glue=True))
        else:
            return base
        return calls[-1].results[0]

    if with_views:
        views = private.read_view_information_from_args(names, types, kwargs, bases)
        kwargs |= mapped(views, lambda info: info and view(info))
    else:
        kwargs |= dict(zip(names, written, strict=True))
    result = returned[0] if split == 1 else tuple(returned)
    return [*calls, wrapper.derive(op, (), result, kwargs=kwargs).with_all_arguments()]
