"""Devices that do not share torch's memory. `--device` runs the semantics suite on one too."""

import copy

import jax
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compiled, custom_op, my_op, stablehlo_ops, watching
from torch import Tensor, nn

import opaque_backend as ob
from opaque_backend.errors import IslandError, UnavailableError
from opaque_backend.program import devices

pytestmark = pytest.mark.semantics


def test_everything_lowers_and_islands_take_the_host_route(device, lowerer):
    conv = nn.Conv2d(8, 8, 3).requires_grad_(False)

    def model(x):
        return my_op(conv(x)).topk(2)[0]

    programs = check(
        model, torch.randn(2, 8, 32, 32), islands=[my_op], device=device, lowerer=lowerer
    )
    assert [island.route for island in programs.islands] == ["host"]
    assert {"convolution", "sort"} <= set(stablehlo_ops(programs.text))
    assert {
        d for s in jax.tree.leaves(programs[0].compiled.input_shardings) for d in s.device_set
    } == {device}


def test_draws_are_in_the_program_and_every_size_is_specialised(device):
    options = {"device": device}
    run = torch.compile(
        lambda x: F.dropout(x).sum(), backend="opaque_stablehlo", dynamic=True, options=options
    )
    with watching() as programs:
        totals = [run(torch.ones(size)).item() for size in (1000, 2000, 1000)]
    assert totals == pytest.approx([1000, 2000, 1000], rel=0.2)
    assert programs.ops == [] and len(set(programs)) == 2


@pytest.mark.parametrize(
    ("setting", "precision"), [("highest", "HIGHEST"), ("high", "HIGH"), ("medium", "DEFAULT")]
)
def test_matmul_precision_follows_torch(setting, precision, lowerer):
    torch.set_float32_matmul_precision(setting)
    try:
        text = ob.export(
            torch.mm, tuple(torch.randn(2, 3, 3)), device="tpu", lowerer=lowerer
        ).as_text()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert f"precision = [{precision}, {precision}]" in text or (
        precision == "DEFAULT" and "HIGH" not in text
    )


def wide(x):
    return (x.sin().double() + 1e-12).cumsum(0), (x.double() * 3).float().cos()


def test_what_a_device_lacks_stays_on_the_host(device, monkeypatch):
    monkeypatch.setitem(devices.LACKING_DTYPES, device.platform, devices.LACKING_DTYPES["tpu"])
    programs = check(wide, torch.zeros(3), islands=None, device=device, tolerance=1e-6)
    assert "f64" not in programs.text and "sine" in programs.text
    assert {island.reason for island in programs.islands} == {
        "no lowering: the device lacks 64-bit floats"
    }
    assert compiled(wide, device=device)(torch.zeros(3))[0][0].item() == 1e-12


def test_file_with_float64_regions_is_refused_by_a_device_without_them(
    device, monkeypatch, tmp_path
):
    ob.export(wide, (torch.zeros(3),)).save(tmp_path / "file")
    monkeypatch.setitem(devices.LACKING_DTYPES, device.platform, devices.LACKING_DTYPES["tpu"])
    with pytest.raises(UnavailableError, match="computes in torch.float64"):
        ob.load(tmp_path / "file", device=device)(torch.zeros(3))
    ob.export(lambda x: x.double().sin().float(), (torch.zeros(3),), device=device).save(
        tmp_path / "file"
    )
    assert ob.load(tmp_path / "file", device=device)(torch.zeros(3)).tolist() == [0, 0, 0]


def test_export_for_a_tpu_needs_none(lowerer, tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, 16, activation=my_op).train()

    def model(x):
        return layer(x), wide(x)

    x = torch.randn(5, 2, 8)
    text = ob.export(model, (x,), device="tpu", lowerer=lowerer).as_text()
    assert "xf64>" not in text
    assert {op for op in stablehlo_ops(text) if op[0] == "@" and "aten" not in op} == {
        "@mylib.my_op"
    }
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0


