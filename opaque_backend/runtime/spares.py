"""Gives a program the memory of results that have died, in place of fresh memory.

The allocator returns large blocks to the system, and touching their replacements costs up to a
third of a training step. XLA takes no allocator, but it does write into a buffer that is donated.
"""

import collections
import functools
import threading
import weakref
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


class Lease:
    """A result. It lives as long as any tensor over it."""

    __slots__ = ("unsafe_buffer_pointer", "__weakref__")

    def __init__(self, array: Any) -> None:
        self.unsafe_buffer_pointer = array.unsafe_buffer_pointer


class _Spares:
    """No Python code runs when a result dies, since Ctrl-C would be lost there."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._clear()

    def _clear(self) -> None:
        # The latest results, dead or alive, oldest first.
        self._lent: dict[weakref.ref[Lease], tuple[Kind, Any]] = {}
        self._dead: dict[Kind, list[weakref.ref[Lease]]] = collections.defaultdict(list)
        self.nbytes = 0

    def take(self, kinds: Iterable[Kind]) -> list[Any]:
        with self._lock:
            return list(map(self._take, kinds))

    def lend(self, kind: Kind, array: Any) -> Lease:
        lease = Lease(array)
        with self._lock:
            self._lent[weakref.ref(lease, self._dead[kind].append)] = kind, array
            self.nbytes += kind.nbytes
            while self.nbytes > MAX_BYTES:
                self._forget(next(iter(self._lent)))
        return lease

    def clear(self) -> None:
        # The garbage collector may call this in a thread that holds the lock.
        if not self._lock.locked():
            with self._lock:
                self._clear()

    def _take(self, kind: Kind) -> Any:
        dead = self._dead[kind]
        while dead:
            if (lease := dead.pop()) in self._lent:
                return self._forget(lease)
        return _stand_in(kind)

    def _forget(self, lease: weakref.ref[Lease]) -> Any:
        kind, array = self._lent[lease]
        del self._lent[lease]
        self.nbytes -= kind.nbytes
        return array


SPARES = _Spares()


@functools.cache
def _zeros() -> Any:
    """Never written, so it takes no memory."""
    return np.zeros(MAX_BYTES + ALIGNMENT, np.uint8)


def _stand_in(kind: Kind) -> Any:
    """XLA does not own this, so it writes into a fresh copy."""
    address = -(-_zeros().ctypes.data // ALIGNMENT) * ALIGNMENT
    return array_over(kind.device, address, kind.layout)
