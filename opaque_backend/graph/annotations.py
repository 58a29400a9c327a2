"""Reads a user's signature without evaluating its annotations.

From Python 3.14 they may name what only a type checker imports, and `inspect.signature` then fails.
"""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format

    signature = functools.partial(inspect.signature, annotation_format=Format.STRING)
else:
    signature = inspect.signature


@contextlib.contextmanager
def unevaluated(function: Callable[..., Any]) -> Iterator[None]:
    """Makes `inspect.signature` agree with `signature`, for torch's own calls of it."""
    function = getattr(function, "__func__", function)
    if not inspect.isfunction(function) or hasattr(function, "__signature__"):
        yield
        return
    vars(function)["__signature__"] = signature(function)
    try:
        yield
    finally:
        del vars(function)["__signature__"]
