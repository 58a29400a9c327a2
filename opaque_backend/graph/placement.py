"""Makes islands of the ops that ATen runs faster than XLA on a CPU.

The rules are fixed, from op, shape, dtype and CPU features. docs/performance.md has the reasons.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from opaque_backend.graph.batch_norm import with_exact_batch_norms
from opaque_backend.graph.channels_last import (
    TRAINING_NORMS,
    channels_last,
    is_channels_last,
    is_convolution,
    is_resize,
)
from opaque_backend.graph.convolutions import fuse_convolutions
from opaque_backend.graph.cost import multiplies_bfloat16, products, small_image
from opaque_backend.graph.ir import (
    Call,
    Graph,
    Value,
    leaves,
    mapped,
    without_dead_calls,
)
from opaque_backend.graph.normalise import TORCH_GENERATOR
from opaque_backend.graph.rules.convolution import has_few_windows, is_tiled
from opaque_backend.graph.rules.windows import MAX_TAPS
from opaque_backend.graph.short_runs import short_runs
from opaque_backend.options import Options

aten: Any = torch.ops.aten

FASTER_IN_ATEN = "faster in ATen"

# Below these, leaving XLA costs more than the faster kernel saves.
_MIN_CONVOLUTION_PRODUCTS = 1 << 18
_MIN_BFLOAT16_PRODUCTS = 1 << 22
_MIN_SORTED_ELEMENTS = 1 << 10
_MIN_GATHERED_ELEMENTS = 1 << 14
# What can be copied into XLA in the time that it saves on a convolution that suits it.
_BYTES_PER_CONVOLUTION, _BYTES_PER_PRODUCT = 200_000, 0.01
# XLA runs a smaller convolution in less time than ATen takes to start it.
_MIN_DETOUR_PRODUCTS = 1 << 21
# A depthwise kernel's gradient reads the image once for each.
_MAX_GRADIENT_TAPS = 9
# Up to this product of channels, depth and height, ATen keeps a single volume from oneDNN.
_MAX_SLOW_VOLUME = 20480
# ATen's attention works in blocks. XLA's builds every score, which above this leaves the cache.
_MAX_SCORE_BYTES = 1 << 23
_INFERENCE_NORM = "aten::_native_batch_norm_legit_no_training"
_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
# Beside convolutions that run in ATen, these would be trips back to XLA.
_WITH_CONVOLUTIONS = {
    *("aten::convolution", "aten::convolution_backward", *TRAINING_NORMS),
    *("aten::max_pool2d_with_indices", "aten::max_pool2d_with_indices_backward"),
}


def place(graph: Graph, options: Options, rebound: Collection[str]) -> Graph:
    """Ops in `rebound` are the user's to run, and stay as they are."""
    kept = {*rebound, *options.opaque_ops}
    if options.rng == "torch":
        eligible = _eligible(graph, kept)
        split = (_split_dropout(call) if call in eligible else [call] for call in graph.calls)
        graph = graph.with_calls([call for calls in split for call in calls])
    if not options.prefers_faster_kernels:
        return graph
    graph = _without_causal_masks(_with_kernels_placed(graph, kept, options.freeze))
    if not _convolves(_eligible(graph, kept)):
        return graph
    # Unless what it saves is channels-last too, training would convert every activation twice.
    ends = leaves([graph.inputs, graph.outputs], Value)
    trains = any(call.name in TRAINING_NORMS for call in graph.calls)
    if not trains or any(map(is_channels_last, ends)):
        graph = without_dead_calls(channels_last(graph, kept)[0])
    if not _convolves(call for call in graph.calls if call.placed):
        return graph
    graph = with_exact_batch_norms(fuse_convolutions(graph, kept, prepack=options.freeze))
    free = {call for call in _eligible(graph, kept) if call.is_pure and not call.placed}
    # On channels-last images, ATen's kernel for that op loses several digits.
    inexact = {call for call in free if call.name == "aten::native_group_norm"}
    return _placed(graph, set(short_runs(graph, free, inexact)))


def _eligible(graph: Graph, kept: Collection[str]) -> set[Call]:
    return {
        call
        for call in graph.calls
        if call.is_op and call.name not in kept
        if all(value.type and value.type.static for value in call.operands + call.results)
    }


def _convolves(calls: Iterable[Call]) -> bool:
    return any(map(is_convolution, calls))


def _placed(graph: Graph, chosen: set[Call]) -> Graph:
    return graph.with_calls(
        [dataclasses.replace(c, placed=FASTER_IN_ATEN) if c in chosen else c for c in graph.calls]
    )


def _with_kernels_placed(graph: Graph, kept: Collection[str], frozen: bool) -> Graph:
    eligible = _eligible(graph, kept)
    chosen = set(filter(_faster_in_aten, eligible))
    if frozen and _is_mostly_normalised(eligible, [_INFERENCE_NORM]):
        # With the norms folded in and the kernels packed, a call repacks nothing.
        tiny = {c for c in eligible if is_convolution(c) and not _is_worth_starting(c)}
        chosen |= {call for call in eligible - tiny if call.name in _WITH_CONVOLUTIONS}
    elif _convolves(chosen) and _is_mostly_for_aten(eligible, chosen):
        small = set(filter(_is_small, filter(is_convolution, eligible)))
        chosen |= {call for call in eligible - small if call.name in _WITH_CONVOLUTIONS}
    return _placed(graph, chosen)


def _is_worth_starting(convolution: Call) -> bool:
    return products(convolution) >= _MIN_CONVOLUTION_PRODUCTS


def _is_small(convolution: Call) -> bool:
    return products(convolution) < _MIN_DETOUR_PRODUCTS or _is_mostly_kernel(convolution)


