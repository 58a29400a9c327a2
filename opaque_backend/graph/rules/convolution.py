"""Convolution and its gradients, each in the form that suits its windows."""

import math
from collections.abc import Sequence
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true

from opaque_backend.graph.array import Array, Unlowerable
from opaque_backend.graph.rules.convolution_forms import Native, Product, Tiled, Unfolded
from opaque_backend.graph.rules.registry import aten, rule
from opaque_backend.graph.rules.windows import MAX_TAPS, Windows, per_axis

_OUTPUTS_PER_WINDOW = 2


def has_few_windows(count: Any, kernel_shape: Sequence[int], groups: int) -> bool:
    """Whether the windows are less to reorder than the kernel."""
    few = statically_known_true(_OUTPUTS_PER_WINDOW * count <= kernel_shape[0])
    return few and groups == 1 and math.prod(kernel_shape[2:]) <= MAX_TAPS


def is_tiled(kernel_shape: Sequence[int], strides: Any, dilation: Any, groups: int) -> bool:
    window = kernel_shape[2:]
    axes = zip(window, per_axis(strides, len(window)), per_axis(dilation, len(window)), strict=True)
    return groups == 1 and all(n == 1 or (n, gap) == (step, 1) for n, step, gap in axes)


def _form(
    shape: Sequence[Any], kernel: Array, groups: int, geometry: Any, counts: Sequence[Any] = ()
) -> Native | Product:
    """For a large image of `shape`. A small image that is given has `counts` pixels."""
    if not kernel.dtype.is_floating_point:
        raise Unlowerable("it convolves integers")
    strides, _, dilation = geometry
    windows = Windows(shape, kernel.ndim - 2, False, kernel.shape[2:], *geometry, counts=counts)
    few = has_few_windows(shape[0] * math.prod(windows.counts.values()), kernel.shape, groups)
    if is_tiled(kernel.shape, strides, dilation, groups):
        return Tiled(windows, kernel, shape, few)
    if few:
        return Unfolded(windows, kernel, shape)
    return Native(windows, kernel, groups, exact=bool(counts))


@rule(aten.convolution.default)
def convolution(
    x: Array,
    kernel: Array,
    bias: Array | None,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Array:
    geometry = strides, padding, dilation
    if transposed:
        given = (per_axis(v, x.ndim - 2) for v in (*geometry, output_padding))
        axes = list(zip(x.shape[2:], kernel.shape[2:], *given, strict=True))
        sizes = [
            (n - 1) * step + (k - 1) * gap + 1 - 2 * p + more for n, k, step, p, gap, more in axes
        ]
        shape = [x.shape[0], kernel.shape[1] * groups, *sizes]
        result = _form(shape, kernel, groups, geometry, x.shape[2:]).backward(x)
    else:
        result = _form(x.shape, kernel, groups, geometry).forward(x)
    if bias is not None:
        result = result + bias.widened().spread(result.shape, [1])
    return result.to(x.dtype)


@rule(aten.convolution_backward.default)
def convolution_backward(
    grad: Array,
    x: Array,
    kernel: Array,
    bias_sizes: Any,
    strides: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> tuple[Array | None, ...]:
    # A transposed convolution is the gradient of a plain one, with these two roles swapped.
    large, small = (grad, x) if transposed else (x, grad)
    plain = _form(large.shape, kernel, groups, (strides, padding, dilation), small.shape[2:])
    grads = (
        plain.forward(grad) if transposed else plain.backward(grad),
        plain.kernel_gradient(large, small),
        grad.widened().reduce("add", grad.others([1])),
    )
    return tuple(
        part.to(x.dtype) if want else None for part, want in zip(grads, wanted, strict=True)
    )
