"""Compile time and memory against graph size, the warm disk cache, and ever-changing shapes."""

import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch

from benchmarks import ops, workloads
from benchmarks.peak import processor


def _first_call(model, *inputs, **options):
    """Seconds in all, seconds after tracing, and MiB gained."""
    from opaque_backend import backend
    from opaque_backend.program.specialise import CompiledGraph

    ours, compile_graph = [], CompiledGraph._compile

    def timed(*args):
        start = time.perf_counter()
        executable = compile_graph(*args)
        ours.append(time.perf_counter() - start)
        return executable

    CompiledGraph._compile = timed
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    with torch.no_grad():
        result = torch.compile(model, backend=backend.opaque_stablehlo, options=options)(*inputs)
        seconds = time.perf_counter() - start
        torch.testing.assert_close(result, model(*inputs), rtol=1e-3, atol=1e-3)
    gained = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024 - before / 2**20
    return f"{seconds:.1f} s, of which {sum(ours):.1f} s after tracing; {gained:.0f} MiB"


def many_nodes(count):
    def model(x, w):
        for _ in range(count // 4):
            x = (x @ w).tanh() * 0.5 + x
        return x

    return _first_call(model, torch.randn(8, 16), torch.randn(16, 16) / 100, cache_dir=None)


def many_islands(count):
    return _first_call(workloads.Chain(ops.softsign, count), torch.randn(8, 8), cache_dir=None)


def minilm(cache_dir):
    case = workloads.build("minilm")
    return _first_call(case.model, *case.inputs, cache_dir=cache_dir)


@torch.no_grad()
def changing_lengths(count):
    model = workloads.build("minilm").model
    run = torch.compile(model, backend="opaque_stablehlo")
    lengths = random.Random(0).sample(range(8, 10 + count + 8), count + 2)
    totals, memory = {model: 0.0, run: 0.0}, []
    for number, length in enumerate(lengths):
        inputs, results = (
            (workloads.tokens(1, length), torch.ones(1, length, dtype=torch.int64)),
            [],
        )
        for contender in (model, run)[:: 1 if number % 2 else -1]:
            start = time.perf_counter()
            results.append(contender(*inputs))
            totals[contender] += (time.perf_counter() - start) * (number >= 2)
        torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)
        memory.append(psutil.Process().memory_info().rss / 2**20)
    return (
        f"{totals[run] / totals[model]:.2f}x eager's time; {memory[-1] - memory[2]:.0f} MiB gained"
    )


def main():
    print(processor())
    with tempfile.TemporaryDirectory() as cache:
        for title, job, argument in [
            ("2,000 nodes", many_nodes, 2000),
            ("20,000 nodes", many_nodes, 20000),
            ("100 islands", many_islands, 100),
            ("1,000 islands", many_islands, 1000),
            ("MiniLM, empty cache", minilm, cache),
            ("MiniLM, warm cache", minilm, cache),
            ("MiniLM, 200 lengths", changing_lengths, 200),
        ]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(f"{title}: {process.submit(job, argument).result()}", flush=True)


if __name__ == "__main__":
    main()
