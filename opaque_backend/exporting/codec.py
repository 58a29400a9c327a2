"""A Plan and a Signature as JSON. This file and docs/export.md define format version 1.

Decoding trusts nothing: it makes only the records listed here, and finds code only among what
the process has already registered.
"""

import dataclasses
import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from opaque_backend import private
from opaque_backend.errors import FileError
from opaque_backend.exporting.signature import Fields, Nesting, Signature
from opaque_backend.graph.ir import Call, Graph, Record, Symbol, TensorType, Value
from opaque_backend.graph.opaque import FUNCTIONS
from opaque_backend.graph.plan import Block, Check, Control, Island, Plan, Region
from opaque_backend.graph.sizes import OPERATIONS, Expr, evaluate
from opaque_backend.graph.strides import view_from, with_strides

_RECORDS: dict[str, tuple[Any, str]] = {
    "plan": (Plan, "inputs constants symbols seed block epilogue outputs portable"),
    "block": (Block, "inputs steps outputs"),
    "region": (Region, "operands results checks artifact"),
    "check": (Check, "message op source"),
    "island": (Island, "name reason calls operands results borrows"),
    "control": (Control, "kind operands results bodies carried scanned"),
    "call": (Call, "name target args kwargs result source module effectful glue"),
    "graph": (Graph, "inputs calls outputs constants"),
    "type": (TensorType, "shape dtype strides plain"),
    "signature": (Signature, "parameters inputs results symbols ranges conditions"),
    "nesting": (Nesting, "kind context children"),
    "symbol": (Symbol, "name input part dim scale offset"),
}
_TAGS = {cls: tag for tag, (cls, _) in _RECORDS.items()}
_ENUMS = (torch.dtype, torch.layout, torch.memory_format)
_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_ getitem"
_BUILTINS: dict[str, Any] = {
    **{name: getattr(operator, name) for name in _ARITHMETIC.split()},
    **{name: getattr(math, name) for name in ("ceil", "floor", "trunc", "sqrt")},
    **{
        f"sym_{name}": getattr(torch, f"sym_{name}")
        for name in ["float", "int", "ite", "max", "min", "not", "sqrt", "sum"]
    },
    "copy_storage": private.clone_preserve_strides,
    "copy_strides": with_strides,
    "view_from": view_from,
}
_HIGHER_ORDER_OPS = (
    *("cond", "while_loop", "scan", "map_impl", "associative_scan", "flex_attention"),
    *("run_and_save_rng_state", "run_with_rng_state", "out_dtype", "invoke_subgraph"),
)
# They read or write files, or run code that an argument picks.
_FORBIDDEN_OPS = re.compile(
    r"aten::(from_file|save)\b|(debugprims|prim|inductor|opaque_backend)::(?!contract)"
)


@dataclasses.dataclass(frozen=True)
class Unbound:
    """The target of an island that this process does not know, or not yet."""

    name: str
    schema: str

    @property
    def _schema(self) -> Any:
        return private.parse_schema(self.schema) if self.schema else None


@dataclasses.dataclass
class Attachments:
    """What JSON cannot hold. It refers to these by name or position."""

    tensors: dict[str, torch.Tensor] = dataclasses.field(default_factory=dict)
    artifacts: dict[str, bytes] = dataclasses.field(default_factory=dict)
    # Python objects, which last only as long as the process.
    objects: list[Any] = dataclasses.field(default_factory=list)
    unsavable: list[str] = dataclasses.field(default_factory=list)


def encode(root: Any, attachments: Attachments) -> dict[str, Any]:
    numbers: dict[Value, int] = {}
    members = {artifact: name for name, artifact in attachments.artifacts.items()}

    def kept(thing: Any) -> int:
        attachments.objects.append(thing)
        return len(attachments.objects) - 1

    def target(call: Call) -> Any:
        if call.is_op or isinstance(call.target, private.HigherOrderOperator):
            return convert(call.target)
        if call.glue and call.target in _BUILTINS.values():
            return {
                "builtin": next(name for name, known in _BUILTINS.items() if known is call.target)
            }
        return {"function": call.name, "object": kept(call.target)}

    def convert(x: Any) -> Any:
        match x:
            case None | bool() | int() | str():
                return x
            case float() | complex():
                return {"complex": repr(x)} if isinstance(x, complex) else {"float": repr(float(x))}
            case Value():
                return {"value": numbers.setdefault(x, len(numbers))}
            case Expr():
                return {"size": x.op, "args": list(map(convert, x.args))}
            case Record():
                return {"record": convert(x.fields), "object": kept(x.cls)}
            case list():
                return list(map(convert, x))
            case tuple():
                return {"tuple": list(map(convert, x))}
            case dict():
                return {"dict": [[convert(key), convert(item)] for key, item in x.items()]}
            case bytes():
                name = members.setdefault(x, f"regions/{len(members)}.mlirbc")
                attachments.artifacts[name] = x
                return {"artifact": name}
            case torch.Tensor():
                name = f"constant:{len(attachments.tensors)}"
                attachments.tensors[name] = x.detach().clone(memory_format=torch.contiguous_format)
                return {"tensor": name}
            case torch.device():
                return {"device": x.type}
        if isinstance(x, _ENUMS):
            return {"torch": str(x).removeprefix("torch.")}
        if isinstance(x, private.OpOverload):
            return {"op": x.name(), "schema": str(x._schema)}
        if isinstance(x, private.HigherOrderOperator):
            return {"higher_order": x.name(), "object": kept(x)}
        if type(x) in _TAGS:
            names = _RECORDS[_TAGS[type(x)]][1].split()
            fields = {n: target(x) if n == "target" else convert(getattr(x, n)) for n in names}
            return {_TAGS[type(x)]: fields} | (
                {"object": kept(x.cls)} if getattr(x, "cls", None) else {}
            )
        attachments.unsavable.append(repr(x))
        return {"unsavable": None, "object": kept(x)}

    encoded = convert(root)
    return {"root": encoded, "values": [convert(value.type) for value in numbers]}


