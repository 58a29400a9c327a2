"""Makes islands of the ops that ATen runs faster than XLA on a CPU.

The rules are fixed, from op, shape, dtype and CPU features. docs/performance.md has the reasons.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Iterator
from typing import Any

import torch

from opaque_backend.graph.channels_last import channels_last
from opaque_backend.graph.convolutions import fuse_convolutions
from opaque_backend.graph.ir import Call, Graph, Value, leaves, mapped, without_dead_calls
from opaque_backend.graph.normalise import TORCH_GENERATOR
from opaque_backend.options import Options

aten: Any = torch.ops.aten

FASTER_IN_ATEN = "faster in ATen"

# Below these, leaving XLA costs more than the faster kernel saves.
_MIN_CONVOLUTION_PRODUCTS = 1 << 18
_MIN_BFLOAT16_PRODUCTS = 1 << 22
_MIN_SORTED_ELEMENTS = 1 << 10
# ATen's attention works in blocks. XLA's builds every score, which above this leaves the cache.
_MAX_SCORE_BYTES = 1 << 23
_ATTENTION = "aten::_scaled_dot_product_flash_attention_for_cpu"
# Between convolutions that run in ATen, these would be short trips back to XLA.
_TRAINING_NORMS = ("aten::_native_batch_norm_legit_functional", "aten::native_batch_norm_backward")
_WITH_CONVOLUTIONS = {
    *("aten::convolution", "aten::convolution_backward"),
    *("aten::max_pool2d_with_indices", "aten::max_pool2d_with_indices_backward"),
}


def place(graph: Graph, options: Options, rebound: Collection[str]) -> Graph:
    """Ops in `rebound` are the user's to run, and stay as they are."""
    kept = {*rebound, *options.opaque_ops}
    eligible = {
        call
        for call in graph.calls
        if call.is_op and call.name not in kept
        if all(value.type and value.type.static for value in call.operands + call.results)
    }
    placed = set() if options.require_full_compilation else set(filter(_faster_in_aten, eligible))
    convolutional = any(call.name.startswith("aten::convolution") for call in placed)
    if convolutional:
        placed |= {call for call in eligible if call.name in _WITH_CONVOLUTIONS}
    trains_batch_norm = convolutional and any(c.name in _TRAINING_NORMS for c in eligible)
    if trains_batch_norm:
        placed |= set(filter(_is_cheap_on_images, eligible))
    is_causal = functools.cache(functools.partial(_is_causal_mask, graph))
    calls: list[Call] = []
    for call in graph.calls:
        if (
            call in eligible
            and call.target is aten.native_dropout.default
            and options.rng == "torch"
        ):
            calls += _split_dropout(call)
        elif call not in placed:
            calls.append(call)
        elif (
            call.name == _ATTENTION
            and call.kwargs.get("attn_mask")
            and is_causal(call.kwargs["attn_mask"])
        ):
            # Told that it is causal, the kernel skips half of its work.
            args, kwargs = (*call.args[:3], 0.0, True), call.kwargs | {"attn_mask": None}
            calls.append(dataclasses.replace(call, args=args, kwargs=kwargs, placed=FASTER_IN_ATEN))
        else:
            calls.append(dataclasses.replace(call, placed=FASTER_IN_ATEN))
    graph = without_dead_calls(graph.with_calls(calls))
    if convolutional and not trains_batch_norm:
        graph = without_dead_calls(channels_last(graph, kept))
        graph = fuse_convolutions(graph, kept, prepack=options.freeze)
    return graph


def _is_cheap_on_images(call: Call) -> bool:
    cheap = call.name in _TRAINING_NORMS or (
        call.is_pure and torch.Tag.pointwise in call.target.tags
    )
    return cheap and any(len(value.tensor.shape) == 4 for value in call.operands)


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
            result = call.result if isinstance(call.result, Value) else call.args[0]
            products = math.prod(result.tensor.shape + shape("weight")[1:])
            return bool(products >= _MIN_CONVOLUTION_PRODUCTS)
        case (
            "_scaled_dot_product_flash_attention_for_cpu"
            | "_scaled_dot_product_flash_attention_for_cpu_backward"
        ):
            return bool(4 * math.prod(shape("query")[:-1]) * shape("key")[-2] > _MAX_SCORE_BYTES)
        case "mm" | "addmm" | "bmm" | "baddbmm":
            result, inner = call.result.tensor, call.args[-1].tensor.shape[-2]
            large = math.prod(result.shape) * inner >= _MIN_BFLOAT16_PRODUCTS
            return large and result.dtype == torch.bfloat16 and _multiplies_bfloat16()
        case "sort":
            return bool(math.prod(shape("self")) >= _MIN_SORTED_ELEMENTS)
        case "topk":
            # It also breaks ties as eager does.
            return True
    return False


@functools.cache
def _multiplies_bfloat16() -> bool:
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _dropout_mask(shape: Any, strides: Any, keep: float) -> torch.Tensor:
    return torch.empty_strided(shape, strides, dtype=torch.bool, device="cpu").bernoulli_(keep)


def _split_dropout(call: Call) -> Iterator[Call]:
    """Only the mask needs torch's generator. It reads no data, so it waits for none."""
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
