"""A Plan compiled for the CPU: one PJRT program, and the host code around it."""

import functools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import torch
from jax import lax

from opaque_backend import private
from opaque_backend.errors import BadDataError, at
from opaque_backend.graph.plan import Island, Plan, Region
from opaque_backend.lowering.artifacts import flatten
from opaque_backend.lowering.dtypes import JAX_DTYPES
from opaque_backend.lowering.regions import Traceable, lower_regions, trace_user_lowering
from opaque_backend.options import Options
from opaque_backend.program import cache
from opaque_backend.program.custom_calls import attributes, custom_call, target_name
from opaque_backend.program.describe import describe
from opaque_backend.program.dumps import dump
from opaque_backend.program.stitch import FIRST_CHECK_FAILED, TOKEN, Stitcher
from opaque_backend.runtime import _bridge
from opaque_backend.runtime.buffers import fed_type
from opaque_backend.runtime.callbacks import BINDINGS
from opaque_backend.runtime.client import cpu_device, route_to_bridge
from opaque_backend.runtime.execution import Runner
from opaque_backend.runtime.host import HostCode

log = logging.getLogger(__name__)

_XLA_OPTIONS: dict[str, Any] = {
    # Eager rounds each 16-bit result.
    "xla_allow_excess_precision": False,
}


class Executable:
    def __init__(self, plan: Plan, lowerer: str, options: Options) -> None:
        self.plan, self.lowerer = plan, lowerer
        self._user_lowerings = dict(BINDINGS.lowerings)
        self._device = cpu_device()
        self._host = HostCode(plan)
        self._checks = plan.checks
        self._has_islands = bool(plan.islands)
        self._has_token = self._has_islands or bool(self._checks)
        fed = plan.block.inputs
        slots = {value: slot for slot, value in enumerate([*plan.inputs, *plan.constants])}
        self._fed_slots = [slots.get(value, -1) for value in fed]
        self._run = None
        if plan.block.outputs or self._has_token:
            self._run = Runner(plan, *self._load(options), self._host.islands)

    def __call__(self, inputs: Sequence[Any]) -> Any:
        state = [*inputs, *self._host.rest_of_state]
        if self.plan.seed is not None:
            state.append(torch.empty((), dtype=torch.int64, device="cpu").random_())
        outputs = self._run([state[slot] for slot in self._fed_slots], state) if self._run else []
        if self._has_token:
            token = _bridge.read_token(outputs[-1].unsafe_buffer_pointer())
            del outputs[-1]
            if token < 0:
                check = self._checks[FIRST_CHECK_FAILED - token]
                raise BadDataError(f"{check.message}, in {check.op}{at(check.source)}")
        return self._host.epilogue(state, *outputs)

    def as_text(self) -> str:
        module = self._module()
        flatten(module)
        return str(module)

    def _regions(self) -> Mapping[Region, Traceable]:
        return lower_regions(self.plan, self.lowerer, self._user_lowerings)

    def _module(self) -> Any:
        stitcher = Stitcher(self.plan, self._regions(), _call_through_bridge)
        fed = self.plan.block.inputs
        held = [stitcher.type(value).shape for value in fed]

        def main(*arrays: Any) -> list[Any]:
            inputs = [
                lax.broadcast_in_dim(x, s, range(x.ndim))
                for x, s in zip(arrays, held, strict=False)
            ]
            outputs, token = stitcher(inputs, arrays[-1] if self._has_islands else np.int32(0))
            return outputs + [token] * self._has_token

        types = [fed_type(value.tensor, self.plan.order(value)) for value in fed]
        specs = [jax.ShapeDtypeStruct(type.shape, JAX_DTYPES[type.dtype]) for type in types]
        return _lowered(main, specs + [TOKEN] * self._has_islands)

    def _user_lowering_texts(self) -> list[str]:
        """What the bodies trace to, since their source says nothing of what they close over."""
        stitcher, texts = Stitcher(self.plan, {}, _call_through_bridge), []
        for region in self.plan.regions:
            if region.function is None:
                body = self._user_lowerings[region.calls[0].name]
                traced = functools.partial(trace_user_lowering, self.plan, region, body, {})
                texts.append(str(_lowered(traced, map(stitcher.type, region.operands))))
        return texts

    def _load(self, options: Options) -> tuple[Any, bytes]:
        for island in self.plan.islands:
            route_to_bridge(target_name(island.name))
        client, settings = self._device.client, private.CompileOptions()
        settings.env_option_overrides = list(_XLA_OPTIONS.items())
        description = describe(self.plan)
        key = cache.cache_key(
            {
                "plan": description,
                "lowerer": self.lowerer,
                "threads": torch.get_num_threads(),
                "registered lowerings": self._user_lowering_texts(),
            }
        )
        dump(options.dump_dir, key, "plan.txt", lambda: description)
        dump(options.dump_dir, key, "stablehlo.mlir", self.as_text)
        if stored := cache.load(options.cache_dir, key):
            log.info("Loaded program %s from the disk cache", key[:12])
            loaded = client.deserialize_executable(stored, [self._device], settings)
        else:
            log.info("Compiling program %s through %s", key[:12], self.lowerer)
            loaded = client.compile_and_load(
                self._module(), private.DeviceList((self._device,)), settings
            )
            stored = loaded.serialize()
            cache.store(options.cache_dir, key, stored)
        dump(options.dump_dir, key, "optimised.hlo", lambda: loaded.hlo_modules()[0].to_string())
        return loaded, stored


def _lowered(function: Callable[..., Any], specs: Any) -> Any:
    # Naming a device keeps JAX from starting the user's own backends.
    with jax.enable_x64(True), jax.disable_jit(False), jax.default_device(cpu_device()):
        traced = jax.jit(function, keep_unused=True).trace(*specs)
        return traced.lower(lowering_platforms=("cpu",)).compiler_ir()


def _call_through_bridge(
    island: Island, number: int, types: list[Any], operands: list[Any], token: Any
) -> tuple[list[Any], Any]:
    attrs = attributes(island) | {"opaque_island": number}
    *results, token = custom_call(
        target_name(island.name), attrs, [*types, TOKEN], *operands, token
    )
    return results, token
