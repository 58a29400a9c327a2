"""Keeps a large image resize whole, so that ATen can run it. Tracing dissolves it into gathers."""

import dataclasses
import math
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.ir import Call
from opaque_backend.graph.rules.windows import per_axis
from opaque_backend.graph.stand_ins import formatted_like

_MODES = {4: ("nearest", "bilinear", "bicubic"), 5: ("nearest", "trilinear")}
_MIN_ELEMENTS = 1 << 16


def _kernel(mode: str, size: list[int], suffix: str = "") -> Any:
    return getattr(torch.ops.aten, f"upsample_{mode}{len(size)}d{suffix}").default


def _settings(mode: str, align_corners: bool, scales: list[float] | None) -> list[Any]:
    return [*[align_corners] * (mode != "nearest"), *(scales or ())]


@torch.library.custom_op("opaque_backend::resize", mutates_args=())
def _resize(
    x: torch.Tensor, size: list[int], mode: str, align_corners: bool, scales: list[float] | None
) -> torch.Tensor:
    return _kernel(mode, size)(x, size, *_settings(mode, align_corners, scales))


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.shape, ctx.arguments = inputs[0].shape, inputs[1:]


def _gradient(
    grad: torch.Tensor,
    size: list[int],
    mode: str,
    align_corners: bool,
    scales: list[float] | None,
    shape: list[int],
) -> torch.Tensor:
    kernel = _kernel(mode, size, "_backward")
    return kernel(grad, size, shape, *_settings(mode, align_corners, scales))


# Torch's fakes of these kernels take no symbolic size.
_symbolic_gradient = torch.library.custom_op(
    "opaque_backend::resize_backward", _gradient, mutates_args=()
)


@_symbolic_gradient.register_fake
def _fake_gradient(grad: Any, size: Any, mode: str, *rest: Any) -> torch.Tensor:
    """Only some kernels keep channels last, which a small static example shows."""
    align_corners, _, shape = rest
    small = [2] * grad.dim()
    example = formatted_like(grad, grad.new_empty(small))
    answer = _gradient(example, small[2:], mode, align_corners, None, small)
    return formatted_like(answer, grad.new_empty(shape))


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    static = all(isinstance(n, int) for n in (*grad.shape, *ctx.shape))
    gradient = _gradient if static else _symbolic_gradient
    arguments = (*ctx.arguments, ctx.shape)
    return gradient(grad, *arguments), *[None] * 4


_resize.register_fake(_resize._init_fn)
_resize.register_autograd(_backward, setup_context=_remember)


def interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    settings = size, scale_factor, mode, align_corners, recompute_scale_factor, antialias
    dissolved = torch.nn.functional.interpolate(input, *settings)
    factors = scale_factor if isinstance(scale_factor, list | tuple) else [scale_factor or 1]
    if (
        mode not in _MODES.get(input.dim(), ())
        or recompute_scale_factor
        or antialias
        or input.dtype != dissolved.dtype
        or not input.is_floating_point()
        or not all(isinstance(n, int | float) for n in factors)
        or statically_known_true(math.prod(dissolved.shape) < _MIN_ELEMENTS)
    ):
        return dissolved
    size = list(dissolved.shape[2:])
    scales = None if scale_factor is None else list(map(float, per_axis(factors, len(size))))
    return _resize(input, size, mode, bool(align_corners), scales)


def is_wrapper(call: Call) -> bool:
    return call.name in (_resize._qualname, _symbolic_gradient._qualname)


def unwrapped(call: Call) -> Call:
    x, size, mode, align_corners, scales, *shape = call.args
    kernel = _kernel(mode, size, "_backward" if shape else "")
    args = (x, size, *shape, *_settings(mode, align_corners, scales))
    return dataclasses.replace(call, name=kernel._schema.name, target=kernel, args=args)
