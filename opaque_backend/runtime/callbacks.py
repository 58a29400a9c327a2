"""The callback table: what runs when a program reaches an island's name."""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.errors import OptionError
from opaque_backend.graph.ir import Call, mapped
from opaque_backend.options import op_name


class _Bindings:
    """A name has at most one binding, the latest."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[..., Any]] = {}
        self.handlers: dict[str, int] = {}
        self.lowerings: dict[str, Callable[..., Any]] = {}
        # Compiled graphs compare these to learn that a name of theirs has been rebound.
        self.version = 0
        self.changed_in: dict[str, int] = {}

    def names(self) -> set[str]:
        return {*self.callbacks, *self.handlers, *self.lowerings}

    def bind(self, table: dict[str, Any], op: Any, binding: Any) -> None:
        name = op_name(op)
        for each in (self.callbacks, self.handlers, self.lowerings):
            each.pop(name, None)
        if binding is not None:
            table[name] = binding
        self.changed_in[name] = self.version + 1
        self.version += 1


BINDINGS = _Bindings()


def register_callback(name: Any, function: Callable[..., Any] | None) -> None:
    """Runs `function`, with the op's own arguments, for every island called `name`.

    None removes whatever is bound to the name.
    """
    if function is not None and not callable(function):
        raise OptionError(f"The callback for {name} must be callable, not {function!r}.")
    BINDINGS.bind(BINDINGS.callbacks, name, function)


def register_ffi_target(name: Any, library: str | os.PathLike[str], symbol: str) -> None:
    """Runs the XLA FFI handler `symbol` of a shared library for every island called `name`.

    It gets the tensors as row-major buffers, and the other arguments as attributes.
    """
    try:
        handler = getattr(ctypes.CDLL(os.fspath(library)), symbol)
    except (OSError, AttributeError) as error:
        raise OptionError(f"Cannot bind {name} to {symbol!r} in {library}: {error}") from error
    BINDINGS.bind(BINDINGS.handlers, name, ctypes.cast(handler, ctypes.c_void_p).value)


def register_lowering[Function: Callable[..., Any]](op: Any) -> Callable[[Function], Function]:
    """Gives `op` a JAX body, which takes its arguments with arrays in place of tensors."""
    name = op_name(op)

    def register(body: Function) -> Function:
        BINDINGS.bind(BINDINGS.lowerings, name, body)
        return body

    return register


def resolve(call: Call) -> Callable[..., Any]:
    """What the user registered for the name, or else the call's own target."""
    if call.name in BINDINGS.callbacks and not call.glue:
        return BINDINGS.callbacks[call.name]
    if call.is_collective:
        return functools.partial(_completed, call.target)
    if call.is_op:
        return _python_kernel(call.target) or call.target._op
    return call.target


def _completed(collective: Any, *args: Any, **kwargs: Any) -> Any:
    return mapped(collective(*args, **kwargs), torch.ops._c10d_functional.wait_tensor, torch.Tensor)


def _python_kernel(op: Any) -> Callable[..., Any] | None:
    """The function behind a `custom_op`. Its wrappers cost more than a small op's body."""
    name, definitions = op.name(), private.OPDEFS
    if name not in definitions:
        return None
    if "cpu" not in definitions[name]._backend_fns and "\nCPU:" in private._dispatch_dump(name):
        return None

    def kernel(*args: Any, **kwargs: Any) -> Any:
        # Looked up each time, so that a redefinition takes effect.
        kernels = definitions[name]._backend_fns
        found = kernels.get("cpu") or kernels.get(None)
        return (found.__wrapped__ if found else op)(*args, **kwargs)

    return kernel
