"""A Plan compiled for the private CPU client, which shares torch's memory."""

import functools
import logging
from collections.abc import Sequence
from typing import Any, Self

import jax
import torch

from opaque_backend import private
from opaque_backend.graph.array import HALF_DTYPES
from opaque_backend.graph.ir import TensorType
from opaque_backend.graph.plan import Island, Plan
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.lowering.regions import trace_user_lowering
from opaque_backend.options import Options
from opaque_backend.program import cache
from opaque_backend.program.cpu_kernels import kernel_options, order_results, suit_cpu_kernels
from opaque_backend.program.custom_calls import attributes, custom_call, target_name
from opaque_backend.program.describe import describe, describe_calls
from opaque_backend.program.donation import (
    SCRATCH_TARGET,
    accept_donations,
    donated_types,
    with_scratch,
)
from opaque_backend.program.dumps import dump
from opaque_backend.program.executable import XLA_OPTIONS, Executable
from opaque_backend.program.progress import stage
from opaque_backend.program.stitch import TOKEN
from opaque_backend.runtime.allocator import MAX_REUSED_BYTES, release_free_memory
from opaque_backend.runtime.client import cpu_device, lowered_for_cpu, route_to_bridge
from opaque_backend.runtime.execution import Runner
from opaque_backend.runtime.host import Span
from opaque_backend.runtime.thread_pools import threading_for

log = logging.getLogger(__name__)

_FRUGAL = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


class CpuExecutable(Executable):
    def __init__(self, plan: Plan, lowerer: str, options: Options) -> None:
        super().__init__(plan, lowerer)
        self._runner = None
        if plan.block.outputs or self._has_token:
            threading = threading_for(plan)
            donated = donated_types(plan)
            loaded, serialised = self._load(options, threading.xla_threads, donated)
            self._runner = Runner(plan, loaded, serialised, threading, donated, self._host.islands)

    def _run(self, tensors: Sequence[torch.Tensor], state: list[Any]) -> list[Any]:
        return self._runner(tensors, state) if self._runner else []

    def with_spans(self, span: Span) -> Self:
        timed = super().with_spans(span)
        timed._runner = self._runner and self._runner.with_spans(timed._host.islands, span)
        return timed

    def _module(self, donated: dict[int, TensorType] | None = None) -> Any:
        main = with_scratch(self._main(_call_through_bridge), donated or {})
        return lowered_for_cpu(main, self._fed_specs() + [TOKEN] * self._has_islands)

    def _user_lowering_texts(self) -> list[str]:
        """What the bodies trace to, since their source says nothing of what they close over."""
        texts = []
        for region in self.plan.regions:
            if region.is_user_lowered:
                body = self._user_lowerings[region.calls[0].name]
                traced = functools.partial(trace_user_lowering, self.plan, region, body, {})
                types = [
                    (self.plan.held_shape(v), JAX_DTYPES[v.tensor.dtype]) for v in region.operands
                ]
                specs = [jax.ShapeDtypeStruct(*type) for type in types]
                texts.append(str(lowered_for_cpu(traced, specs)))
        return texts

    def _load(
        self, options: Options, threads: int, donated: dict[int, TensorType]
    ) -> tuple[Any, bytes]:
        for target in [SCRATCH_TARGET, *(target_name(i.name) for i in self.plan.islands)]:
            route_to_bridge(target)
        device = cpu_device(threads)
        description = describe(self.plan)
        parts = {
            "plan": description,
            "lowerer": self.lowerer,
            "threads": threads,
            "registered lowerings": self._user_lowering_texts(),
        }
        key = cache.cache_key(parts)
        dump(options.dump_dir, key, "graph.txt", lambda: describe_calls(self.plan))
        dump(options.dump_dir, key, "plan.txt", lambda: description)
        dump(options.dump_dir, key, "stablehlo.mlir", self.as_text)
        if stored := cache.load(options.cache_dir, key):
            log.info("Loaded program %s from the disk cache", key[:12])
            loaded = device.client.deserialize_executable(stored, [device])
        else:
            log.info("Compiling program %s through %s", key[:12], self.lowerer)
            stage(f"lowering through {self.lowerer}")
            module = self._module(donated)
            suit_cpu_kernels(module, threads)
            order_results(module)
            accept_donations(module, donated)
            stage("optimising in XLA")
            loaded = self._compile(module, device)
            stored = loaded.serialize()
            cache.store(options.cache_dir, key, stored)
            release_free_memory()
        dump(options.dump_dir, key, "optimised.hlo", lambda: loaded.hlo_modules()[0].to_string())
        return loaded, stored

    def _compile(self, module: Any, device: Any) -> Any:
        """The default schedule is a little faster, but starts each kernel as early as it can."""
        options = XLA_OPTIONS | kernel_options(module)

        def compiled(schedule: dict[str, str]) -> Any:
            settings = private.CompileOptions()
            settings.env_option_overrides = list((options | schedule).items())
            return device.client.compile_and_load(module, private.DeviceList((device,)), settings)

        if any(value.tensor.dtype in HALF_DTYPES for value in self.plan.block.inputs):
            # It would widen every 16-bit weight up front, and hold them all.
            return compiled(_FRUGAL)
        loaded = compiled({})
        if _temporary_bytes(loaded) <= MAX_REUSED_BYTES:
            return loaded
        return min(loaded, compiled(_FRUGAL), key=_temporary_bytes)


def _temporary_bytes(loaded: Any) -> int:
    return int(loaded.get_compiled_memory_stats().temp_size_in_bytes)


def _call_through_bridge(
    island: Island, number: int, types: list[Any], operands: list[Any], token: Any
) -> tuple[list[Any], Any]:
    attrs = attributes(island) | {"opaque_island": number}
    *results, token = custom_call(
        target_name(island.name), attrs, [*types, TOKEN], *operands, token
    )
    return results, token
