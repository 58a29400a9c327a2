"""The disk cache of compiled programs."""

import concurrent.futures
import os

import pytest
import torch
from support import (
    check,
    custom_op,
    python,
)
from torch import Tensor

from opaque_backend.lowering.regions import choose_lowerer
from opaque_backend.program import cache, on_cpu


@pytest.fixture
def compiles(monkeypatch):
    """One entry for each program that is lowered."""
    seen, module = [], on_cpu.CpuExecutable._module
    monkeypatch.setattr(
        on_cpu.CpuExecutable, "_module", lambda *args: seen.append(args) or module(*args)
    )
    # With a trace log listening, every program is lowered for it.
    monkeypatch.setattr(on_cpu, "dump", lambda *_: None)
    return seen


def afresh(function, *args, **options):
    torch.compiler.reset()
    check(function, *args, islands=None, **options)


def test_graphs_that_differ_never_share_a_program(tmp_path, compiles):
    @custom_op()
    def shifted(x: Tensor, by: float) -> Tensor:
        return x + by

    functions = [
        *(
            lambda x, y: x - y,
            lambda x, y: y - x,
            lambda x, y: x * 2.5 - y,
            lambda x, y: x * 3.5 - y,
        ),
        *(lambda x, y: 1 / (x * 0.0), lambda x, y: 1 / (x * -0.0), lambda x, y: x[y.long() % 3]),
        *(lambda x, y: shifted(x, 1.0) * 2, lambda x, y: shifted(x, 2.0) * 2),
        *(lambda x, y: x * torch.tensor([1.0, 2, 3]), lambda x, y: x * torch.tensor([3.0, 2, 1])),
    ]
    for function in functions:
        afresh(function, *torch.rand(2, 3), cache_dir=tmp_path)
    compiles.clear()
    for function in functions:
        afresh(function, *torch.rand(2, 3), cache_dir=tmp_path)
    assert compiles == []


@pytest.mark.parametrize(
    "spoil",
    [
        lambda entry: entry.write_bytes(entry.read_bytes()[:-50]),
        lambda entry: entry.write_bytes(b""),
        lambda entry: entry.chmod(0o666),
    ],
)
def test_damaged_or_shared_entry_is_recompiled(spoil, tmp_path, compiles):
    folder = tmp_path / "a cache é"
    afresh(torch.sin, torch.randn(3), cache_dir=folder)
    (entry,) = folder.glob("*.opaque-program")
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    spoil(entry)
    for _ in range(2):
        afresh(torch.sin, torch.randn(3), cache_dir=folder)
    assert len(compiles) == 2


@pytest.mark.parametrize("setting", [{"force_disable_caches": True}, {"cache_key_tag": "other"}])
def test_torchs_cache_settings_are_honoured(setting, tmp_path, compiles):
    afresh(torch.sin, torch.randn(3), cache_dir=tmp_path)
    with torch.compiler.config.patch(setting):
        afresh(torch.sin, torch.randn(3), cache_dir=tmp_path)
    assert len(compiles) == 2


def test_unusable_disk_costs_only_speed(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    afresh(torch.sin, torch.randn(3), cache_dir=tmp_path / "file" / "below")

    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache, "os", type("Os", (), vars(os) | {"replace": full}))
    afresh(torch.sin, torch.randn(3), cache_dir=tmp_path / "full")
    assert list((tmp_path / "full").iterdir()) == []


def test_cache_is_bounded_and_safe_for_concurrent_writers(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 50_000)
    (tmp_path / "not ours").write_bytes(bytes(100_000))

    def churn(number):
        key = str(number % 20)
        cache.store(tmp_path, key, key.encode() * 5000)
        return cache.load(tmp_path, key) in (None, key.encode() * 5000)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert all(pool.map(churn, range(300)))
    assert 0 < sum(status.st_size for _, status in cache.entries(tmp_path)) <= 50_000
    assert (tmp_path / "not ours").exists()


@pytest.mark.slow
def test_warm_cache_in_a_new_process_needs_no_worker_and_no_lowering(tmp_path):
    script = """
        import psutil, sys, torch
        from opaque_backend.program import on_cpu
        if sys.argv[2] == "warm":
            on_cpu.CpuExecutable._module = None
        model = lambda x: torch.special.bessel_j0(x @ x).softmax(0)
        run = torch.compile(model, backend="opaque_stablehlo", options={"cache_dir": sys.argv[1]})
        x = torch.rand(4, 4)
        torch.testing.assert_close(run(x), model(x))
        children = psutil.Process().children()
        print(sum("opaque_backend.lowering.worker" in child.cmdline() for child in children))
        """
    assert int(python(script, tmp_path, "cold")) == (choose_lowerer("auto") == "torch_xla")
    assert python(script, tmp_path, "warm").strip() == "0"
