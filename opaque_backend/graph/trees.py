"""Nested arguments and results, in a form that passes through Dynamo and the dispatcher.

Dynamo traces `encode` and `decode`, and only tuples of constants and tensors may cross into a
graph. That rules out torch's own TreeSpec.
"""

import dataclasses
import types
from collections.abc import Sequence
from typing import Any

import torch

from opaque_backend.errors import IslandError
from opaque_backend.graph.ir import Record

# Attributes rather than items: Dynamo snapshots a dict, but reads an attribute when it is used.
_CLASSES = types.SimpleNamespace()


@torch.compiler.assume_constant_result
def _class_key(cls: type) -> str:
    key = f"class_{id(cls)}"
    setattr(_CLASSES, key, cls)
    return key


def encode(tree: Any) -> tuple[Any, ...]:
    """`(kind, keys, children)` for a container, and `("leaf", value)` for anything else."""
    if isinstance(tree, torch.Tensor):
        return ("leaf", tree)
    if isinstance(tree, dict):
        kind = "dict" if type(tree) is dict else _class_key(type(tree))
        return (kind, tuple(tree.keys()), tuple([encode(item) for item in tree.values()]))
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return (_class_key(type(tree)), tree._fields, tuple([encode(item) for item in tree]))
    if isinstance(tree, (list, tuple)):
        kind = "list" if isinstance(tree, list) else "tuple"
        return (kind, (), tuple([encode(item) for item in tree]))
    if hasattr(type(tree), "__dataclass_fields__"):
        names = _field_names(type(tree))
        return (_class_key(type(tree)), names, tuple([encode(getattr(tree, n)) for n in names]))
    return ("leaf", tree)


@torch.compiler.assume_constant_result
def _field_names(cls: type) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def decode(encoded: tuple[Any, ...], slots: Sequence[Any] = (), records: bool = False) -> Any:
    """The inverse of `encode`, with each `("slot", n)` filled from `slots`."""
    kind = encoded[0]
    if kind == "leaf":
        return encoded[1]
    if kind == "slot":
        return slots[encoded[1]]
    children = [decode(child, slots, records) for child in encoded[2]]
    if kind == "list":
        return children
    if kind == "tuple":
        return tuple(children)
    fields = dict(zip(encoded[1], children))  # noqa: B905  (Dynamo)
    if kind == "dict":
        return fields
    return Record(getattr(_CLASSES, kind), fields) if records else getattr(_CLASSES, kind)(**fields)


def hollowed(encoded: tuple[Any, ...], kind: Any, taken: list[Any]) -> tuple[Any, ...]:
    """Moves the leaves of `kind` to the end of `taken`, and leaves slots in their places."""
    if encoded[0] == "slot" or (encoded[0] == "leaf" and not isinstance(encoded[1], kind)):
        return encoded
    if encoded[0] == "leaf":
        taken.append(encoded[1])
        return ("slot", len(taken) - 1)
    return (*encoded[:2], tuple(hollowed(child, kind, taken) for child in encoded[2]))


def matching(result: Any, expected: Any, name: str) -> list[Any]:
    """The leaves of `result` where `expected` has one, if the two nest alike."""
    if isinstance(expected, Record):
        expected = expected.fields
        if isinstance(result, tuple):
            expected = tuple(expected.values())
        elif not isinstance(result, dict):
            result = {key: getattr(result, key, None) for key in expected}
    if isinstance(expected, dict):
        fits = isinstance(result, dict) and result.keys() == expected.keys()
        pairs = [(result[key], item) for key, item in expected.items()] if fits else []
    elif isinstance(expected, list | tuple):
        fits = isinstance(result, list | tuple) and len(result) == len(expected)
        pairs = list(zip(result, expected, strict=True)) if fits else []
    elif expected is not None:
        return [result]
    else:
        fits, pairs = result is None, []
    if not fits:
        raise IslandError(
            f"{name} returned {_outline(result)} where its fake kernel gives "
            f"{_outline(expected)}. Make the two agree."
        )
    return [leaf for part, wanted in pairs for leaf in matching(part, wanted, name)]


def _outline(tree: Any) -> str:
    if isinstance(tree, dict):
        return f"a dict of {list(tree)}"
    if isinstance(tree, list | tuple):
        return f"{len(tree)} results"
    return "None" if tree is None else "one result"
