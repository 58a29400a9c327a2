"""How a Program's Python arguments and results map to flat tensors, and what it accepts."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.errors import InputError
from opaque_backend.graph.ir import Symbol, TensorType
from opaque_backend.graph.sizes import evaluate


class Fields(dict[str, Any]):
    """Stands in for a result class that this process has not imported."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else tuple(self.values())[key]


@dataclasses.dataclass
class Nesting:
    """A container, or a leaf if `kind` is empty. Torch's own format imports modules to load."""

    kind: str = ""
    context: Any = None
    children: list["Nesting"] = dataclasses.field(default_factory=list)
    # A named tuple's own class, which a file cannot hold.
    cls: Any = None

    @classmethod
    def of(cls, spec: Any) -> "Nesting":
        if spec.is_leaf():
            return cls()
        children = [
            cls.of(spec.child(at) if hasattr(spec, "child") else spec.children_specs[at])
            for at in range(spec.num_children)
        ]
        if spec.type is collections.namedtuple:
            return cls("namedtuple", list(spec.context._fields), children, spec.context)
        return cls(_qualified(spec.type), spec.context, children)

    def build(self, leaves: Iterator[Any]) -> Any:
        if not self.kind:
            return next(leaves)
        items = [child.build(leaves) for child in self.children]
        if self.kind == "namedtuple":
            return (self.cls or collections.namedtuple("Result", self.context, rename=True))(*items)
        self.cls = self.cls or next(
            (c for c in private.SUPPORTED_NODES if _qualified(c) == self.kind), None
        )
        if self.cls:
            return private.SUPPORTED_NODES[self.cls].unflatten_fn(items, self.context)
        return Fields(zip(self.keys, items, strict=True)) if self.keys else tuple(items)

    @property
    def keys(self) -> list[Any]:
        """The children's names. A dataclass lists them first, and a mapping alone."""
        context = self.context if isinstance(self.context, list) else []
        keys = context[0] if context and isinstance(context[0], list) else context
        return keys if len(keys) == len(self.children) else []

    def paths(self, path: str) -> Iterator[str]:
        if not self.kind:
            yield path
        for key, child in zip(self.keys or range(len(self.children)), self.children, strict=True):
            yield from child.paths(f"{path}[{key!r}]")

    def flatten(self, given: Any, path: str) -> Iterator[Any]:
        if not self.kind:
            yield given
            return
        items: Any = None
        if isinstance(given, Mapping):
            items = [given[key] for key in self.keys] if given.keys() == set(self.keys) else None
        elif isinstance(given, list | tuple):
            items = given
        elif type(given) in private.SUPPORTED_NODES:
            items = private.SUPPORTED_NODES[type(given)].flatten_fn(given)[0]
        if items is None or len(items) != len(self.children):
            wanted = self.keys or f"{len(self.children)} items"
            raise InputError(
                f"{path} must be a {self.kind.rpartition('.')[2]} of {wanted}, as it was at export."
            )
        for key, child, item in zip(
            self.keys or range(len(items)), self.children, items, strict=True
        ):
            yield from child.flatten(item, f"{path}[{key!r}]")


def _qualified(cls: Any) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


@dataclasses.dataclass
class Signature:
    parameters: dict[str, Nesting]
    # For each leaf of the parameters: a tensor's type, a size, or the constant that it must be.
    inputs: list[Any]
    results: Nesting
    symbols: list[Symbol]
    ranges: dict[str, tuple[int, int | None]]
    # What else tracing assumed about the sizes.
    conditions: list[Any]

    @property
    def paths(self) -> list[str]:
        return [path for name, nesting in self.parameters.items() for path in nesting.paths(name)]

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        given = dict(zip(self.parameters, args, strict=False)) | dict(kwargs)
        if len(given) != len(args) + len(kwargs) or given.keys() != self.parameters.keys():
            raise InputError(
                f"The program takes ({', '.join(self.parameters)}), but got {len(args)} positional "
                f"argument(s) and the keywords {list(kwargs)}."
            )
        return [
            x
            for name, nesting in self.parameters.items()
            for x in nesting.flatten(given[name], name)
        ]

    def sizes(self, flat: Sequence[Any], tensor: Any = torch.Tensor) -> dict[str, int]:
        """The symbols' values, if the inputs are ones that the program was made for."""
        for at, (given, wanted) in enumerate(zip(flat, self.inputs, strict=True)):
            rank = len(given.shape) if isinstance(given, tensor) else None
            if isinstance(wanted, TensorType) and rank != len(wanted.shape):
                raise self._mismatch(at, given, wanted)
        sizes = {}
        for symbol in self.symbols:
            size = sizes[symbol.name] = symbol.read(flat)
            low, high = self.ranges[symbol.name]
            if size < low or (high is not None and size > high):
                place = (
                    f"Dimension {symbol.dim} of " * (symbol.part == "size")
                    + self.paths[symbol.input]
                )
                low, size = (n * symbol.scale + symbol.offset for n in (low, size))
                high = high and high * symbol.scale + symbol.offset
                raise InputError(
                    f"{place} is {size}, out of the exported range [{low}, {high or 'inf'}]."
                )
        for at, (given, wanted) in enumerate(zip(flat, self.inputs, strict=True)):
            if not isinstance(wanted, TensorType):
                if isinstance(given, tensor) or given != evaluate(wanted, sizes):
                    raise self._mismatch(at, given, evaluate(wanted, sizes))
            elif tuple(given.shape) != tuple([evaluate(size, sizes) for size in wanted.shape]):
                raise self._mismatch(at, given, wanted.bound(sizes))
            elif tensor is torch.Tensor and (given.dtype != wanted.dtype or not given.is_cpu):
                raise self._mismatch(at, given, f"{wanted.bound(sizes)} on the CPU")
        # Tracing assumes that no size is 1, without relying on it.
        traced = {name: max(size, 2) for name, size in sizes.items()}
        for condition in self.conditions:
            if not (evaluate(condition, sizes) or evaluate(condition, traced)):
                raise InputError(f"The program was traced assuming {condition}, but got {sizes}.")
        return sizes

    def _mismatch(self, at: int, given: Any, wanted: Any) -> InputError:
        if hasattr(given, "shape"):
            place = f" on {given.device}" if isinstance(given, torch.Tensor) else ""
            given = f"{TensorType(tuple(given.shape), given.dtype, ())}{place}"
        return InputError(
            f"{self.paths[at]} must be {wanted}, as it was at export, but is {given}."
        )

    def __str__(self) -> str:
        lines = [f"{path}: {type}" for path, type in zip(self.paths, self.inputs, strict=True)]
        lines += [
            f"{low} <= {name} <= {high or 'inf'}" for name, (low, high) in self.ranges.items()
        ]
        return "\n".join(lines)
