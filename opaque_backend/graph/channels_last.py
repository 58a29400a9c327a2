"""Keeps images channels-last from one convolution to the next.

Each image gets a twin in that layout, and the ops that do not care read and make twins. The
original becomes a copy of its twin, which survives only where a caller, a black box or a view
reads it. They therefore still see eager's strides.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from opaque_backend.graph.ir import Call, Graph, TensorType, Value, mapped

aten: Any = torch.ops.aten

_ORDER = (0, 2, 3, 1)
_ALIASES = (aten.alias.default, aten.detach.default)
_INDIFFERENT = {
    f"aten::{name}"
    for name in (
        "_native_batch_norm_legit_no_training",
        *("native_group_norm", "_to_copy", "clone", "cat"),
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

    def twin_or_itself(value: Value) -> Value:
        return twins.get(value, value)

    for call in graph.calls:
        convolves = call.placed and call.name.startswith("aten::convolution")
        if convolves and _is_image(call.args[0]):
            for image in call.args[: 1 if call.name == "aten::convolution" else 2]:
                if image not in twins:
                    twins[image] = _twin_of(image)
                    calls.append(call.derive(aten.clone.default, [image], twins[image]))
            first = call.result if call.name == "aten::convolution" else call.result[0]
            images = [first] if first else []
        elif call.target in _ALIASES and call.args[0] in twins:
            twins[call.result] = twins[call.args[0]]
            calls.append(call)
            continue
        elif _is_indifferent(call, kept) and any(value in twins for value in call.operands):
            images = list(filter(_is_image, call.results))
        else:
            calls.append(call)
            continue
        made = {image: _twin_of(image) for image in images}
        twins.update(made)
        args, kwargs, result = mapped((call.args, call.kwargs, call.result), twin_or_itself, Value)
        calls.append(dataclasses.replace(call, args=args, kwargs=kwargs, result=result))
        calls += [call.derive(aten.clone.default, [twin], image) for image, twin in made.items()]
    return graph.with_calls(calls)


def _is_indifferent(call: Call, kept: Collection[str]) -> bool:
    if not (call.is_aten and call.is_op) or call.name in kept or call.is_random or call.mutates:
        return False
    return call.name in _INDIFFERENT or torch.Tag.pointwise in call.target.tags
