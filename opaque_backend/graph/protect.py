"""Rewrites the nodes that AOTAutograd would otherwise run, dissolve or trace badly."""

import types
from typing import Any

import torch
from torch import fx

from opaque_backend import private
from opaque_backend.graph import opaque, resize
from opaque_backend.graph.ir import leaves, mapped
from opaque_backend.graph.stand_ins import STAND_INS

_TRACEABLE_MODULES = ("torch", "operator", "_operator", "math", "builtins", "opaque_backend")


def protect(module: fx.GraphModule, resizes: bool = False) -> None:
    """Changes `module`, and the graphs inside it, in place."""
    for part in module.modules():
        if not isinstance(part, fx.GraphModule):
            continue
        targets = {
            node: _protected(node, resizes)
            for node in part.graph.nodes
            if node.op in ("call_function", "call_method")
        }
        changed = {node: target for node, target in targets.items() if target is not node.target}
        for node, target in changed.items():
            node.op, node.target = "call_function", target
        if changed:
            part.recompile()


def _protected(node: fx.Node, resizes: bool) -> Any:
    target: Any = node.target
    if target in STAND_INS:
        return STAND_INS[target]
    if target is torch.nn.functional.interpolate and resizes:
        return resize.interpolate
    if isinstance(target, private.HigherOrderOperator):
        if private.FunctionalTensorMode in target.python_key_table or _is_traced_through(target):
            return target
        # AOTAutograd refuses an op that it cannot functionalise. Such an op may have effects.
        name = f"higher_order::{target.name()}"
        return opaque.opaque(target, fake=_fake_from(node), effectful=True, name=name)
    # Dynamo's graphs have no "val", and their Python targets are there to be traced.
    declared = isinstance(target, types.FunctionType) and "val" in node.meta
    if not declared or (target.__module__ or "").split(".")[0] in _TRACEABLE_MODULES:
        return target
    if hasattr(target, "island_name"):
        return target
    return opaque.opaque(target, fake=_fake_from(node), effectful=not node.users)


def _is_traced_through(op: Any) -> bool:
    """Ops such as checkpointing have no kernels. They only mark a graph that tracing enters."""
    return not op.py_kernels


def _example(node: fx.Node) -> Any:
    return node.meta.get("val", node.meta.get("example_value"))


def _fake_from(node: fx.Node) -> Any:
    """A fake that repeats the node's metadata, with the sizes of the current trace."""
    examples = list(leaves(fx.map_arg((node.args, node.kwargs), _example)))

    def fake(*args: Any, **kwargs: Any) -> Any:
        sizes = {}
        for example, given in zip(examples, leaves((args, kwargs)), strict=False):
            both_tensors = isinstance(example, torch.Tensor) and isinstance(given, torch.Tensor)
            pairs = zip(example.shape, given.shape, strict=False) if both_tensors else ()
            sizes.update({str(then): now for then, now in pairs if not isinstance(then, int)})

        def like(example: torch.Tensor) -> torch.Tensor:
            shape = [sizes.get(str(size), size) for size in example.shape]
            return torch.empty_permuted(shape, example.dim_order(), dtype=example.dtype)

        return mapped(_example(node), like, torch.Tensor)

    return fake
