"""Keeps images channels-last from one convolution to the next.

Each image gets a twin in that layout, and the ops that do not care read and make twins. The
original becomes a copy of its twin, which survives only where a caller, a black box or a view
reads it. They therefore still see eager's strides.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from opaque_backend.graph.ir import Call, Graph, TensorType, Value, mapped

aten: Any = torch.ops.aten

_ORDER = (0, 2, 3, 1)
_INDIFFERENT = {
    f"aten::{name}"
    for name in (
        *("_native_batch_norm_legit_functional", "_native_batch_norm_legit_no_training"),
        *("native_batch_norm_backward", "native_group_norm", "_to_copy", "clone", "cat"),
        *("max_pool2d_with_indices", "max_pool2d_with_indices_backward", "avg_pool2d"),
        *("avg_pool2d_backward", "constant_pad_nd", "mean", "sum", "hardtanh", "hardswish"),
        *("hardsigmoid", "leaky_relu", "hardtanh_backward", "threshold_backward"),
    )
}


def _is_image(value: Value) -> bool:
    type = value.type
    return type is not None and type.plain and type.static and len(type.shape) == 4


def _twin_of(value: Value) -> Value:
    return Value(TensorType.dense(value.tensor.shape, value.tensor.dtype, _ORDER))


def channels_last(graph: Graph, kept: Collection[str]) -> Graph:
    twins = {v: v for v in graph.inputs if _is_image(v) and v.tensor.order == _ORDER}
    calls: list[Call] = []
    for call in graph.calls:
        convolves = call.placed and call.name.startswith("aten::convolution")
        if convolves and _is_image(call.args[0]):
            for image in call.args[: 1 if call.name == "aten::convolution" else 2]:
                if image not in twins:
                    twins[image] = _twin_of(image)
                    calls.append(call.derive(aten.clone.default, [image], twins[image]))
            # A weight's gradient follows the layout that ATen chose, whatever is declared here.
            images = [value for value in call.results[:1] if _is_image(value)]
            if call.name != "aten::convolution" and call.result[0] is None:
                images = []
        elif _is_indifferent(call, kept) and any(value in twins for value in call.operands):
            images = list(filter(_is_image, call.results))
        else:
            calls.append(call)
            continue
        made = {image: _twin_of(image) for image in images}
        twins |= made
        args, kwargs, result = mapped(
            (call.args, call.kwargs, call.result), lambda value: twins.get(value, value), Value
        )
        calls.append(dataclasses.replace(call, args=args, kwargs=kwargs, result=result))
        calls += [call.derive(aten.clone.default, [twin], image) for image, twin in made.items()]
    return graph.with_calls(calls)


def _is_indifferent(call: Call, kept: Collection[str]) -> bool:
    if not (call.is_aten and call.is_op) or call.name in kept or call.is_random or call.mutates:
        return False
    return call.name in _INDIFFERENT or torch.Tag.pointwise in call.target.tags


def save_images_channels_last(
    forward: fx.GraphModule, backward: fx.GraphModule, first: int
) -> None:
    """Changes the layout of the images that a convolutional forward graph saves for its backward.

    They are its outputs from `first` on, which no caller sees.
    """
    if not backward.graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        return
    output = forward.graph.output_node()
    results = list(output.args[0])  # type: ignore[arg-type]
    received = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    start = next(node for node in backward.graph.nodes if node.op != "placeholder")
    for at, saved in enumerate(results[first:], first):
        image = saved.meta.get("val") if isinstance(saved, fx.Node) else None
        if not isinstance(image, torch.Tensor) or image.dim() != 4 or saved.name not in received:
            continue
        static = all(isinstance(size, int) for size in image.shape)
        if (
            saved.op != "call_function"
            or image._is_view()
            or not (static and image.is_contiguous())
        ):
            continue
        placeholder = received[saved.name]
        with forward.graph.inserting_before(output), backward.graph.inserting_before(start):
            results[at] = forward.graph.call_function(aten.clone.default, (saved,))
            restored = backward.graph.call_function(aten.clone.default, (placeholder,))
        placeholder.replace_all_uses_with(restored, lambda user: user is not restored)  # noqa: B023
        restored.meta["val"] = image
        with image.fake_mode:  # type: ignore[attr-defined]
            twin = image.clone(memory_format=torch.channels_last)
        results[at].meta["val"] = placeholder.meta["val"] = twin
    output.args = (tuple(results),)
