"""The torch-xla worker can die at any time, and never outlives its parent."""

import os
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
from support import check, compiled

from opaque_backend.lowering import worker_client

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("lowerer", ["torch_xla"], indirect=True)]


def workers(parent):
    found = []
    for child in psutil.Process(parent).children():
        try:
            found += [child] if "opaque_backend.lowering.worker" in child.cmdline() else []
        except psutil.Error:
            continue
    return found


def killing(times):
    """Kills the next workers as they start."""

    def kill():
        killed, deadline = set(), time.monotonic() + 60
        while len(killed) < times and time.monotonic() < deadline:
            for worker in set(workers(os.getpid())) - killed:
                worker.kill()
                killed.add(worker)
            time.sleep(0.01)

    worker_client.stop_worker()
    thread = threading.Thread(target=kill)
    thread.start()
    return thread


def test_one_death_costs_a_restart(lowerer):
    killer = killing(1)
    check(lambda x: x.sin() * 3, torch.randn(3), lowerer=lowerer, cache_dir=None)
    killer.join()
    (idle,) = workers(os.getpid())
    idle.kill()
    check(lambda x: x.cos() * 3, torch.randn(3), lowerer=lowerer, cache_dir=None)
    assert "torch_xla" not in sys.modules


def test_repeated_deaths_are_a_clear_error(lowerer):
    killer = killing(2)
    with pytest.raises(Exception, match='worker died twice.*"lowerer": "jax"'):
        compiled(lambda x: x.sin() * 3, lowerer=lowerer, cache_dir=None)(torch.randn(3))
    killer.join()
    check(lambda x: x.sin() * 3, torch.randn(3), lowerer=lowerer, cache_dir=None)


@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_worker_ends_with_its_parent(lowerer, ending):
    script = """
import os, sys, time, torch
options = {"lowerer": "torch_xla", "cache_dir": None}
torch.compile(torch.sin, backend="opaque_stablehlo", options=options)(torch.ones(2))
if os.fork() == 0:  # This child keeps the worker's pipes open.
    time.sleep(15)
    os._exit(0)
print(flush=True)
sys.stdin.readline()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        parent.stdout.readline()
        (worker,) = workers(parent.pid)
        if ending == "kill":
            parent.send_signal(signal.SIGKILL)
    deadline = time.monotonic() + 10
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if worker.status() == psutil.STATUS_ZOMBIE:
                raise psutil.NoSuchProcess(worker.pid)
            time.sleep(0.05)
