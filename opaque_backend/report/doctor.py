"""`python -m opaque_backend doctor`: what is installed, and whether it works."""

import importlib.metadata
import platform
import time
from typing import Any

import jax
import numpy as np
import torch

import opaque_backend as ob
from opaque_backend.errors import UnavailableError
from opaque_backend.lowering.regions import choose_lowerer
from opaque_backend.options import Options
from opaque_backend.program import cache


def doctor() -> bool:
    """Prints its findings, and returns whether every usable lowerer passed the self-test."""
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}")
    for name in ("opaque_backend", "torch", "jax", "jaxlib"):
        print(name, importlib.metadata.version(name))
    print(
        "Devices:", ", ".join(map(str, jax.devices())), f"({torch.get_num_threads()} CPU threads)"
    )
    folder = Options().cache_dir
    sizes = [status.st_size for _, status in cache.entries(folder)] if folder else []
    print(
        f"Cache: {folder}, {len(sizes)} entries, {sum(sizes) >> 20} of {cache.MAX_BYTES >> 20} MiB"
    )
    print("Default lowerer:", choose_lowerer("auto"))
    return all([_self_test("jax"), _self_test("torch_xla")])


def _self_test(lowerer: str) -> bool:
    island = ob.opaque(lambda x: np.tanh(x.numpy()))

    def model(x: torch.Tensor) -> torch.Tensor:
        return island((x @ x).sin()).cos()

    x, start = torch.linspace(-1, 1, 16).view(4, 4), time.perf_counter()
    try:
        options: dict[str, Any] = {"lowerer": choose_lowerer(lowerer), "cache_dir": None}
        run = torch.compile(model, backend="opaque_stablehlo", fullgraph=True, options=options)
        torch.testing.assert_close(run(x), model(x))
    except UnavailableError as error:
        print(f"Self-test through {lowerer}: skipped. {error}")
    except Exception as error:
        print(f"Self-test through {lowerer}: FAILED. {type(error).__name__}: {error}")
        return False
    else:
        print(f"Self-test through {lowerer}: passed in {time.perf_counter() - start:.1f} s")
    return True
