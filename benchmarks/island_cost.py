"""What an island costs beyond its body, in a chain of 40, and what a thread handoff costs."""

import statistics

import jax
import numpy as np
import torch

from benchmarks import ops
from benchmarks.contenders import median_seconds
from benchmarks.peak import processor
from benchmarks.workloads import Chain
from opaque_backend.report.session import observing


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
    calls = []
    with observing(
        lambda _, executable, inputs: calls.append((executable, inputs[:])) or executable(inputs)
    ):
        _compiled(model, x, **options)
    executable, inputs = calls[0]
    return lambda: executable(inputs)


def _host_route(shape):
    """One island and a multiply-add on a JAX device, beside `jax.pure_callback`."""
    x, device = torch.randn(shape), jax.devices()[0]

    def plain(length):
        def chain(x):
            for _ in range(length):
                x = (
                    jax.pure_callback(lambda x: np.asarray(x) / (1 + np.abs(np.asarray(x))), x, x)
                    * 1.5
                    + 0.25
                )
            return x

        run = jax.jit(chain)
        return lambda: np.asarray(run(jax.device_put(x.numpy(), device)))

    ours = [_bound(Chain(ops.softsign, length), x, device=device) for length in (1, 11)]
    transfers = _bound(Chain(torch.neg, 1), x, device=device)
    ours_1, ours_11, jax_1, jax_11, crossing = _microseconds(
        [*ours, plain(1), plain(11), transfers]
    )
    print(
        f"Host island on {shape}, body included: {(ours_11 - ours_1) / 10:.0f} us; pure_callback: "
        f"{(jax_11 - jax_1) / 10:.0f} us; a call that only transfers it in and out: "
        f"{crossing:.0f} us"
    )


def main():
    torch.set_grad_enabled(False)
    x, body = torch.randn(8, 8), ops.softsign._init_fn
    chains = [_bound(Chain(op, n), x) for op in (ops.softsign, ops.cpp_squash()) for n in (1, 41)]
    runs = [*chains, lambda: body(x), lambda: x.clamp(-1, 1), _bound(Chain(torch.sin, 1), x)]
    python_1, python_41, cpp_1, cpp_41, python_body, cpp_body, no_island = _microseconds(runs)
    python_each = (python_41 - python_1) / 40
    print(processor())
    print(
        f"Python island and a multiply-add, beyond its body of {python_body:.1f} us: "
        f"{python_each - python_body:.1f} us"
    )
    print(
        f"C++ island and a multiply-add, body included (from Python: {cpp_body:.1f} us): "
        f"{(cpp_41 - cpp_1) / 40:.1f} us"
    )
    print(
        "Handoff to the calling thread and back, once a call: "
        f"{python_1 - python_each - no_island:.1f} us"
    )
    _host_route((8, 8))
    _host_route((512, 1024))


if __name__ == "__main__":
    main()
