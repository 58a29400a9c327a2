"""Reads a user's signature even if its annotations do not evaluate.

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

    signature = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    signature = inspect.signature


@contextlib.contextmanager
def hiding_unresolved(function: Callable[..., Any]) -> Iterator[None]:
    """Hides annotations that do not evaluate, for torch's own calls of `inspect.signature`."""
    inner = inspect.unwrap(getattr(function, "__func__", function))
    with contextlib.ExitStack() as undo:
        try:
            getattr(inner, "__annotations__", None)
        except NameError:
            undo.callback(setattr, inner, "__annotate__", inner.__annotate__)
            inner.__annotate__ = None
        yield
