"""Keeps torch's OpenMP threads and XLA's from competing.

After a parallel op torch's threads spin for milliseconds, and XLA runs at about half speed. So
the side with little to do gets one thread. Ending torch's threads instead would be worse: a new
one often starts on its creator's core, and stalls the next op for several scheduler ticks.
"""

import contextlib
import itertools
from collections.abc import Iterator

import torch

from opaque_backend.graph.cost import core_seconds
from opaque_backend.graph.placement import FASTER_IN_ATEN, ON_ONE_THREAD
from opaque_backend.graph.plan import Control, Island, Plan, Region
from opaque_backend.runtime.client import TORCH_LIBRARY

_SHORT_STAY_SECONDS = 300e-6


def xla_threads(plan: Plan) -> int:
    """As many as torch has, or one for short stays between ATen's parallel kernels."""
    steps = plan.block.steps
    stays = sum(
        not on_host for on_host, _ in itertools.groupby(isinstance(s, Island) for s in steps)
    )
    seconds = sum(core_seconds(step) for step in steps if isinstance(step, Region))
    shared = any(island.reason == FASTER_IN_ATEN for island in plan.islands)
    loops = any(isinstance(step, Control) for step in steps)
    short = seconds <= stays * _SHORT_STAY_SECONDS
    return 1 if shared and short and not loops else torch.get_num_threads()


def wants_one_torch_thread(plan: Plan) -> bool:
    """Never where an op of the user's could see it."""
    reasons = {island.reason for island in plan.islands}
    return reasons == {ON_ONE_THREAD} and hasattr(TORCH_LIBRARY, "omp_set_num_threads")


@contextlib.contextmanager
def one_torch_thread() -> Iterator[None]:
    """For the calling thread alone, unlike `torch.set_num_threads`."""
    threads = torch.get_num_threads()
    try:
        TORCH_LIBRARY.omp_set_num_threads(1)
        yield
    finally:
        TORCH_LIBRARY.omp_set_num_threads(threads)