def _is_mostly_kernel(convolution: Call) -> bool:
    """Then oneDNN spends longer repacking the kernel than convolving. XLA reads it as it lies."""
    (batch, _, *image), given = small_image(convolution), convolution.named_args()
    # The margin is for oneDNN, which reorders faster than XLA's own convolution.
    windows = 2 * batch * math.prod(image)
    return has_few_windows(windows, given["weight"].tensor.shape, given["groups"])


def _is_mostly_for_aten(calls: set[Call], chosen: set[Call]) -> bool:
    """Whether the convolutions that suit XLA would be mere detours from the others."""
    convolutions = set(filter(is_convolution, calls))
    copied = sum(call.results[0].tensor.nbytes for call in convolutions & chosen)
    saved = sum(
        _BYTES_PER_CONVOLUTION + products(c) * _BYTES_PER_PRODUCT for c in convolutions - chosen
    )
    return _is_mostly_normalised(calls, TRAINING_NORMS) or copied > saved


def _is_mostly_normalised(calls: set[Call], norms: Collection[str]) -> bool:
    return 2 * sum(call.name in norms for call in calls) >= sum(map(is_convolution, calls))


def _without_causal_masks(graph: Graph) -> Graph:
    """Told that attention is causal, ATen's kernel skips half of its work."""
    is_causal, calls = functools.cache(functools.partial(_is_causal_mask, graph)), []
    for call in graph.calls:
        mask = call.kwargs.get("attn_mask") if call.placed and call.name == _ATTENTION else None
        if mask and is_causal(mask):
            args, kwargs = (*call.args[:3], 0.0, True), call.kwargs | {"attn_mask": None}
            call = dataclasses.replace(call, args=args, kwargs=kwargs)
        calls.append(call)
    return without_dead_calls(graph.with_calls(calls))


def _is_causal_mask(graph: Graph, mask: Value) -> bool:
    """Whether the mask depends on no input, and hides exactly the later keys."""
    values, calls = {mask}, []
    for call in reversed(graph.calls):
        if values.intersection(call.results):
            if not (call.is_op and call.is_pure):
                return False
            values.update(call.operands)
            calls.append(call)
    if values.intersection(graph.inputs) or 1 in mask.tensor.shape[-2:]:
        return False
    known = dict(graph.constants)
    for call in reversed(calls):
        args, kwargs = mapped((call.args, call.kwargs), known.__getitem__, Value)
        known.update(zip(leaves(call.result), leaves(call.target(*args, **kwargs)), strict=True))
    causal = known[mask].new_full(mask.tensor.shape[-2:], -math.inf).triu_(1)
    return bool((known[mask] == causal).all())


def _faster_in_aten(call: Call) -> bool:
    def shape(name: str) -> tuple[int, ...]:
        return call.named_args()[name].tensor.shape

    match call.name.removeprefix("aten::"):
        case "convolution" | "convolution_backward":
            return _is_worth_starting(call) and not _suits_xla(call)
        case (
            "_scaled_dot_product_flash_attention_for_cpu"
            | "_scaled_dot_product_flash_attention_for_cpu_backward"
        ):
            return bool(4 * math.prod(shape("query")[:-1]) * shape("key")[-2] > _MAX_SCORE_BYTES)
        case "mm" | "addmm" | "bmm" | "baddbmm":
            type = call.result.tensor
            large = products(call) >= _MIN_BFLOAT16_PRODUCTS and type.shape[-2] > 1
            return large and type.dtype == torch.bfloat16 and multiplies_bfloat16()
        case "sort":
            return bool(math.prod(shape("self")) >= _MIN_SORTED_ELEMENTS)
        case "grid_sampler_2d":
            return math.prod(call.result.tensor.shape) >= _MIN_GATHERED_ELEMENTS
        case "_adaptive_avg_pool2d":
            sizes = zip(shape("self"), call.result.tensor.shape, strict=True)
            uneven = any(count and size % count for size, count in sizes)
            return uneven and math.prod(shape("self")) >= _MIN_GATHERED_ELEMENTS
        case "topk":
            # It also breaks ties as eager does.
            return True
    return is_resize(call)


def _suits_xla(convolution: Call) -> bool:
    given, forward = convolution.named_args(), isinstance(convolution.result, Value)
    kernel, groups = given["weight"].tensor.shape, given["groups"]
    if kernel[:2] == (groups, 1) and groups > 1:
        return math.prod(kernel[2:]) <= (MAX_TAPS if forward else _MAX_GRADIENT_TAPS)
    if len(kernel) == 3 or _is_mostly_kernel(convolution):
        return True
    batch, *volume, _ = given["input"].tensor.shape
    if not forward and len(kernel) == 5 and batch == 1 and math.prod(volume) <= _MAX_SLOW_VOLUME:
        return True
    return is_tiled(kernel, given["stride"], given["dilation"], groups)


def _dropout_mask(shape: Any, strides: Any, keep: float) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(keep)


def _split_dropout(call: Call) -> Iterator[Call]:
    """Only the mask needs torch's generator. It reads no data, so it waits for none."""
    if call.target is not aten.native_dropout.default:
        yield call
        return
    (x, probability, train), (result, mask) = call.args, call.result
    if train is False or not 0 < probability < 1 or 0 in x.tensor.shape or not x.tensor.order:
        yield call
        return
    mask = mask or Value(dataclasses.replace(x.tensor, dtype=torch.bool))
    drawn = (x.tensor.shape, x.tensor.strides, 1 - probability)
    yield dataclasses.replace(
        call, target=_dropout_mask, args=drawn, result=mask, placed=TORCH_GENERATOR, effectful=True
    )
    masked = Value(result.tensor)
    yield call.derive(aten.mul.Tensor, (x, mask), masked)
    yield call.derive(aten.mul.Tensor, (masked, 1 / (1 - probability)), result)
