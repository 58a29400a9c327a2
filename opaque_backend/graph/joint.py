"""Decides what a forward graph saves, before the joint graph is split in two."""

import math
import operator
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

aten: Any = torch.ops.aten

# From `ones` to `grad * (sigmoid * (x * (ones - sigmoid) + 1))`.
_SILU_BACKWARD = [
    *(aten.fill.Scalar, aten.sub.Tensor, aten.mul.Tensor),
    *(aten.add.Scalar, aten.mul.Tensor, aten.mul.Tensor),
]
# Their gradients go to the elements that equal the result.
_SELECTING = (
    *(aten.amax.default, aten.amin.default, aten.aminmax.default, aten.max.default),
    *(aten.min.default, aten.median.default, aten.nanmedian.default),
)
_SCATTERING = (aten.scatter_reduce.two, aten.index_reduce.default, aten.segment_reduce.default)


def save_selected_operands(joint: fx.GraphModule) -> None:
    """Computed again, an operand can round differently, and then no element gets the gradient."""
    for node in filter(_selects, joint.graph.nodes):
        for operand in map(_viewed, node.all_input_nodes):
            # Where the user asked for checkpointing, the result is computed again too.
            operand.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)


def _viewed(node: Any) -> fx.Node:
    """What it is a view of. The partition would take any view again."""
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = node.args[0]
    return node


def _selects(node: fx.Node) -> bool:
    if node.target in _SCATTERING:
        return any(arg in ("amax", "amin", "max", "min") for arg in node.args)
    if node.target is aten.linalg_vector_norm.default:
        return node.args[1:2] in [(math.inf,), (-math.inf,)]
    return node.target in _SELECTING


def restore_silu_backward(joint: fx.GraphModule) -> None:
    """In pieces, its slope would be computed and saved by the forward graph."""
    for ones in joint.graph.find_nodes(op="call_function", target=_SILU_BACKWARD[0]):
        chain: list[Any] = [ones]
        while len(chain) < len(_SILU_BACKWARD) and len(chain[-1].users) == 1:
            chain += chain[-1].users
        if [node.target for node in chain] != _SILU_BACKWARD:
            continue
        _, rest, scaled, shifted, slope, result = chain
        grad, x, sigmoid = result.args[0], scaled.args[0], slope.args[0]
        found = ones.args[1], rest.args, shifted.args[1], sigmoid.target, sigmoid.args
        if found == (1, (ones, sigmoid), 1, aten.sigmoid.default, (x,)):
            result.target, result.args = aten.silu_backward.default, (grad, x)
