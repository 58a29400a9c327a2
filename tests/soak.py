"""Long runs that look for wrong results, hangs and leaks.

python tests/soak.py [calls] [compiles] [cache] [--share 0.1]
"""

import argparse
import collections
import concurrent.futures
import contextlib
import faulthandler
import gc
import itertools
import multiprocessing
import os
import random
import resource
import signal
import tempfile
import threading
from pathlib import Path

import psutil
import torch
from support import compiled, custom_op, my_op, watching
from torch.fx.experimental.proxy_tensor import make_fx

from opaque_backend.backend import opaque_stablehlo
from opaque_backend.errors import BadDataError

THREADS, PROCESSES = 8, 4
# Growth from the end of the first third of a run to its end.
ALLOWED = {"MiB": 32, "threads": 2, "files": 0}
_HANG_SECONDS = 1200


def _usage():
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children()]
    return {
        "MiB": sum(process.memory_info().rss for process in family) >> 20,
        "threads": sum(process.num_threads() for process in family),
        "files": sum(process.num_fds() for process in family),
    }


def _in_thirds(work, count):
    work(count // 3)
    early = _usage()
    work(count - count // 3)
    growth = {name: now - early[name] for name, now in _usage().items()}
    assert all(growth[name] <= ALLOWED[name] for name in growth), f"{early} grew by {growth}"
    return f"{early} grew by {growth}"


@contextlib.contextmanager
def _interrupts():
    """They strike only this package's frames and an island's. Torch's do not survive one."""
    done = threading.Event()

    def handle(_, frame):
        module = frame.f_globals.get("__name__") or frame.f_code.co_filename.strip("<>")
        if module.startswith(("opaque_backend", "support")):
            raise KeyboardInterrupt

    def send():
        while not done.wait(random.uniform(0, 0.01)):
            os.kill(os.getpid(), signal.SIGINT)

    before, sender = signal.signal(signal.SIGINT, handle), threading.Thread(target=send)
    sender.start()
    try:
        yield
    finally:
        done.set(), sender.join()
        signal.signal(signal.SIGINT, before)


def _unguarded(function, *examples):
    """Compiled without Dynamo, whose guards fail now and then under threads, on any backend."""
    return opaque_stablehlo(make_fx(function, tracing_mode="fake")(*examples), examples)


def calls(share):
    # XLA hands the second size to its own threads. The third parks torch's, and reuses results.
    inputs, moods = [torch.randn(n, n) for n in (4, 96, 184)], list(map(torch.tensor, range(4)))
    inner = {len(x): _unguarded(lambda x: my_op(x @ x / len(x)) + 1, x) for x in inputs}

    @custom_op()
    def moody(x: torch.Tensor, mood: torch.Tensor) -> torch.Tensor:
        if mood == 1:
            raise KeyError("injected")
        return inner[len(x)](x) if mood == 2 else x + 1

    def model(x, mood):
        rows = x[(mood == 3) * len(x) + torch.arange(len(x))]
        return my_op(torch.special.bessel_j0(moody(rows @ x / len(x), mood) * 2) @ x)

    runs, seen = [_unguarded(model, x, moods[0]) for x in inputs], collections.Counter()
    expected = [{mood: model(x, moods[mood]) for mood in (0, 2)} for x in inputs]

    def call():
        at, mood = random.choice([0, 1] * 10 + [2]), random.choice([0] * 7 + [1, 2, 3])
        try:
            result = runs[at](inputs[at], moods[mood])
        except KeyboardInterrupt:
            return "interrupted"
        except (KeyError, BadDataError) as error:
            assert type(error) is {1: KeyError, 3: BadDataError}[mood]
            return "raised"
        assert torch.allclose(result, expected[at][mood], atol=1e-4)
        return "nested" if mood else "plain"

    def repeat(count):
        return collections.Counter(call() for _ in range(count // THREADS))

    def work(count):
        with _interrupts(), concurrent.futures.ThreadPoolExecutor(THREADS - 1) as pool:
            others = [pool.submit(repeat, count) for _ in range(THREADS - 1)]
            for outcomes in [repeat(count), *(other.result() for other in others)]:
                seen.update(outcomes)

    growth = _in_thirds(work, int(100_032 * share))
    assert len(seen) == 4, seen
    return f"{dict(seen)}; {growth}"


def _compile_and_check(number, **options):
    def model(x):
        return my_op(x @ x * (1 + number / 1000)).cos()

    torch.compiler.reset()
    x = torch.randn(64, 64) / 8
    with watching() as programs:
        torch.testing.assert_close(compiled(model, **options)(x), model(x))
    assert programs.ops == ["mylib::my_op"]


def compiles(share):
    numbers = itertools.count()

    def work(count):
        for number in itertools.islice(numbers, count):
            _compile_and_check(number, cache_dir=None)

    return _in_thirds(work, int(300 * share))


def _share_cache(folder, numbers, file_limit):
    if file_limit:
        # The kernel then kills this process in the middle of its first write of an entry.
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
    for number in numbers:
        _compile_and_check(number, cache_dir=folder, lowerer="jax")


def cache(share):
    context, rounds = multiprocessing.get_context("forkserver"), max(int(10 * share), 1)
    context.set_forkserver_preload(["support", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        for done in range(rounds):
            numbers = range(5 * done + 5)
            limits = [random.randrange(100, 2000) if at % 2 else 0 for at in range(PROCESSES)]
            # Only the doomed compile a negative number, so that each of them must write.
            orders = [[*random.sample(numbers, 5), *numbers[-5:], *[-1] * bool(n)] for n in limits]
            processes = [
                context.Process(target=_share_cache, args=(folder, order, limit))
                for order, limit in zip(orders, limits, strict=True)
            ]
            for process in processes:
                process.start()
            for process, limit in zip(processes, limits, strict=True):
                process.join()
                assert process.exitcode == (-signal.SIGXFSZ if limit else 0)
        _share_cache(folder, numbers, 0)
        torn = len(list(Path(folder).glob("draft-*")))
    assert torn == rounds * PROCESSES // 2
    return f"{len(numbers)} programs stayed right beside {torn} torn writes"


def main():
    parts = {part.__name__: part for part in (calls, compiles, cache)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=[*parts, []])
    parser.add_argument("--share", type=float, default=1.0, help="how much of the full run to do")
    given = parser.parse_args()
    for name in given.parts or parts:
        faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
        print(f"{name}: {parts[name](given.share)}", flush=True)


if __name__ == "__main__":
    main()
