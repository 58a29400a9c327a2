"""The private PJRT client for the CPU, which leaves the user's own JAX untouched."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import torch

from opaque_backend import private
from opaque_backend.errors import IslandError
from opaque_backend.runtime import _bridge
from opaque_backend.runtime.allocator import reuse_large_blocks

TORCH_LIBRARY = ctypes.CDLL(torch._C.__file__)
_HANDLER = _bridge.connect(TORCH_LIBRARY._handle, IslandError)
_OMP_PAUSE_SOFT = 1
_lock = threading.Lock()
_started = False
_threads_lost = False


def cpu_device(threads: int | None = None, client: int = 0) -> Any:
    """By default its thread pool is as large as torch's."""
    with _lock:
        return _device(threads or torch.get_num_threads(), client)


@functools.cache
def _device(threads: int, client: int) -> Any:
    global _started
    _started = True
    reuse_large_blocks()
    # XLA has no other way to size its pool, and reads this only here.
    os.putenv("PJRT_NPROC", os.environ.get("PJRT_NPROC", str(threads)))
    try:
        return private.get_tfrt_cpu_client(asynchronous=False, num_devices=1).devices()[0]
    finally:
        if "PJRT_NPROC" not in os.environ:
            os.unsetenv("PJRT_NPROC")


@contextlib.contextmanager
def tracing() -> Iterator[None]:
    """JAX as tracing needs it. Naming a device keeps it from starting the user's own backends."""
    with jax.enable_x64(True), jax.disable_jit(False), jax.default_device(cpu_device()):
        yield


@contextlib.contextmanager
def traced_once(jitted: Any, specs: Sequence[Any]) -> Iterator[Any]:
    """Under `keep_unused` a cache of JAX's holds its own weak key, and so the lowered module."""
    traced = jitted.trace(*specs)
    try:
        yield traced
    finally:
        private._dce_jaxpr.evict_weakref(traced.jaxpr)


def lowered_for_cpu(function: Callable[..., Any], specs: Sequence[Any]) -> Any:
    with tracing(), traced_once(jax.jit(function, keep_unused=True), specs) as traced:
        return traced.lower(lowering_platforms=("cpu",)).compiler_ir()


@functools.cache
def route_to_bridge(target: str) -> None:
    private.register_custom_call_target(target, _HANDLER, "cpu", api_version=1)


def lost_to_fork() -> bool:
    """Whether this is a forked child, where XLA would wait forever for its parent's threads."""
    return _threads_lost


def _after_fork() -> None:
    global _threads_lost
    _threads_lost = _started


def _before_fork() -> None:
    """Parking starts torch's threads, and a child would wait for them too. They restart on use."""
    if _started and hasattr(TORCH_LIBRARY, "omp_pause_resource_all"):
        TORCH_LIBRARY.omp_pause_resource_all(_OMP_PAUSE_SOFT)


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
