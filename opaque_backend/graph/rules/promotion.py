"""Rounds both operands to their common 16-bit dtype first, as ATen does for these ops.

Torch's references go straight to float32, where no bfloat16 equals 0.1 or -1e9.
"""

import functools
from typing import Any

import torch

from opaque_backend.graph.array import HALF_DTYPES, Array
from opaque_backend.graph.core import COMPARISONS
from opaque_backend.graph.rules.registry import apply, aten, is_decomposing, rule, through_torch

_NAMES = ("rsub", "fmod", "remainder", *COMPARISONS)
_OPS = [
    *(aten.add.Tensor, aten.sub.Tensor, aten.remainder.Scalar_Tensor),
    *(aten.pow.Tensor_Tensor, aten.pow.Tensor_Scalar, aten.pow.Scalar),
    *(getattr(getattr(aten, name), kind) for name in _NAMES for kind in ("Tensor", "Scalar")),
]


def _rounded(operand: Any, dtype: torch.dtype) -> Any:
    """The operand itself, if rounding leaves it alone."""
    if isinstance(operand, Array):
        return operand.to(dtype)
    if not isinstance(operand, int | float):
        return operand
    number = torch.tensor(operand, dtype=torch.float64, device="cpu").to(dtype).item()
    return number if abs(number - operand) > 0 else operand


def _in_common_dtype(op: Any, a: Any, b: Any, *rest: Any, **kwargs: Any) -> Any:
    # Other kernels, such as that of `threshold`, keep their numbers in float32.
    if is_decomposing() or not any(getattr(x, "dtype", None) in HALF_DTYPES for x in (a, b)):
        return NotImplemented
    dtype = through_torch(torch.result_type, a, b)
    left, right = (_rounded(x, dtype) if dtype in HALF_DTYPES else x for x in (a, b))
    return NotImplemented if left is a and right is b else apply(op, left, right, *rest, **kwargs)


for _op in _OPS:
    rule(_op)(functools.partial(_in_common_dtype, _op))
