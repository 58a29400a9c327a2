"""Restores what tracing takes apart in a joint graph, before that is split in two."""

from typing import Any

import torch
from torch import fx

aten: Any = torch.ops.aten

# From `ones` to `grad * (sigmoid * (x * (ones - sigmoid) + 1))`.
_SILU_BACKWARD = [
    *(aten.fill.Scalar, aten.sub.Tensor, aten.mul.Tensor),
    *(aten.add.Scalar, aten.mul.Tensor, aten.mul.Tensor),
]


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
