"""The options of a compile, parsed once into a frozen record."""

import dataclasses
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import platformdirs

from opaque_backend import private
from opaque_backend.errors import OptionError

_CHOICES = {
    "lowerer": ("auto", "torch_xla", "jax"),
    "rng": ("torch", "xla"),
    "require_full_compilation": (False, True),
    "freeze": (False, True),
}


@dataclasses.dataclass(frozen=True)
class Options:
    lowerer: str = "auto"
    device: Any = "cpu"
    opaque_ops: frozenset[str] = frozenset()
    inline_ops: frozenset[str] = frozenset()
    require_full_compilation: bool = False
    rng: str = "torch"
    freeze: bool = False
    cache_dir: Path | None = dataclasses.field(
        default_factory=lambda: platformdirs.user_cache_path("opaque_backend")
    )
    dump_dir: Path | None = None

    @property
    def shares_memory(self) -> bool:
        """Whether programs run on the private CPU client, and so on torch's own memory."""
        return bool(self.device == "cpu")

    @property
    def prefers_faster_kernels(self) -> bool:
        """Whether an op that could be lowered may run in ATen instead."""
        return self.shares_memory and not self.require_full_compilation

    @classmethod
    def parse(cls, given: Mapping[str, Any] | None) -> "Options":
        given = dict(given or {})
        valid = [field.name for field in dataclasses.fields(cls)]
        for key, value in given.items():
            if key not in valid:
                raise OptionError(f"Unknown option {key!r}. Valid options: {', '.join(valid)}.")
            if key in _CHOICES and value not in _CHOICES[key]:
                raise OptionError(f"Option {key!r} must be one of {_CHOICES[key]}, not {value!r}.")
            if key in ("opaque_ops", "inline_ops"):
                given[key] = _op_names(value)
            elif key in ("cache_dir", "dump_dir"):
                given[key] = _folder(key, value)
        device = given.get("device", "cpu")
        if not isinstance(getattr(device, "platform", device), str):
            raise OptionError(
                f"Option 'device' must be a platform's name or a jax.Device, not {device!r}."
            )
        given.setdefault("rng", "torch" if device == "cpu" else "xla")
        options = cls(**given)
        if both := options.opaque_ops & options.inline_ops:
            raise OptionError(f"{', '.join(sorted(both))} is in both opaque_ops and inline_ops.")
        return options


def op_name(op: Any) -> str:
    """`"namespace::name"` for an op, its overload, its definition, or either spelling of it."""
    if isinstance(op, str):
        name = op.removeprefix("torch.ops.")
        namespace, _, rest = name.partition("::" if "::" in name else ".")
        if not rest:
            raise OptionError(f"An op's name looks like 'mylib::my_op', not {op!r}.")
        return f"{namespace}::{rest.partition('.')[0]}"
    if isinstance(op, private.OpOverload):
        return str(op._schema.name)
    if isinstance(op, private.OpOverloadPacket):
        return str(op._qualified_op_name)
    if isinstance(op, private.CustomOpDef):
        return str(op._qualname)
    if hasattr(op, "island_name"):
        return str(op.island_name)
    raise OptionError(
        f"Expected an op, such as torch.ops.aten.sin or 'mylib::my_op', but got {op!r}."
    )


def _op_names(ops: Any) -> frozenset[str]:
    alone = isinstance(ops, str | private.OpOverloadPacket) or not isinstance(ops, Iterable)
    return frozenset(op_name(op) for op in ([ops] if alone else ops) if op is not None)


def _folder(key: str, value: Any) -> Path | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise OptionError(f"Option {key!r} must be a path or None, not {value!r}.")
    return Path(value).expanduser().absolute()
