"""Gives a program the memory of results that have died, in place of fresh memory.

The allocator returns large blocks to the system, and touching their replacements costs up to a
third of a training step. XLA takes no allocator, but it does write into a buffer that is donated.
"""

import functools
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from opaque_backend.runtime.buffers import array_over
from opaque_backend.runtime.checkpoints import ALIGNMENT

# The most that is kept, over all programs.
MAX_BYTES = 1 << 28


class Kind(NamedTuple):
    """What makes buffers interchangeable."""

    device: Any
    layout: bytes
    nbytes: int


class _Spares:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._arrays: dict[Kind, list[Any]] = {}
        self.nbytes = 0

    def take(self, kinds: Iterable[Kind]) -> list[Any]:
        with self._lock:
            return [self._pop(k) if k in self._arrays else _stand_in(k) for k in kinds]

    def keep(self, kind: Kind, array: Any) -> None:
        # The garbage collector may call this in a thread that holds the lock.
        if self._lock.locked():
            return
        with self._lock:
            self._arrays[kind] = [*self._arrays.get(kind, ()), array]
            self.nbytes += kind.nbytes
            while self.nbytes > MAX_BYTES:
                self._pop(next(iter(self._arrays)))

    def clear(self) -> None:
        if not self._lock.locked():
            with self._lock:
                self._arrays, self.nbytes = {}, 0

    def _pop(self, kind: Kind) -> Any:
        self.nbytes -= kind.nbytes
        return (self._arrays[kind] if self._arrays[kind][1:] else self._arrays.pop(kind)).pop()


SPARES = _Spares()


class Lease:
    """A result, which becomes a spare when the last tensor over it has gone."""

    __slots__ = ("_kind", "_array")

    def __init__(self, kind: Kind, array: Any) -> None:
        self._kind, self._array = kind, array

    def unsafe_buffer_pointer(self) -> int:
        return int(self._array.unsafe_buffer_pointer())

    def __del__(self, keep: Any = SPARES.keep) -> None:
        keep(self._kind, self._array)


@functools.cache
def _zeros() -> Any:
    """Never written, so it takes no memory."""
    return np.zeros(MAX_BYTES + ALIGNMENT, np.uint8)


def _stand_in(kind: Kind) -> Any:
    """XLA does not own this, so it writes into a fresh copy."""
    address = -(-_zeros().ctypes.data // ALIGNMENT) * ALIGNMENT
    return array_over(kind.device, address, kind.layout)
