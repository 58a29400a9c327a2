"""The `_foreach_` ops of optimisers, as the plain op on each tensor."""

import functools
from typing import Any

import torch

from opaque_backend.graph.array import Array
from opaque_backend.graph.rules.registry import aten, rule, through_torch

_SAME_NAME = (
    *("abs", "add", "clamp_max", "clamp_min", "div", "exp", "lerp", "log", "mul", "neg", "pow"),
    *("reciprocal", "rsqrt", "sigmoid", "sign", "sqrt", "sub", "tanh"),
)
_PLAIN: dict[str, Any] = {name: getattr(torch, name) for name in _SAME_NAME} | {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": torch.linalg.vector_norm,
    "zero": torch.zeros_like,
}


def _each(plain: Any, *args: Any, **kwargs: Any) -> list[Array]:
    count = next(len(arg) for arg in args if isinstance(arg, list))
    rows = ([arg[at] if isinstance(arg, list) else arg for arg in args] for at in range(count))
    return [through_torch(plain, *row, **kwargs) for row in rows]


for _name, _plain in _PLAIN.items():
    rule(getattr(aten, f"_foreach_{_name}"))(functools.partial(_each, _plain))
