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
from opaque_backend.lowering.artifacts import main_function, retype
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.runtime.spares import MAX_BYTES

SCRATCH_TARGET = "opaque_backend.scratch"
_FFI_API_VERSION = 4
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
        main = main_function(module)
        block = main.entry_block
        *_, ending = block.operations
        types = {
            at: ir.RankedTensorType.get(type.shape, mlir.dtype_to_ir_type(JAX_DTYPES[type.dtype]))
            for at, type in donated.items()
        }
        if scratch := [type for at, type in types.items() if at >= len(ending.operands)]:
            _return_also(ending, scratch)
        attributes: list[Any] = [{}] * len(block.arguments)
        for at, type in types.items():
            block.add_argument(type, nowhere)
            attributes.append({"tf.aliasing_output": mlir.ir_attribute(np.int32(at))})
        retype(main)
        main.arg_attrs = ir.ArrayAttr.get(list(map(ir.DictAttr.get, attributes)))


def _return_also(ending: Any, scratch: list[Any]) -> None:
    """A last call makes them without writing. Until then, XLA is free to use their memory."""
    with ir.InsertionPoint(ending):
        last = stablehlo.CustomCallOp(
            scratch,
            list(ending.operands),
            SCRATCH_TARGET,
            api_version=mlir.ir_attribute(np.int32(_FFI_API_VERSION)),
            backend_config=ir.DictAttr.get({"opaque_island": mlir.ir_attribute(np.int64(-1))}),
        )
        ir.Operation.create(ending.name, operands=[*ending.operands, *last.results])
    ending.erase()
