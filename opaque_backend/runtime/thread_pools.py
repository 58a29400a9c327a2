"""Keeps torch's OpenMP threads from competing with XLA's.

After a parallel op they spin for several milliseconds, waiting for the next. XLA then runs at
about half speed. Dismissing them costs a restart later, so it is done only before long work.
"""

import functools
import itertools
from collections.abc import Callable

import torch

from opaque_backend.graph.cost import core_seconds
from opaque_backend.graph.plan import Island, Plan, Region
from opaque_backend.runtime.client import TORCH_LIBRARY

_RESTART_SECONDS_PER_THREAD = 100e-6
_SOFT_PAUSE = 1

_pause = getattr(TORCH_LIBRARY, "omp_pause_resource_all", None)
dismiss_torch_threads: Callable[[], object] = functools.partial(_pause or int, _SOFT_PAUSE)


def before_long_work(plan: Plan) -> set[Island | None]:
    """The islands after which XLA works for long. None stands for the start of the program."""
    threads, found, last = torch.get_num_threads(), set(), None
    for on_host, steps in itertools.groupby(plan.block.walk(), lambda s: isinstance(s, Island)):
        if on_host:
            *_, last = steps
            continue
        regions = [step for step in steps if isinstance(step, Region)]
        if sum(map(core_seconds, regions)) / threads > _RESTART_SECONDS_PER_THREAD * threads:
            found.add(last)
    return found  # type: ignore[return-value]
