"""StableHLO artifacts: tidying, reading and specialising them, and calling one from JAX."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import (
    deserialize_portable_artifact,
    refine_polymorphic_shapes,
    serialize_portable_artifact,
)
from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func, stablehlo

from opaque_backend.errors import CompileError
from opaque_backend.lowering.locations import is_scoped, readable

# Changes a module in place.
type Rewrite = Callable[[Any], None]

# Old enough for other compilers to read, and new enough for all that the lowerers emit.
STABLEHLO_VERSION = "1.10.0"
_LEAVE_THE_PROGRAM = {f"stablehlo.{name}" for name in ("send", "recv", "infeed", "outfeed")}


def multiple_results(name: str) -> Primitive:
    """A primitive that is told its result types."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, results, **__: list(results))
    return primitive


_region = multiple_results("opaque_region")


def call_artifact(
    artifact: bytes,
    results: Sequence[Any],
    *arguments: Any,
    precision: str = "",
    for_cpu: Rewrite | None = None,
) -> list[Any]:
    """With `precision`, every matrix product gets it. `for_cpu` applies if JAX lowers for one."""
    avals = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    settings = {"precision": precision, "for_cpu": for_cpu}
    return list(_region.bind(*arguments, artifact=artifact, results=avals, **settings))


def operations(root: Any) -> list[Any]:
    """Every operation inside `root`, in order."""
    found = []

    def collect(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(collect)
    return found


def flatten(module: Any) -> None:
    """Inlines every call, and drops the tuples that torch-xla returns results in.

    jaxlib's MLIR is built without the inliner for `func`.
    """
    functions = ir.SymbolTable(module.operation)
    with module.context, ir.Location.unknown():
        while calls := [op for op in operations(functions["main"]) if op.name == "func.call"]:
            for call in calls:
                _inline(call, functions[call.attributes["callee"].value])
        for op in operations(functions["main"]):
            if op.name == "stablehlo.get_tuple_element":
                packed = op.operands[0].owner
                op.result.replace_all_uses_with(packed.operands[op.attributes["index"].value])
                op.erase()
        for op in operations(functions["main"]):
            if op.name == "stablehlo.tuple":
                op.erase()
        passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)


def _inline(call: Any, callee: Any) -> None:
    inherits = is_scoped(call.location)
    copy = callee.operation.clone(ip=False)
    (block,) = copy.regions[0].blocks
    for parameter, argument in zip(block.arguments, call.operands, strict=True):
        parameter.replace_all_uses_with(argument)
    *body, ending = block.operations
    for op in body:
        op.move_before(call)
        if inherits:
            op.location = call.location
    for result, returned in zip(call.results, ending.operands, strict=True):
        result.replace_all_uses_with(returned)
    call.erase()
    copy.erase()


def main_function(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def _parsed(artifact: bytes) -> Any:
    return deserialize_portable_artifact(artifact, mlir.make_ir_context())


def _serialised(module: Any) -> bytes:
    return bytes(serialize_portable_artifact(module, STABLEHLO_VERSION))


def as_text(artifact: bytes) -> str:
    return str(_parsed(artifact).operation.get_asm(enable_debug_info=True, use_local_scope=True))


def tidied(artifact: bytes) -> bytes:
    """An export of JAX's as one flat function, with the user's locations and nothing of JAX's."""
    module = _parsed(artifact)
    flatten(module)
    with module.context, ir.Location.unknown() as nowhere:
        for op in operations(module):
            if _target(op) == "shape_assertion":
                op.erase()
                continue
            op.location = readable(op.location)
            for block in (block for region in op.regions for block in region):
                for argument in block.arguments:
                    argument.set_location(nowhere)
        passmanager.PassManager.parse("builtin.module(cse)").run(module.operation)
    return _serialised(module)


def _target(op: Any) -> str:
    if op.name in _LEAVE_THE_PROGRAM:
        return str(op.name)
    return op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else ""


def outside_calls(artifact: bytes) -> set[str]:
    """The targets of its custom calls, and any op that talks to the host."""
    module = _parsed(artifact)
    return set(map(_target, operations(module))) - {""}


def with_static_shapes(artifact: bytes, shapes: Sequence[Any], sizes: Sequence[int]) -> bytes:
    """For operands of `shapes`. The last operand, which only carries `sizes`, is dropped."""
    module = _parsed(artifact)
    with module.context, ir.Location.unknown():
        main = main_function(module)
        block = main.entry_block
        with ir.InsertionPoint.at_block_begin(block):
            for argument, shape in zip(block.arguments, [*shapes, sizes], strict=True):
                dynamic = argument.type
                static = ir.RankedTensorType.get(shape, dynamic.element_type)
                argument.set_type(static)
                loosened = stablehlo.ConvertOp(dynamic, argument)
                argument.replace_all_uses_except(loosened.result, loosened.operation)
        retype(main)
    refined = refine_polymorphic_shapes(mlir.module_to_bytecode(module), False, True, False)
    with mlir.make_ir_context(), ir.Location.unknown():
        module = ir.Module.parse(refined)
        main = main_function(module)
        passmanager.PassManager.parse("builtin.module(cse)").run(module.operation)
        main.entry_block.erase_argument(len(shapes))
        retype(main)
    return _serialised(module)


def retype(function: Any) -> None:
    """Makes its signature agree with its body."""
    *_, ending = function.entry_block.operations
    takes, gives = function.entry_block.arguments.types, [x.type for x in ending.operands]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(takes, gives))
    for name in ("arg_attrs", "res_attrs"):
        if name in function.attributes:
            del function.attributes[name]


def _absorb_padding(window: Any) -> None:
    """torch-xla's builder cannot pad a window. XLA then misses a running sum, and is quadratic."""
    x, *_, start = window.operands
    pad = x.owner.opview if isinstance(x, ir.OpResult) else None
    if not isinstance(pad, stablehlo.PadOp) or len(window.results) > 1 or any(window.padding or ()):
        return
    spaced = any(pad.interior_padding) or any(n > 1 for n in window.base_dilations or ())
    if pad.padding_value == start and not spaced:
        edges: Any = np.transpose([list(pad.edge_padding_low), list(pad.edge_padding_high)]).copy()
        window.operands[0] = pad.operand
        window.padding = ir.DenseIntElementsAttr.get(edges, context=window.context)
        if not any(pad.result.uses):
            pad.erase()


def _merge(
    ctx: Any, *operands: Any, artifact: bytes, results: Any, precision: str, for_cpu: Any
) -> Any:
    context = ctx.module_context
    module = deserialize_portable_artifact(artifact, context.context)
    flatten(module)
    for op in operations(module):
        if op.name == "stablehlo.reduce_window":
            _absorb_padding(op.opview)
        elif op.name == "stablehlo.dot_general" and precision:
            both = [stablehlo.PrecisionAttr.get(precision.upper())] * 2
            op.attributes["precision_config"] = ir.ArrayAttr.get(both)
    if for_cpu and tuple(context.platforms) == ("cpu",):
        for_cpu(module)
    signature = main_function(module).type
    expected = [ir.RankedTensorType.get(r.shape, mlir.dtype_to_ir_type(r.dtype)) for r in results]
    wanted = ir.FunctionType.get([operand.type for operand in operands], expected)
    if signature != wanted:
        raise CompileError(f"A region was lowered as {signature}, but the graph needs {wanted}.")
    name = mlir.merge_mlir_modules(
        context.module, "region", module, dst_symtab=context.symbol_table
    )
    return func.CallOp(expected, ir.FlatSymbolRefAttr.get(name), operands).results


mlir.register_lowering(_region, _merge)
