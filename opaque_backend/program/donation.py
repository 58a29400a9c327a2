"""Makes a module write its large results and temporaries into buffers that it is given."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax.interpreters import mlir
from jaxlib.mlir import ir

from opaque_backend.graph.core import ELEMENTWISE, Instr
from opaque_backend.graph.ir import TensorType
from opaque_backend.graph.plan import Plan
from opaque_backend.lowering.artifacts import main_function, retype
from opaque_backend.program.custom_calls import custom_call
from opaque_backend.runtime.spares import MAX_BYTES

SCRATCH_TARGET = "opaque_backend.scratch"
_MIN_RESULT_BYTES = 1 << 17
# XLA's temporaries share one allocation, and malloc reuses that while it is under 32 MiB.
_MIN_SCRATCH_BYTES = 1 << 22
_SCRATCH_BUFFERS = 4
_ALWAYS_STORED = ("dot", "convolution", "concatenate", "gather")


def donated_types(plan: Plan) -> dict[int, TensorType]:
    """By position among the module's results. Scratch buffers are further results."""
    types = {
        at: TensorType.dense(plan.held_shape(value), value.tensor.dtype)
        for at, value in enumerate(plan.block.outputs)
    }
    largest = _largest_temporary(plan)
    if largest >= _MIN_SCRATCH_BYTES:
        scratch, results = TensorType.dense([largest], torch.uint8), len(types) + plan.has_token
        types |= dict.fromkeys(range(results, results + _SCRATCH_BUFFERS), scratch)
    # A forward and a backward program must both fit.
    room, donated = MAX_BYTES // 2, {}
    for at, type in types.items():
        if _MIN_RESULT_BYTES <= type.nbytes <= room:
            donated[at], room = type, room - type.nbytes
    return donated


def _largest_temporary(plan: Plan) -> int:
    crossing = {value for step in plan.block.steps for value in step.results}
    sizes = [0, *(value.tensor.nbytes for value in crossing.difference(plan.block.outputs))]
    for body, outputs in (region.function for region in plan.regions if region.function):
        returned = {body[at].operands[0] if body[at].op == "reshape" else at for at in outputs}
        stored = {at for at, instr in enumerate(body) if instr.op in _ALWAYS_STORED}
        factors = (at for instr in body if instr.op == "dot" for at in instr.operands)
        stored.update(at for at in factors if _is_computed(body, at))
        sizes += [math.prod(body[at].shape) * body[at].dtype.itemsize for at in stored - returned]
    return max(sizes)


def _is_computed(body: Sequence[Instr], at: int) -> bool:
    """Widened weights are not counted, since most stay narrow."""
    source = body[body[at].operands[0]] if body[at].op == "reshape" else body[at]
    return source.op == "broadcast" or (source.op in ELEMENTWISE and source.op != "convert")


def with_scratch(main: Callable[..., list[Any]], donated: dict[int, TensorType]) -> Any:
    """A last call makes the buffers without writing. Until then, XLA may use their memory."""

    def longer(*arrays: Any) -> list[Any]:
        outputs = main(*arrays)
        sizes = [type.nbytes for at, type in donated.items() if at >= len(outputs)]
        if scratch := [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes]:
            outputs += custom_call(SCRATCH_TARGET, {"opaque_island": -1}, scratch, *outputs)
        return outputs

    return longer


def accept_donations(module: Any, donated: dict[int, TensorType]) -> None:
    """Adds a last parameter for each."""
    if not donated:
        return
    with module.context, ir.Location.unknown() as nowhere:
        main = main_function(module)
        block = main.entry_block
        attributes: list[Any] = [{}] * len(block.arguments)
        for at in donated:
            block.add_argument(main.type.results[at], nowhere)
            attributes.append({"tf.aliasing_output": mlir.ir_attribute(np.int32(at))})
        retype(main)
        main.arg_attrs = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))
