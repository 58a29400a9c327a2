"""What an island costs beyond its body, in a chain of 40, and what a thread handoff costs."""

import statistics

import torch

from benchmarks import ops
from benchmarks.contenders import median_seconds
from benchmarks.peak import processor
from benchmarks.workloads import Chain


def _compiled(model, x, **options):
    torch.compiler.reset()
    run = torch.compile(model, backend="opaque_stablehlo", options=options)
    torch.testing.assert_close(run(x), model(x))
    return lambda: run(x)


def _microseconds(runs):
    turns = [[median_seconds(run) * 1e6 for run in runs] for _ in range(5)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def _bound(model, x, **options):
    """The compiled graph alone, so that several can be alive at once."""
    from opaque_backend.report.session import observing

    calls = []
    with observing(
        lambda _, executable, inputs: calls.append((executable, inputs[:])) or executable(inputs)
    ):
        _compiled(model, x, **options)
    executable, inputs = calls[0]
    return lambda: executable(inputs)


def main():
    torch.set_grad_enabled(False)
    x, body = torch.randn(8, 8), ops.softsign._init_fn
    chains = [_bound(Chain(op, n), x) for op in (ops.softsign, ops.cpp_squash()) for n in (1, 41)]
    runs = [*chains, lambda: body(x), lambda: x.clamp(-1, 1), _bound(Chain(torch.sin, 1), x)]
    python_1, python_41, cpp_1, cpp_41, python_body, cpp_body, no_island = _microseconds(runs)
    python_each = (python_41 - python_1) / 40
    print(processor())
    print(
        f"Python island and a multiply-add, beyond its body of {python_body:.1f} us: {python_each - python_body:.1f} us"
    )
    print(
        f"C++ island and a multiply-add, body included (from Python: {cpp_body:.1f} us): {(cpp_41 - cpp_1) / 40:.1f} us"
    )
    print(
        f"Handoff to the calling thread and back, once a call: {python_1 - python_each - no_island:.1f} us"
    )


if __name__ == "__main__":
    main()