def test_missing_device_names_the_command(monkeypatch):
    def none(backend):
        raise RuntimeError(f"Unknown backend {backend}")

    # Asking JAX for real would load libtpu where it is installed.
    monkeypatch.setattr(jax, "local_devices", none)
    with pytest.raises(Exception, match=r"no 'tpu' device.*pip install \"jax\[tpu\]\""):
        compiled(torch.sin, device="tpu")(torch.ones(2))


def test_report_counts_the_bytes_that_cross(device):
    model, x = nn.Linear(100, 10).requires_grad_(False), torch.randn(2, 100)
    weights, activations = 1010 * 4, 20 * 4

    def function(x):
        return my_op(model(x)) * 2

    assert ob.explain(function, device=device)(x).transfers == (
        weights + 800 + activations,
        2 * activations,
    )
    report = ob.explain(function, device=device, freeze=True)(x)
    assert report.transfers == (800 + activations, 2 * activations)
    assert "sends 880 bytes to the device and 160 back" in str(report)


@pytest.fixture
def uploads(monkeypatch):
    shapes, upload = [], jax.make_array_from_callback
    monkeypatch.setattr(
        jax,
        "make_array_from_callback",
        lambda shape, *rest: shapes.append(shape) or upload(shape, *rest),
    )
    return shapes


def test_frozen_weights_are_sent_once(device, uploads):
    model, x = nn.Linear(100, 10, bias=False).requires_grad_(False), torch.randn(2, 100)
    run = compiled(model, device=device, freeze=True)
    for _ in range(3):
        assert_same(run(x), model(x))
    assert sorted(uploads) == [(2, 100)] * 3 + [(10, 100)]


class TrainingStep(nn.Module):
    """Forward, backward and SGD with momentum."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 16), nn.Linear(16, 1)
        for number, weight in enumerate(self.parameters()):
            self.register_buffer(f"momentum{number}", torch.zeros_like(weight))

    def forward(self, x, y):
        loss = F.mse_loss(self.second(my_op(self.first(x))), y)
        grads = torch.autograd.grad(loss, list(self.parameters()))
        with torch.no_grad():
            for weight, momentum, grad in zip(
                self.parameters(), self.buffers(), grads, strict=True
            ):
                weight.sub_(momentum.mul_(0.9).add_(grad), alpha=0.05)
        return loss.detach()


def test_training_step_keeps_its_state_on_the_device(device, uploads, tmp_path):
    model, x, y = TrainingStep(), torch.randn(8, 4), torch.randn(8, 1)
    eager = copy.deepcopy(model)
    ob.export(model, (x, y)).save(tmp_path / "step")
    step = ob.load(tmp_path / "step", device=device)
    losses = torch.stack([step(x, y) for _ in range(10)])
    assert_same(losses, torch.stack([eager(x, y) for _ in range(10)]))
    assert losses[-1] < losses[0] * 0.8
    assert len(uploads) == 8 + 2 * 10
    assert_same(step.weights, dict(eager.state_dict()))
    hidden = 8 * 16 * 4
    assert ob.explain(step)(x, y).transfers == (x.nbytes + y.nbytes + hidden, hidden + 4)


def test_failed_step_loses_no_state(device):
    x, y = torch.randn(8, 4), torch.randn(8, 1)
    model = TrainingStep()
    step = ob.export(model, (x, y), device=device)
    step(x, y)
    ob.register_callback(my_op, lambda x: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            step(x, y)
    finally:
        ob.register_callback(my_op, None)
    assert_same(step(x, y), [model(x, y) for _ in range(2)][-1])


def test_island_that_needs_the_busy_device_gets_an_error_not_a_hang(device):
    inner = compiled(torch.sin, device=device)

    @custom_op()
    def nested(x: Tensor) -> Tensor:
        return inner(x)

    with pytest.raises(IslandError, match="busy waiting for it"):
        compiled(lambda x: nested(x + 1), device=device)(torch.ones(2))
