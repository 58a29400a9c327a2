"""Errors, threads, re-entrancy, forks, and leaving the neighbours alone."""

import concurrent.futures
import contextlib
import contextvars
import gc
import os
import signal
import threading
import traceback
import weakref

import jax
import numpy as np
import pytest
import torch
from support import assert_same, compiled, custom_op, my_op, python, watching
from torch import Tensor

from opaque_backend.runtime.client import TORCH_LIBRARY
from opaque_backend.runtime.thread_pools import threading_for

pytestmark = pytest.mark.semantics


@pytest.mark.parametrize("size", [2, 400])
@pytest.mark.parametrize("error", [KeyError("mine"), KeyboardInterrupt(), SystemExit(3)], ids=repr)
def test_islands_exception_arrives_as_the_same_object(error, size):
    failing, later = [True], []

    @custom_op()
    def fragile(x: Tensor) -> Tensor:
        if failing:
            raise error
        return x + 1

    @custom_op()
    def after(x: Tensor) -> Tensor:
        later.append(1)
        return x + 1

    run, x = compiled(lambda x: after(fragile(x @ x) * 2)), torch.eye(size)
    with pytest.raises(type(error)) as caught:
        run(x)
    assert caught.value is error and not later
    frames = [frame.name for frame in traceback.extract_tb(caught.tb)]
    assert "fragile" in frames
    assert any(name.startswith(f"island {fragile._qualname} (at {__file__}") for name in frames)
    failing.clear()
    assert_same(run(x), (x + 1) * 2 + 1)


def test_cpp_exception_keeps_its_type_and_message(cpp):
    run = compiled(lambda x: cpp.positive(x + 1) * 2)
    with pytest.raises(ValueError, match="needs positive input"):
        run(torch.full([3], -5.0))
    assert_same(run(torch.ones(3)), torch.full([3], 4.0))


def test_ctrl_c_stops_a_loop_that_would_never_end():
    def forever(x, limit):
        loop = torch._higher_order_ops.while_loop
        return loop(
            lambda n, x: n < limit, lambda n, x: (n + 1, my_op(x @ x)), (torch.tensor(0), x)
        )

    run, x = compiled(forever), torch.eye(200)
    run(x, torch.tensor(1))
    # A process started in the background inherits a SIGINT that is ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        run(x, torch.tensor(2**60))
    assert run(x, torch.tensor(3))[0] == 3


def test_islands_run_on_the_calling_thread_with_its_state():
    variable, seen = contextvars.ContextVar("variable"), []

    @custom_op()
    def spy(x: Tensor) -> Tensor:
        seen.append((threading.get_ident(), variable.get(), torch.is_inference_mode_enabled()))
        return x / 400

    run = compiled(lambda x: spy(spy(x @ x) @ x) + spy(x.sin() @ x))

    def call(number):
        variable.set(number)
        with torch.inference_mode():
            for _ in range(5):
                run(torch.ones(400, 400))
        return threading.get_ident(), number, True

    call(-1), seen.clear()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(call, range(4)))
    assert sorted(seen) == sorted(expected * 15)


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.cpu_only
def test_many_threads_share_a_model_whose_island_calls_another(size):
    threads = 40
    inner = compiled(lambda x: my_op(x @ x) @ x / size)

    @custom_op()
    def nested(x: Tensor) -> Tensor:
        return inner(x) + torch.from_numpy(np.array(jax.numpy.cos(x.numpy())))

    def model(x):
        return nested(x @ x / size) * 2

    run, inputs = compiled(model), torch.randn(threads, size, size)
    expected = list(map(model, inputs))
    run(inputs[0])
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        assert_same(list(pool.map(run, [*inputs] * 2)), expected * 2, rtol=1e-4, atol=1e-4)


@pytest.mark.cpu_only
def test_islands_of_many_threads_can_wait_for_each_other():
    threads, barriers = 40, []

    @custom_op()
    def waiting(x: Tensor) -> Tensor:
        for barrier in barriers:
            barrier.wait(60)
        return x + 1

    run = compiled(lambda x: waiting(x * 2) * 2)
    run(torch.zeros(2))
    barriers.append(threading.Barrier(threads))
    with concurrent.futures.ThreadPoolExecutor(threads) as pool:
        results = list(pool.map(run, [torch.full([2], float(n)) for n in range(threads)]))
    assert [result[0].item() for result in results] == [4 * n + 2 for n in range(threads)]


@pytest.mark.cpu_only
def test_island_may_call_the_model_that_it_is_in():
    @custom_op()
    def countdown(x: Tensor) -> Tensor:
        return run(x) if x[0] > 0 else x.clone()

    run = compiled(lambda x: countdown(x - 1) + 2)
    assert run(torch.full([2], 5.0)).tolist() == [10, 10]


