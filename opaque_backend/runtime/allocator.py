"""Two nudges to glibc's allocator. Neither changes a setting."""

import ctypes

import numpy as np

MAX_REUSED_BYTES = 31 << 20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda spare: None)


def reuse_large_blocks() -> None:
    """Having freed a block this large, it keeps smaller ones instead of unmapping each."""
    np.empty(MAX_REUSED_BYTES, np.uint8)


def release_free_memory() -> None:
    """XLA's compiler threads leave about 100 MiB free in arenas that nothing else will use."""
    _trim(0)
