"""The black boxes that the benchmarks call."""

import functools
import os
import sys

import numpy as np
import torch
from torch.utils.cpp_extension import load_inline


@torch.library.custom_op("bench::softsign", mutates_args=())
def softsign(x: torch.Tensor) -> torch.Tensor:
    values = x.numpy()
    return torch.from_numpy(values / (1 + np.abs(values)))


softsign.register_fake(torch.empty_like)


@torch.library.custom_op("bench::route", mutates_args=())
def route(scores: torch.Tensor, capacity: int) -> torch.Tensor:
    """For each expert, the tokens that it scores highest."""
    return torch.from_numpy(np.argpartition(-scores.numpy().T, capacity)[:, :capacity].copy())


route.register_fake(lambda scores, capacity: scores.new_empty(scores.shape[1], capacity).long())

_CPP = """
#include <ATen/core/Tensor.h>
#include <torch/library.h>
TORCH_LIBRARY(bench_cpp, m) { m.def("squash(Tensor x) -> Tensor"); }
TORCH_LIBRARY_IMPL(bench_cpp, CPU, m) {
  m.impl("squash", [](const at::Tensor& x) { return x.clamp(-1, 1); });
}
"""


@functools.cache
def cpp_squash():
    os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)  # for ninja
    name = "bench_ops_" + "".join(filter(str.isalnum, torch.__version__))
    load_inline(name, _CPP, is_python_module=False, no_implicit_headers=True)
    torch.library.register_fake("bench_cpp::squash", torch.empty_like)
    return torch.ops.bench_cpp.squash
