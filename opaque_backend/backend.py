"""The `opaque_stablehlo` backend of `torch.compile`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx

from opaque_backend import private
from opaque_backend.errors import OptionError
from opaque_backend.graph.importer import import_graph
from opaque_backend.graph.ir import leaves, mapped
from opaque_backend.graph.joint import restore_silu_backward, save_selected_operands
from opaque_backend.graph.mutating import exact_views
from opaque_backend.graph.protect import protect
from opaque_backend.graph.saved_layouts import SavedLayouts
from opaque_backend.lowering.regions import choose_lowerer
from opaque_backend.lowering.worker_client import start_worker
from opaque_backend.options import Options
from opaque_backend.program import cache
from opaque_backend.program.frozen import FrozenGraph
from opaque_backend.program.progress import showing_progress
from opaque_backend.program.specialise import CompiledGraph, Origin
from opaque_backend.runtime.client import lost_to_fork


def opaque_stablehlo(
    gm: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise OptionError(f"mode={mode!r} belongs to Inductor. This backend takes options= only.")
    results = gm.graph.output_node().args[0]
    flat = list(leaves(results))
    if not isinstance(results, list | tuple) or flat != list(results):
        # AOTAutograd takes only flat results, which a graph built by hand need not have.
        gm = fx.GraphModule(gm, copy.deepcopy(gm.graph))
        nesting = gm.graph.output_node().args[0]
        gm.graph.output_node().args = (tuple(leaves(nesting)),)
        gm.recompile()
        return _nested(opaque_stablehlo(gm, example_inputs, options=options), nesting)
    parsed = Options.parse(options)
    origin = Origin()
    saved: SavedLayouts
    if (
        choose_lowerer(parsed.lowerer) == "torch_xla"
        and cache.is_empty(parsed.cache_dir)
        and not lost_to_fork()
    ):
        start_worker()

    def compiler(kind: str) -> Callable[..., Any]:
        def compile_graph(module: fx.GraphModule, _: Any = None) -> Any:
            graph = import_graph(module, parsed.inline_ops)
            if kind != "inference":
                graph = saved.forward(graph, parsed) if kind == "forward" else saved.backward(graph)
            source = dataclasses.replace(origin, kind=kind)
            if parsed.freeze and kind == "inference":
                weights = private.TracingContext.get().fw_metadata.static_input_indices
                return FrozenGraph(graph, parsed, source, weights)
            compiled = CompiledGraph(graph, parsed, source)
            if not graph.symbols and not lost_to_fork():
                compiled.general()
            return compiled

        return compile_graph

    def split_joint_graph(joint: fx.GraphModule, inputs: Any, **settings: Any) -> Any:
        nonlocal saved
        restore_silu_backward(joint)
        save_selected_operands(joint)
        # Merging equal calls would run a black box less often than eager. XLA merges the rest.
        with torch._functorch.config.patch(cse=False):
            forward, backward = private.min_cut_rematerialization_partition(
                joint, inputs, **settings
            )
        saved = SavedLayouts(forward, backward, settings["num_fwd_outputs"])
        origin.backward = lambda: compiler("backward")(backward)
        return forward, backward

    protect(gm, resizes=parsed.prefers_faster_kernels)
    with showing_progress("tracing"), exact_views(example_inputs):
        return private.aot_autograd(
            inference_compiler=compiler("inference"),
            fw_compiler=compiler("forward"),
            bw_compiler=compiler("backward"),
            partition_fn=split_joint_graph,
            keep_inference_input_mutations=True,
        )(gm, example_inputs)


def _nested(run: Callable[..., Any], nesting: Any) -> Callable[..., Any]:
    def nested(*args: Any) -> Any:
        results = iter(run(*args))
        return mapped(nesting, lambda _: next(results))

    return nested
