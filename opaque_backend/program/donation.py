"""Makes a module write its large results and temporaries into buffers that it is given."""

import math
from typing import Any

import numpy as np
import torch
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from opaque_backend.graph.ir import TensorType
from opaque_backend.graph.plan import Plan
from opaque_backend.lowering.artifacts import retype
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.runtime.spares import MAX_BYTES

SCRATCH_TARGET = "opaque_backend.scratch"
_MIN_RESULT_BYTES = 1 << 17
# XLA's temporaries share one allocation, and malloc reuses that while it is under 32 MiB.
_MIN_SCRATCH_BYTES = 1 << 22
_SCRATCH_BUFFERS = 4
_ALWAYS_STORED = ("dot", "convolution", "concatenate", "gather")


def donated_types(plan: Plan, results: int) -> dict[int, TensorType]:
    """By position among the module's `results`. Scratch buffers are further results."""
    types = {
        at: TensorType.dense(plan.held_shape(value), value.tensor.dtype)
        for at, value in enumerate(plan.block.outputs)
    }
    largest = _largest_temporary(plan)
    if largest >= _MIN_SCRATCH_BYTES:
        scratch = TensorType.dense([largest], torch.uint8)
        types |= dict.fromkeys(range(results, results + _SCRATCH_BUFFERS), scratch)
    # A forward and a backward program must both fit.
    room, donated = MAX_BYTES // 2, {}
    for at, type in types.items():
        if _MIN_RESULT_BYTES <= type.nbytes <= room:
            donated[at], room = type, room - type.nbytes
    return donated


def _largest_temporary(plan: Plan) -> int:
    sizes = [0]
    for body, outputs in (region.function for region in plan.regions if region.function):
        returned = {body[at].operands[0] if body[at].op == "reshape" else at for at in outputs}
        stored = (i for at, i in enumerate(body) if i.op in _ALWAYS_STORED and at not in returned)
        sizes += [math.prod(instr.shape) * instr.dtype.itemsize for instr in stored]
    return max(sizes)


def accept_donations(module: Any, donated: dict[int, TensorType]) -> None:
    """Adds a last parameter for each."""
    if not donated:
        return
    with module.context, ir.Location.unknown() as nowhere:
        main = ir.SymbolTable(module.operation)["main"]
        block = main.entry_block
        *_, ending = block.operations
        results, given = list(ending.operands), len(block.arguments)
        types = {
            at: ir.RankedTensorType.get(
                t.shape, mlir.dtype_to_ir_type(np.dtype(JAX_DTYPES[t.dtype]))
            )
            for at, t in donated.items()
        }
        if scratch := [type for at, type in types.items() if at >= len(results)]:
            # It does nothing, and comes last. Until then XLA is free to use its results' memory.
            with ir.InsertionPoint(ending):
                settings = {
                    "api_version": mlir.ir_attribute(np.int32(4)),
                    "backend_config": ir.DictAttr.get(
                        {"opaque_island": mlir.ir_attribute(np.int64(-1))}
                    ),
                }
                last = stablehlo.CustomCallOp(scratch, results, SCRATCH_TARGET, **settings)
                ir.Operation.create(ending.name, operands=[*results, *last.results])
            ending.erase()
        for type in types.values():
            block.add_argument(type, nowhere)
        retype(main)
        aliases = ({"tf.aliasing_output": mlir.ir_attribute(np.int32(at))} for at in donated)
        main.arg_attrs = ir.ArrayAttr.get([ir.DictAttr.get(a) for a in [*[{}] * given, *aliases]])
