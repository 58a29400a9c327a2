"""Calls a StableHLO artifact from JAX, by merging it into the module being built."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func

from opaque_backend.errors import CompileError


def multiple_results(name: str) -> Primitive:
    """A primitive that is told its result types."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *_, results, **__: list(results))
    return primitive


_region = multiple_results("opaque_region")


def call_artifact(artifact: bytes, results: Sequence[Any], *arguments: Any) -> list[Any]:
    avals = tuple(jax.core.ShapedArray(result.shape, result.dtype) for result in results)
    return list(_region.bind(*arguments, artifact=artifact, results=avals))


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
    copy = callee.operation.clone(ip=False)
    (block,) = copy.regions[0].blocks
    for parameter, argument in zip(block.arguments, call.operands, strict=True):
        parameter.replace_all_uses_with(argument)
    *body, ending = block.operations
    for op in body:
        op.move_before(call)
    for result, returned in zip(call.results, ending.operands, strict=True):
        result.replace_all_uses_with(returned)
    call.erase()
    copy.erase()


def _merge(ctx: Any, *operands: Any, artifact: bytes, results: Any) -> Any:
    context = ctx.module_context
    module = deserialize_portable_artifact(artifact, context.context)
    signature = ir.SymbolTable(module.operation)["main"].type
    expected = [ir.RankedTensorType.get(r.shape, mlir.dtype_to_ir_type(r.dtype)) for r in results]
    wanted = ir.FunctionType.get([operand.type for operand in operands], expected)
    if signature != wanted:
        raise CompileError(f"A region was lowered as {signature}, but the graph needs {wanted}.")
    name = mlir.merge_mlir_modules(
        context.module, "region", module, dst_symtab=context.symbol_table
    )
    return func.CallOp(expected, ir.FlatSymbolRefAttr.get(name), operands).results


mlir.register_lowering(_region, _merge)
