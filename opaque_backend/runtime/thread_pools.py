"""Keeps torch's OpenMP threads from competing with XLA's.

After a parallel op they spin for several milliseconds, waiting for the next. XLA then runs at
about half speed. Dismissing them costs a restart later, so it is done only before long work.
"""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch

from opaque_backend.graph.cost import core_seconds
from opaque_backend.graph.placement import FASTER_IN_ATEN
from opaque_backend.graph.plan import Control, Island, Plan, Region
from opaque_backend.runtime.client import TORCH_LIBRARY

_RESTART_SECONDS_PER_THREAD = 100e-6
_SHORT_STAY_SECONDS = 300e-6
_SOFT_PAUSE = 1

_pause = getattr(TORCH_LIBRARY, "omp_pause_resource_all", None)
dismiss_torch_threads: Callable[[], object] = functools.partial(_pause or int, _SOFT_PAUSE)


def _stays_in_xla(plan: Plan) -> Iterator[tuple[Island | None, float]]:
    """Each stay's length on one core, after the island before it or else None."""
    last = None
    for on_host, steps in itertools.groupby(plan.block.walk(), lambda s: isinstance(s, Island)):
        if on_host:
            *_, last = (step for step in steps if isinstance(step, Island))
        else:
            yield last, sum(core_seconds(step) for step in steps if isinstance(step, Region))


def xla_threads(plan: Plan) -> int:
    """As many as torch has. But one is faster for short stays between ATen's parallel kernels."""
    stays = [seconds for _, seconds in _stays_in_xla(plan)]
    shared = any(island.reason == FASTER_IN_ATEN for island in plan.islands)
    loops = any(isinstance(step, Control) for step in plan.block.steps)
    short = sum(stays) <= len(stays) * _SHORT_STAY_SECONDS
    return 1 if shared and short and not loops else torch.get_num_threads()


def before_long_work(plan: Plan) -> set[Island | None]:
    """The islands after which XLA works for long. None stands for the start of the program."""
    threads = xla_threads(plan)
    long = _RESTART_SECONDS_PER_THREAD * threads**2
    return {island for island, seconds in _stays_in_xla(plan) if threads > 1 and seconds > long}
