"""Joins a convolution with the batch norm, addition and activation that follow it, as one island.

A chain of such islands never returns to XLA, so it copies nothing and keeps to one thread pool.
"""

import collections
import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from opaque_backend.graph.channels_last import FORMATS
from opaque_backend.graph.ir import Call, Graph, Value, leaves
from opaque_backend.graph.rules.windows import per_axis

aten: Any = torch.ops.aten
mkldnn: Any = torch.ops.mkldnn

_ACTIVATIONS = {aten.silu.default: "swish", aten.sigmoid.default: "sigmoid"}
_CLAMPS = {aten.relu.default: (0, None), aten.hardtanh.default: (-1, 1)}


def _folded(weight: Any, bias: Any, *norm: Any) -> tuple[Any, Any]:
    """The kernel must be copied into channels-last anyway, so scaling it costs little."""
    gain, shift, mean, variance, eps = norm
    scale = (variance + eps).rsqrt_()
    scale = scale if gain is None else scale.mul_(gain)
    offset = (mean.neg() if bias is None else bias - mean).mul_(scale)
    scaled = weight.clone(memory_format=FORMATS[weight.dim()])
    scaled.mul_(scale.view(-1, *[1] * (weight.dim() - 1)))
    return scaled, offset if shift is None else offset.add_(shift)


def _packed(weight: Any, geometry: Any, input_shape: Any) -> Any:
    return mkldnn._reorder_convolution_weight(weight, *geometry, input_shape)


def _convolution(
    x: Any, weight: Any, bias: Any, geometry: Any, added: Any, activation: str, clamp: Any
) -> Any:
    convolve = mkldnn._convolution_pointwise
    if added is None:
        result = convolve.default(x, weight, bias, *geometry, activation, [], "")
    else:
        result = convolve.binary(x, added, weight, bias, *geometry, "add", None, None, [], None)
    # oneDNN's own clamps turn NaN into a number.
    return result if clamp is None else result.clamp_(*clamp)


def fuse_convolutions(graph: Graph, kept: Collection[str], prepack: bool) -> Graph:
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return graph
    readers: dict[Value, list[Call | None]] = collections.defaultdict(list)
    for call in graph.calls:
        for value in call.operands:
            readers[value].append(call)
    for value in leaves(graph.outputs, Value):
        readers[value].append(None)
    replacements: dict[Call, list[Call]] = {}

    def follower(value: Value, *targets: Any) -> Call | None:
        """The only reader of `value`, if it is one of `targets` and makes nothing else."""
        (call, *others) = readers[value] or [None]
        if others or call is None or call in replacements or call.name in kept:
            return None
        fits = call.target in targets and call.results[0].type == value.type
        return call if fits and not any(readers[extra] for extra in call.results[1:]) else None

    for call in filter(_is_fusible, graph.calls):
        x, weight, bias, strides, padding, dilation, _, _, groups = call.args
        geometry = [
            *(list(per_axis(v, len(x.tensor.shape) - 2)) for v in (padding, strides, dilation)),
            groups,
        ]
        chain, preparation, added, clamp = [call], [], None, None
        if norm := follower(call.result, aten._native_batch_norm_legit_no_training.default):
            statistics = (*norm.args[1:5], norm.args[6])
            given, (weight, bias) = (weight, bias), (Value(), Value())
            preparation.append(_glue(_folded, (*given, *statistics), (weight, bias)))
            chain.append(norm)
        if prepack:
            preparation.append(_glue(_packed, (weight, geometry, list(x.tensor.shape)), Value()))
            weight = preparation[-1].result
        total = follower(chain[-1].results[0], aten.add.Tensor)
        if (
            total
            and not total.kwargs
            and [v.type for v in total.operands] == [total.result.type] * 2
        ):
            (added,) = set(total.operands) - {chain[-1].results[0]}
            chain.append(total)
        activation = "none"
        if not added and (smooth := follower(chain[-1].results[0], *_ACTIVATIONS)):
            activation = _ACTIVATIONS[smooth.target]
            chain.append(smooth)
        elif bounded := follower(chain[-1].results[0], *_CLAMPS):
            clamp = (*bounded.args[1:], *_CLAMPS[bounded.target][len(bounded.args) - 1 :])
            chain.append(bounded)
        args, result = (x, weight, bias, geometry, added, activation, clamp), chain[-1].results[0]
        replacements |= {part: [] for part in chain}
        fused = dataclasses.replace(call, target=_convolution, args=args, result=result)
        replacements[chain[-1]] = [*preparation, fused]
    return graph.with_calls([new for call in graph.calls for new in replacements.get(call, [call])])


def _is_fusible(call: Call) -> bool:
    if call.target is not aten.convolution.default or not call.placed or call.args[6]:
        return False
    return len(call.result.tensor.shape) in FORMATS and call.result.tensor.dtype == torch.float32


def _glue(function: Any, args: tuple[Any, ...], result: Any) -> Call:
    return Call("aten::convolution", function, args, {}, result, glue=True)