class Decoder:
    """With `sizes`, symbolic sizes become numbers. `unbound` collects the targets not found."""

    def __init__(self, attachments: Attachments, sizes: Mapping[str, int] | None = None) -> None:
        self._attachments, self._sizes = attachments, sizes
        self._values: list[Value] = []
        self.unbound: dict[str, Unbound] = {}

    def decode(self, encoded: dict[str, Any]) -> Any:
        self._values = [Value(self._convert(type)) for type in encoded["values"]]
        _expect(all(isinstance(value.type, TensorType | None) for value in self._values), "a type")
        return self._convert(encoded["root"])

    def _convert(self, x: Any) -> Any:
        if isinstance(x, list):
            return list(map(self._convert, x))
        if not isinstance(x, dict):
            return x
        tag, content = next(iter(x.items()))
        objects = self._attachments.objects
        alive = objects[x["object"]] if objects and "object" in x else None
        if tag in _RECORDS:
            return self._record(tag, content, alive)
        readers: dict[str, Callable[[], Any]] = {
            "float": lambda: float(content),
            "complex": lambda: complex(content),
            "value": lambda: self._values[content],
            "size": lambda: self._size(x),
            "record": lambda: Record(alive or Fields, self._convert(content)),
            "tuple": lambda: tuple(self._convert(content)),
            "dict": lambda: dict(self._convert(content)),
            "artifact": lambda: self._attachments.artifacts[content],
            "tensor": lambda: self._attachments.tensors[content],
            "device": lambda: torch.device(content),
            "torch": lambda: _enum(content),
            "op": lambda: self._op(content, x["schema"]),
            "builtin": lambda: _BUILTINS[content],
            "higher_order": lambda: alive or self._higher_order_op(content),
            "function": lambda: alive or FUNCTIONS.get(content) or self._missing(content),
            "unsavable": lambda: objects[x["object"]],
        }
        return readers[tag]()

    def _record(self, tag: str, content: dict[str, Any], alive: Any) -> Any:
        cls, names = _RECORDS[tag]
        record = cls(**{name: self._convert(content[name]) for name in names.split()})
        match record:
            case Nesting():
                record.cls = alive
            case TensorType():
                sizes = record.shape + record.strides
                _expect(
                    all(
                        n is None or isinstance(n, Expr) or (type(n) is int and n >= 0)
                        for n in sizes
                    ),
                    "a size",
                )
                _expect(len(record.shape) == len(record.strides), "a stride for each size")
                return record.contiguous() if None in record.strides and record.plain else record
            case Symbol():
                _expect(record.part in ("size", "value"), "a size or a value")
            case Plan():
                _expect(record.portable and not record.symbols, "a portable plan")
            case Call(target=target) if isinstance(target, private.OpOverload):
                _expect(record.name == target._schema.name, "a call named after its op")
            case Island():
                record.borrows = record.borrows and all(c.is_op and c.is_aten for c in record.calls)
        return record

    def _size(self, x: dict[str, Any]) -> Any:
        def checked(part: Any) -> Any:
            if not isinstance(part, dict):
                _expect(isinstance(part, int), "a whole number")
                return part
            if "float" in part:
                _expect(math.isfinite(float(part["float"])), "a finite number")
                return float(part["float"])
            op, args = part["size"], part["args"]
            if op == "symbol":
                _expect(len(args) == 1 and re.fullmatch(r"s\d+", args[0], re.ASCII), "a symbol")
                return Expr(op, tuple(args))
            _expect(
                op in OPERATIONS and (op != "Pow" or args[1] in range(9)), "an operation on sizes"
            )
            return Expr(op, tuple(map(checked, args)))

        return checked(x) if self._sizes is None else evaluate(checked(x), self._sizes)

    def _missing(self, name: str, schema: str = "") -> Unbound:
        return self.unbound.setdefault(name, Unbound(name, schema))

    def _op(self, name: str, schema: str) -> Any:
        if _FORBIDDEN_OPS.match(name):
            raise FileError(f"The program calls {name}, which a saved program may not.")
        if not private._dispatch_has_kernel(name):
            return self._missing(name.partition(".")[0], schema)
        return private.lookup_op(name)

    def _higher_order_op(self, name: str) -> Any:
        known = name in _HIGHER_ORDER_OPS and getattr(torch.ops.higher_order, name, None)
        return known or self._missing(f"higher_order::{name}")


def _enum(name: str) -> Any:
    # Not getattr, which would import a submodule of that name.
    found = vars(torch).get(name)
    _expect(isinstance(found, _ENUMS), "a dtype, layout or memory format")
    return found


def _expect(holds: object, what: str) -> None:
    if not holds:
        raise ValueError(f"expected {what}")