@pytest.mark.slow
@pytest.mark.cpu_only
def test_dataloader_workers_forked_after_a_compile():
    printed = python(
        """
        import torch
        def transform(x): return torch.special.bessel_j0(x @ x).sum()
        run = torch.compile(transform, backend="opaque_stablehlo")
        unseen = torch.compile(lambda x: x.cos().sum(), backend="opaque_stablehlo")
        data = torch.rand(4, 300, 300) / 100
        run(data[0])
        class Items(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, at): return run(data[at]) + unseen(data[at])
        settings = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
        loader = torch.utils.data.DataLoader(Items(), **settings)
        for x, got in zip(data, loader):
            torch.testing.assert_close(got[0], run(x) + x.cos().sum())
            print("same")
        """
    )
    assert printed.split() == ["same"] * 4


@pytest.mark.slow
@pytest.mark.cpu_only
def test_forked_child_can_use_the_threads_that_its_parent_parked():
    printed = python(
        """
        import os, signal, torch
        torch.set_num_threads(2)
        run, x = torch.compile(lambda x: x @ x, backend="opaque_stablehlo"), torch.rand(600, 600)
        run(x)
        if not (child := os.fork()):
            signal.alarm(60)
            os._exit(not torch.allclose(run(x).sin(), (x @ x).sin()))
        print(os.waitpid(child, 0)[1], torch.allclose(run(x), x @ x))
        """
    )
    assert printed.split() == ["0", "True"]


@pytest.mark.slow
@pytest.mark.cpu_only
def test_no_global_setting_changes():
    printed = python(
        """
        import logging, os, sys, warnings
        import jax, torch, torch._dynamo, torch._functorch.config, torch._inductor.config
        def model(x): return torch.fft.fft(x.double().sin()).abs().sum()
        torch.compile(model, backend="aot_eager")(torch.ones(4, requires_grad=True)).backward()
        def settings():
            configs = torch._dynamo.config, torch._functorch.config, torch._inductor.config
            return (
                dict(os.environ), os.popen("env").read(), dict(jax.config.values), torch.nn.GRU,
                [config.get_config_copy() for config in configs], list(logging.root.handlers),
                logging.root.level, torch.get_num_threads(), torch.get_rng_state().tolist(),
            )
        before = settings()
        run = torch.compile(model, backend="opaque_stablehlo")
        run(torch.ones(4, requires_grad=True)).backward()
        print(settings() == before, "torch_xla" in sys.modules)
        jax.config.update("jax_num_cpu_devices", 3)  # Refused once JAX's own backends have started.
        print(jax.device_count("cpu"), jax.numpy.ones(1).dtype)
        """
    )
    assert printed.split() == ["True", "False", "3", "float32"]


@pytest.mark.parametrize("training", [False, True])
def test_reset_frees_the_programs(training):
    def model(x):
        return my_op(x @ x).sum()

    with watching() as programs:
        result = compiled(model)(torch.ones(4, 4, requires_grad=training))
        if training:
            result.backward()
    alive = list(map(weakref.ref, programs))
    del programs, result
    torch.compiler.reset()
    gc.collect(), gc.collect()
    assert [ref() for ref in alive] == [None] * (1 + training)


@pytest.mark.cpu_only
@pytest.mark.parametrize("fails", [False, True])
def test_islands_and_the_caller_get_the_threads_that_are_parked_for_xla(fails):
    seen = []

    @custom_op()
    def spy(x: Tensor) -> Tensor:
        seen.append(TORCH_LIBRARY.omp_in_parallel())
        if fails:
            raise KeyError("on purpose")
        return x.sin()

    run = compiled(lambda x: spy(spy(x @ x) @ x) @ x)
    with watching() as programs, pytest.raises(KeyError) if fails else contextlib.nullcontext():
        run(torch.eye(400))
    assert threading_for(programs[0].plan).parks_torch
    assert [*seen, TORCH_LIBRARY.omp_in_parallel()] == [0] * (3 - fails)


@pytest.mark.slow
@pytest.mark.cpu_only
def test_xlas_thread_pool_follows_torchs():
    printed = python(
        """
        import glob, torch
        torch.set_num_threads(1)
        run = torch.compile(torch.mm, backend="opaque_stablehlo", options={"lowerer": "jax"})
        run(*torch.ones(2, 300, 300))
        print(sum("XLAEigen" in open(name).read() for name in glob.glob("/proc/self/task/*/comm")))
        """
    )
    assert int(printed) == 1
