"""Keeps torch's OpenMP threads and XLA's from competing.

After a parallel op torch's threads spin for milliseconds, on the cores that XLA needs. So the
bridge parks them while XLA runs. Ending them instead would be worse: a new one often starts on
its creator's core, and stalls the next op for several scheduler ticks.
"""

import itertools
from typing import NamedTuple

import torch

from opaque_backend.graph.cost import core_seconds
from opaque_backend.graph.placement import FASTER_IN_ATEN
from opaque_backend.graph.plan import Control, Island, Plan

# A stay in XLA shorter than this would not pay for waking more threads.
_SHORT_STAY_SECONDS = 300e-6
_PARKED_STAY_SECONDS = 50e-6


class Threading(NamedTuple):
    xla_threads: int
    parks_torch: bool


def threading_for(plan: Plan) -> Threading:
    """XLA gets as many threads as torch has, or one for short stays between ATen's kernels."""
    steps = plan.block.steps
    on_host = (isinstance(step, Island) for step in steps)
    stays = sum(not island for island, _ in itertools.groupby(on_host))
    seconds = sum(core_seconds(step) for step in plan.regions) / max(stays, 1)
    shared = any(island.reason == FASTER_IN_ATEN for island in plan.islands)
    loops = any(isinstance(step, Control) for step in steps)
    if shared and seconds <= _SHORT_STAY_SECONDS and not loops:
        return Threading(1, False)
    return Threading(torch.get_num_threads(), seconds > _PARKED_STAY_SECONDS)
