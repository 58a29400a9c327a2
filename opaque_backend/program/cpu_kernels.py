"""Rewrites a stitched module into the forms that XLA's CPU kernels run fastest.

This comes after lowering, so that it serves loaded Programs too and never reaches an export.
"""

from typing import Any

from jaxlib.mlir import ir

from opaque_backend.lowering.artifacts import main_function, operations
from opaque_backend.program.barriers import (
    computed_once,
    in_any_order,
    joined_once,
    padded_once,
    sliced_once,
    transposed_once,
)
from opaque_backend.program.cpu_products import faster_product
from opaque_backend.program.cpu_reductions import faster_reduction
from opaque_backend.program.cpu_replacements import replacements

_REWRITES = {
    "broadcast_in_dim": computed_once,
    "concatenate": joined_once,
    "pad": padded_once,
    "reduce": faster_reduction,
    "slice": sliced_once,
}


def suit_cpu_kernels(module: Any, threads: int) -> None:
    # These come first, since they bring products and pads of their own.
    _rewrite(module, replacements(module))
    _rewrite(module, _REWRITES | {"dot_general": lambda dot: faster_product(dot, threads)})


def suit_users_jax(module: Any) -> None:
    """Its number of threads is unknown, and `jax.export` refuses a constraint on a layout."""
    suit_cpu_kernels(module, threads=1)
    _rewrite(module, {"custom_call": in_any_order})


def order_results(module: Any) -> None:
    """Only for a whole program. A region's results may be read in any order."""
    with module.context:
        *_, ending = main_function(module).entry_block.operations
        for at in range(len(ending.operands)):
            transposed_once(ending.operands[at])


def kernel_options(module: Any) -> dict[str, Any]:
    """512-bit vectors gain nothing here, and have made XLA's arctangent wrong."""
    used = {op.name.removeprefix("stablehlo.") for op in operations(module)}
    # XLA would drop the barriers before it fuses.
    passes = ["cse_barrier_expander"]
    if {"while", "optimization_barrier"} <= used:
        # That makes one kernel of a small loop, and fails on any barrier in it.
        passes.append("small-while-loop-hoisting")
    return {"xla_disable_hlo_passes": ",".join(passes)}


def _rewrite(module: Any, rewrites: dict[str, Any]) -> None:
    with module.context:
        for op in operations(module):
            if rewrite := rewrites.get(op.name.removeprefix("stablehlo.")):
                with ir.InsertionPoint(op), op.location:
                    faster = rewrite(op.opview)
                if faster is not None:
                    op.result.replace_all_uses_with(faster)
                    op.erase()
