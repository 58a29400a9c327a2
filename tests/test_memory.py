"""The memory that programs reuse and save."""

import concurrent.futures
import gc

import pytest
import torch
from jax.extend.core import Jaxpr
from support import (
    assert_same,
    check,
    compiled,
    my_op,
)

import opaque_backend as ob
from opaque_backend.program import donation, on_cpu
from opaque_backend.runtime import spares


def test_dead_results_are_reused_and_live_ones_never():
    run, inputs = compiled(lambda x: (x.sin(), x.cos())), torch.randn(6, 100_000)
    kept = [run(x)[0][5:] for x in inputs[:3]]
    addresses = [{result.data_ptr() for result in run(x)} for x in inputs]
    assert all(found == addresses[0] for found in addresses) and spares.SPARES.nbytes
    assert_same(kept, [x.sin()[5:] for x in inputs[:3]])


def test_spare_memory_is_bounded_and_goes_with_the_program(monkeypatch):
    run, x = compiled(lambda x: x.sin()), torch.randn(100_000)
    run(x)
    monkeypatch.setattr(spares, "MAX_BYTES", 3 * x.nbytes)
    assert_same([run(x) for _ in range(20)], [x.sin()] * 20)
    del run
    assert spares.SPARES.nbytes == 3 * x.nbytes
    torch.compiler.reset()
    gc.collect()
    assert spares.SPARES.nbytes == 0


def test_large_temporaries_use_spare_memory_from_many_threads():
    def model(x):
        return my_op((x @ x.t()).softmax(0) @ x).sum(0)

    run, inputs = compiled(model), torch.randn(12, 1100, 8)
    (program,) = check(model, inputs[0], islands=[my_op], tolerance=1e-3)
    assert len(donation.donated_types(program.plan)) == 4
    run(inputs[0])
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(run, inputs)), list(map(model, inputs)), rtol=1e-3, atol=1e-3)


def test_factor_that_a_product_broadcasts_uses_spare_memory():
    weights, x = torch.randn(50, 16, 32), torch.randn(48, 1, 32, 2)
    (program,) = check(torch.matmul, weights, x, tolerance=1e-4)
    sizes = [type.nbytes for type in donation.donated_types(program.plan).values()]
    assert 48 * weights.nbytes in sizes


def test_training_recomputes_rather_than_saves():
    x = torch.randn(100, requires_grad=True)
    forward, _ = check(lambda x: x.sin().cos().sin().cos().sum(), x)
    assert len(forward.plan.block.outputs) == 1


def test_program_with_many_temporaries_is_rescheduled(monkeypatch):
    sizes, measure = [], on_cpu._temporary_bytes
    monkeypatch.setattr(on_cpu, "MAX_REUSED_BYTES", 1000)
    monkeypatch.setattr(on_cpu, "_temporary_bytes", lambda x: sizes.append(measure(x)) or sizes[-1])

    def model(x, weights):
        return [(x @ weight).sin().sum(1) @ x for weight in weights]

    weights = [torch.randn(8, 200) for _ in range(6)]
    (program,) = check(model, torch.randn(300, 8), weights, cache_dir=None, tolerance=1e-3)
    assert measure(program._runner._copies[0]._loaded) == min(sizes) < max(sizes) / 2


@pytest.mark.parametrize("route", ["cpu", "device", "export"])
def test_jax_keeps_nothing_of_a_freed_program(route, device):
    def traces_left(scale):
        def model(x):
            return (x @ x * scale).cos()

        x, options = torch.ones(4, 4), {"device": device} if route == "device" else {}
        if route == "export":
            ob.export(model, (x,))
        else:
            compiled(model, cache_dir=None, **options)(x)
        torch.compiler.reset()
        gc.collect()
        gc.collect()
        return sum(type(found) is Jaxpr for found in gc.get_objects())

    _, early, _, late = map(traces_left, (2.5, 3.5, 4.5, 5.5))
    assert late <= early
