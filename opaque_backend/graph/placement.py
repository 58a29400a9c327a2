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
from opaque_backend.graph.ir import Call, Graph, Value, without_dead_calls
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


def place(graph: Graph, options: Options, rebound: Collection[str]) -> Graph:
    """Ops in `rebound` are the user's to run, and stay as they are."""
    kept = {*rebound, *options.opaque_ops}
    calls = []
    for call in graph.calls:
        static = all(value.type and value.type.static for value in call.operands + call.results)
        if call.name in kept or not (call.is_op and static):
            calls.append(call)
        elif call.target is aten.native_dropout.default and options.rng == "torch":
            calls += _split_dropout(call)
        elif not options.require_full_compilation and _faster_in_aten(call):
            calls.append(dataclasses.replace(call, placed=FASTER_IN_ATEN))
        else:
            calls.append(call)
    graph = graph.with_calls(calls)
    if any(call.placed and call.name.startswith("aten::convolution") for call in calls):
        graph = without_dead_calls(channels_last(graph, kept))
        graph = fuse_convolutions(graph, kept, prepack=options.freeze)
    return graph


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
