"""Keeps images channels-last from one convolution to the next.

Each image gets a twin in that layout, and the ops that do not care read and make twins. The
original becomes a copy of its twin, which survives only where a caller, a black box or a view
reads it. They therefore still see eager's strides.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from opaque_backend.graph.ir import Call, Graph, TensorType, Value, mapped, view_roots
from opaque_backend.graph.mutating import SCRATCH_COPY

aten: Any = torch.ops.aten

FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
TRAINING_NORMS = ("aten::_native_batch_norm_legit_functional", "aten::native_batch_norm_backward")
_ALIASES = (aten.alias.default, aten.detach.default)
# These and their gradients. Not every torch tags the activations as pointwise.
_LAYERS = [
    *("celu", "elu", "gelu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu", "mish", "silu"),
    *("softplus", "threshold", "_prelu_kernel", "max_pool2d_with_indices", "avg_pool2d"),
    *(f"{kind}_pad{axes}d" for kind in ("reflection", "replication") for axes in (1, 2, 3)),
]
_INDIFFERENT = {*TRAINING_NORMS} | {
    f"aten::{name}"
    for name in (
        *("_native_batch_norm_legit_no_training", "_to_copy", "cat", "empty_like", "fill"),
        *("native_group_norm", "constant_pad_nd", "mean", "sum"),
        *("pixel_shuffle", "pixel_unshuffle"),
        *(layer + suffix for layer in _LAYERS for suffix in ("", "_backward")),
    )
}
# With fewer, ATen resizes a channels-first image about twice as fast.
_MIN_RESIZED_CHANNELS, _MIN_BICUBIC_CHANNELS = 4, 16


def _is_image(value: Value) -> bool:
    type = value.type
    return type is not None and type.plain and type.static and 3 <= len(type.shape) <= 5


def is_convolution(call: Call) -> bool:
    return call.name in ("aten::convolution", "aten::convolution_backward")


def is_resize(call: Call) -> bool:
    return call.name.startswith("aten::upsample_")


def twin_type(type: TensorType) -> TensorType:
    return TensorType.dense(type.shape, type.dtype, (0, *range(2, len(type.shape)), 1))


def is_channels_last(value: Value) -> bool:
    return _is_image(value) and value.tensor.strides == twin_type(value.tensor).strides


def copy_into(result: Value, source: Value, origin: Call | None = None) -> Call:
    rank = len(result.tensor.shape)
    last = FORMATS.get(rank, torch.preserve_format)
    layout = last if is_channels_last(result) else torch.contiguous_format
    label = (origin.source, origin.module) if origin else ("", "")
    kwargs = {"memory_format": layout}
    return Call("aten::clone", aten.clone.default, (source,), kwargs, result, *label)


def channels_last(graph: Graph, kept: Collection[str]) -> tuple[Graph, dict[Value, Value]]:
    """The new graph, and the twin of each image that has one."""
    twins = {value: value for value in filter(is_channels_last, graph.inputs)}
    # Twins that nothing outside has seen, so that one copy of each can be the twin itself.
    private: set[Value] = set()
    renamed: dict[Value, Value] = {}
    calls: list[Call] = []
    # A clone can share its source's twin, unless a black box may write to that source.
    writes = any(call.name == SCRATCH_COPY for call in graph.calls)
    aliases = _ALIASES if writes else (*_ALIASES, aten.clone.default)

    def twin_or_itself(value: Value) -> Value:
        return twins.get(value, value)

    def make_twin(image: Value, source: Value, reader: Call) -> None:
        twins[image] = Value(twin_type(image.tensor))
        calls.append(copy_into(twins[image], source, reader))

    for call in graph.calls:
        convolves = is_convolution(call) and call.name not in kept
        if convolves and _is_image(call.args[0]):
            for image in call.args[: 1 if call.name == "aten::convolution" else 2]:
                if image not in twins and not is_channels_last(image):
                    make_twin(image, image, call)
            first = call.result if call.name == "aten::convolution" else call.result[0]
            images = [first] if first else []
        elif call.target in aliases and call.name not in kept and call.args[0] in twins:
            twin = twins[call.result] = twins[call.args[0]]
            if not call.is_view and is_channels_last(call.result) and twin in private:
                private.remove(twin)
                renamed[call.result] = twin
            calls.append(call if call.is_view else copy_into(call.result, twin, call))
            continue
        elif _slices(call, kept) and call.args[0] in twins:
            twin = twins[call.args[0]]
            part = Value(dataclasses.replace(twin.tensor, shape=call.result.tensor.shape))
            calls += [call, dataclasses.replace(call, args=(twin, *call.args[1:]), result=part)]
            twins[call.result] = part
            continue
        elif _is_indifferent(call, kept) and any(value in twins for value in call.operands):
            if is_resize(call) and not is_channels_last(sliced := twins[call.args[0]]):
                # ATen's kernel would take an image with gaps for a channels-first one.
                make_twin(call.args[0], sliced, call)
            images = list(filter(_is_image, call.results))
            # ATen takes ten times as long over mixed layouts as over a copy.
            for image in call.operands:
                if image not in twins and _is_whole_channels_first(image, images):
                    make_twin(image, image, call)
        else:
            calls.append(call)
            continue
        made = {x: Value(twin_type(x.tensor)) for x in images if not is_channels_last(x)}
        twins.update(dict(zip(images, images, strict=True)) | made)
        private.update(made.values())
        args, kwargs, result = mapped((call.args, call.kwargs, call.result), twin_or_itself, Value)
        calls.append(dataclasses.replace(call, args=args, kwargs=kwargs, result=result))
        calls += [copy_into(image, twin, call) for image, twin in made.items()]
    viewed = set(view_roots(calls).values())
    outputs = mapped(graph.outputs, lambda x: x if x in viewed else renamed.get(x, x), Value)
    return dataclasses.replace(graph, calls=calls, outputs=outputs), twins


def _is_whole_channels_first(operand: Value, results: list[Value]) -> bool:
    whole = _is_image(operand) and any(x.tensor.shape == operand.tensor.shape for x in results)
    return whole and operand.tensor == operand.tensor.contiguous() and not is_channels_last(operand)


def _slices(call: Call, kept: Collection[str]) -> bool:
    if call.target is not aten.slice.Tensor or call.name in kept or not _is_image(call.result):
        return False
    return bool(call.named_args()["step"] == 1)


def _is_indifferent(call: Call, kept: Collection[str]) -> bool:
    if not (call.is_aten and call.is_op) or call.name in kept or call.is_random or call.mutates:
        return False
    if is_resize(call):
        least = _MIN_BICUBIC_CHANNELS if "bicubic" in call.name else _MIN_RESIZED_CHANNELS
        return _is_image(call.result) and call.result.tensor.shape[1] >= least
    return call.name in _INDIFFERENT or torch.Tag.pointwise in call.target.tags
