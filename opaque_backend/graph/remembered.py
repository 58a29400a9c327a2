"""Keeps what is computed from weights alone, for as long as their bytes stay the same.

A version counter would miss a write through `.data` or NumPy, so each call compares the bytes.
"""

import ctypes
import weakref
from collections.abc import Callable, Sequence
from typing import Any

# Over all programs. The results take about as much again.
MAX_COPIED_BYTES = 64 << 20

_memcmp = ctypes.PyDLL(None).memcmp
_memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
# Under the first weight's storage, so that each goes with its model.
_kept: weakref.WeakKeyDictionary[Any, dict[str, "_Kept"]] = weakref.WeakKeyDictionary()
_copied_bytes: dict[int, int] = {}


class _Kept:
    def __init__(self, function: Callable[..., Any], weights: Sequence[Any], nbytes: int) -> None:
        self._copies = [None if x is None else x.detach().clone() for x in weights]
        self.result = function(*self._copies)
        _copied_bytes[id(self)] = nbytes
        weakref.finalize(self, _copied_bytes.pop, id(self))

    def came_from(self, weights: Sequence[Any]) -> bool:
        return not any(
            _memcmp(copy.data_ptr(), weight.data_ptr(), copy.nbytes)
            for copy, weight in zip(self._copies, weights, strict=True)
            if copy is not None
        )


def remembered(function: Callable[..., Any], site: str, *weights: Any) -> Any:
    """`function(*weights)`. Each weight is dense or None, and `site` fixes their types."""
    sites = _kept.setdefault(weights[0].untyped_storage(), {})
    kept = sites.get(site)
    if kept is None or not kept.came_from(weights):
        nbytes = sum(x.nbytes for x in weights if x is not None)
        if kept is None and sum(_copied_bytes.values()) + nbytes > MAX_COPIED_BYTES:
            return function(*weights)
        kept = sites[site] = _Kept(function, weights, nbytes)
    return kept.result
