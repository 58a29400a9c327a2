"""Islands that the bridge runs with no Python frame: C++ ops and foreign FFI handlers."""

import functools
import re
import struct
from collections.abc import Collection
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.graph.ir import Call, Value
from opaque_backend.graph.plan import Island, Plan
from opaque_backend.runtime import _bridge
from opaque_backend.runtime.buffers import as_held, pack_words
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.client import TORCH_LIBRARY

# The keys that a call with CPU tensors passes, and where each one's kernel was registered.
_KERNEL = re.compile(
    r"^(?:CPU|Composite\w+|Autograd|AutogradCPU|ADInplaceOrView|BackendSelect)(?:\[alias\])?: "
    r"registered at (.*):\d+ ::",
    re.MULTILINE,
)
# The argument types that the C shim of every supported torch can pass.
_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": Value,
    "int": int,
    "SymInt": int,
    "float": int | float,
    "bool": bool,
}


def direct_route(call: Call) -> str:
    if call.name in BINDINGS.handlers:
        return "ffi"
    if not call.is_op or call.placed or call.name in BINDINGS.callbacks:
        return ""
    # A failed native call is repeated for its exception, and must agree with its metadata.
    repeatable = not (call.effectful or call.mutates or call.is_random)
    predictable = not call.is_aten or torch.Tag.pointwise in call.target.tags
    returns = [str(result.type) for result in call.target._schema.returns]
    if not (repeatable and predictable and set(returns) == {"Tensor"}):
        return ""
    files = _KERNEL.findall(private._dispatch_dump(call.target.name()))
    in_cpp = files and not any(file.endswith((".py", "null")) for file in files)
    return "native" if in_cpp and None not in _arguments(call) else ""


def _arguments(call: Call) -> list[tuple[int, int, int] | None]:
    """For each argument: whether it is a tensor, whether it is boxed, and its word."""
    encoded: list[tuple[int, int, int] | None] = []
    for declared, given in zip(
        call.target._schema.arguments, call.named_args().values(), strict=True
    ):
        optional = isinstance(declared.real_type, torch.OptionalType)
        kind = str(declared.real_type.getElementType() if optional else declared.real_type)
        if optional and given is None:
            encoded.append((False, False, 0))
        elif not isinstance(given, _PYTHON_TYPES.get(kind, ())):
            encoded.append(None)
        elif kind == "Tensor":
            encoded.append((True, optional, call.operands.index(given)))
        else:
            word = struct.unpack("q", struct.pack("d", given))[0] if kind == "float" else given
            encoded.append((False, optional, word))
    return encoded


@functools.cache
def _shim_dtype(dtype: torch.dtype) -> int:
    return int(getattr(TORCH_LIBRARY, f"aoti_torch_dtype_{str(dtype).removeprefix('torch.')}")())


def _entry(plan: Plan, island: Island) -> tuple[str, str, int, bytes]:
    """The words are: borrows, operand count, argument count, each buffer's type, each argument."""
    if island.route == "ffi":
        return island.name, "", BINDINGS.handlers[island.name], b""
    (call,) = island.calls
    arguments: list[Any] = _arguments(call)
    words = [island.borrows, len(island.operands), len(arguments)]
    for value in island.operands + island.results:
        type = as_held(value.tensor, plan.order(value))
        words += [_shim_dtype(type.dtype), type.nbytes, len(type.shape), *type.shape, *type.strides]
    words += [word for argument in arguments for word in argument]
    return call.name, call.target._schema.overload_name, 0, pack_words(words)


def direct_table(plan: Plan, routes: Collection[str] = ("native", "ffi")) -> object:
    """Islands on any other route run in Python."""
    python = "", "", 0, b""
    return _bridge.new_table(
        [_entry(plan, i) if i.route in routes else python for i in plan.islands]
    )
