"""Makes an ExportedProgram functional, and decomposes it as far as the user asks."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from opaque_backend import private
from opaque_backend.errors import OptionError
from opaque_backend.graph.mutating import exact_views
from opaque_backend.graph.protect import protect

aten: Any = torch.ops.aten


def decomposition_table(choice: Any) -> Mapping[Any, Any]:
    if isinstance(choice, Mapping):
        return choice
    if choice not in (None, "default", "all", "none"):
        raise OptionError(
            f'decompositions must be a table, "default", "all" or "none", not {choice!r}.'
        )
    if choice == "none":
        return {}
    table: dict[Any, Any] = dict(torch.export.default_decompositions().materialize())
    if choice is None:
        # Just what torch.compile would have dissolved before the rules see it.
        implicit = private.DispatchKey.CompositeImplicitAutograd
        table = {op: rule for op, rule in table.items() if op.has_kernel_for_dispatch_key(implicit)}
    elif choice == "all":
        # Torch's references are left out: they end in prims, which cannot be exported.
        every = private.decomposition_table.items()
        table |= {
            op: r for op, r in every if r.__module__.startswith("torch._decomp") and op not in _KEPT
        }
    return {op: rule for op, rule in table.items() if op.namespace == "aten" and op not in _KEPT}


_KEPT = {aten.einsum.default, aten._to_copy.default, aten.detach.default, aten.lift_fresh.default}


def decomposed(program: ExportedProgram, table: Mapping[Any, Any]) -> ExportedProgram:
    module = copy.deepcopy(program.graph_module)
    protect(module)
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            # A decomposition may change strides, after which a view is no longer possible.
            for node in part.graph.find_nodes(op="call_function", target=aten.view.default):
                node.target = aten.reshape.default
            part.recompile()
    editable = copy.copy(program)
    editable._graph_module = module
    # Torch cannot run these on a forward that takes *args. The Signature checks the same.
    editable._guards_code = []
    with exact_views([node.meta.get("val") for node in module.graph.find_nodes(op="placeholder")]):
        return editable.run_decompositions(dict(table))
