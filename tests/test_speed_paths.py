"""What the fast paths do. How fast they are is for benchmarks/ to say."""

import concurrent.futures
import copy
import gc
import os
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import (
    assert_same,
    check,
    compiled,
    custom_op,
    my_op,
    python,
    significant_strides,
    stablehlo_ops,
    watching,
)
from torch import Tensor, nn

from opaque_backend.graph import placement
from opaque_backend.program import cache, cpu_kernels, donation, on_cpu, specialise
from opaque_backend.runtime import spares


class Residual(nn.Module):
    def __init__(self, middle=torch.relu):
        super().__init__()
        self.convs = nn.ModuleList(
            [nn.Conv2d(16, 16, 3, padding=1, bias=n == 1, groups=1 + n) for n in range(2)]
        )
        self.norms = nn.ModuleList([nn.BatchNorm2d(16), nn.BatchNorm2d(16, affine=False)])
        self.middle = middle
        for norm in self.norms:
            norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2)

    def forward(self, x):
        y = self.middle(self.norms[0](self.convs[0](x)))
        return F.relu6(self.norms[1](self.convs[1](y)) + x)


def images(dtype=torch.float32):
    return torch.randn(2, 16, 20, 20, dtype=dtype)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_convolutions_absorb_what_follows_and_keep_nan(freeze, layout):
    model = nn.Sequential(
        Residual(), Residual(), nn.MaxPool2d(2), nn.ConvTranspose2d(16, 4, 2, 2), nn.SiLU()
    )
    x = images().to(memory_format=layout)
    x[0, 0, 0, 0] = torch.nan
    islands = ["aten::convolution"] * 4 + ["aten::max_pool2d_with_indices", "aten::convolution"]
    relaid = ["aten::clone"] * (layout == torch.contiguous_format)
    islands = [*relaid, *islands, "aten::silu", *relaid]
    programs = check(
        model.eval().requires_grad_(False), x, islands=islands, freeze=freeze, tolerance=1e-4
    )
    assert {island.reason for island in programs.islands} == {"faster in ATen"}
    assert all(not island.results for island in programs[0].plan.islands[:-1]), (
        "one stay on the host"
    )


def test_black_box_between_convolutions_sees_eagers_strides():
    seen = []

    @custom_op()
    def spy(x: Tensor) -> Tensor:
        seen.append(significant_strides(x))
        return x.relu()

    check(Residual(spy).eval().requires_grad_(False), images(), islands=None, tolerance=1e-4)
    assert seen[0] == seen[1]


def test_channels_last_is_kept_through_regions():
    def costly(x):
        return (x.sin() * x.cos() + x.tanh()).erf() - x.abs().sqrt()

    model = nn.Sequential(*(Residual(costly) for _ in range(3))).eval().requires_grad_(False)
    programs = check(model, images(), islands=None, tolerance=1e-4)
    lowered = stablehlo_ops(programs.text)
    assert lowered.count("sine") == 3
    assert lowered.count("transpose") + lowered.count("@aten.clone") == 2, "once in, and once out"


@pytest.mark.parametrize("training", [False, True])
def test_convolutional_gradients(training):
    eager = nn.Sequential(Residual(), nn.MaxPool2d(2), Residual(F.gelu)).double().train(training)
    model, x = copy.deepcopy(eager), images(torch.float64).requires_grad_()

    def outcome(run, module):
        result = run(x)
        return (
            result,
            torch.autograd.grad(result.sin().sum(), [x, *module.parameters()]),
            module.state_dict(),
        )

    with watching() as programs:
        assert_same(outcome(compiled(model), model), outcome(eager, eager))
    assert "aten::convolution_backward" in programs.ops


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("shape", [(16, 8, 96, 96), (4, 8, 6, 40, 40)])
def test_batch_norm_trains_channels_last_as_precisely_as_eager(shape, affine):
    conv, norm = (nn.Conv2d, nn.BatchNorm2d) if len(shape) == 4 else (nn.Conv3d, nn.BatchNorm3d)
    eager = nn.Sequential(conv(8, 8, 1), norm(8, affine=affine), nn.SiLU(), conv(8, 8, 1))
    eager[0].bias.data.fill_(3), eager[0].bias.requires_grad_(False)
    model, exact = copy.deepcopy(eager), copy.deepcopy(eager).double()
    x = torch.randn(shape, requires_grad=True)

    def outcome(run, module, x):
        result = run(x)
        grads = torch.autograd.grad(result.sin().sum(), [x, *module[1].parameters()])
        return [result, *grads, module[1].running_mean, module[1].running_var]

    with watching() as programs:
        ours = outcome(compiled(model), model, x)
    truths = outcome(exact, exact, x.double())
    for got, want, truth in zip(ours, outcome(eager, eager, x), truths, strict=True):
        assert significant_strides(got) == significant_strides(want)
        assert (got - truth).norm() <= 1e-6 * truth.norm() + 2 * (want - truth).norm()
    saved = [v.tensor for v in programs[0].plan.outputs[1:] if v.tensor.shape == shape]
    assert any(type.strides[1] == 1 for type in saved)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.out = (nn.Conv2d(n, 16, 3, padding=1) for n in (16, 16, 24))

    def forward(self, x):
        joined = torch.cat([self.left(x).relu(), self.right(x).sigmoid()], 1)
        copies = [joined.clone(memory_format=torch.channels_last) for _ in range(2)]
        return self.out(joined[:, 4:28] * joined.mean((2, 3), keepdim=True)[:, :24]), *copies


@pytest.mark.parametrize("training", [False, True])
def test_cheap_ops_between_convolutions_stay_in_aten(training):
    model, x = Branches().requires_grad_(False), images().requires_grad_(training)
    programs = check(model, x, islands=None, tolerance=1e-4)
    assert "aten::cat" in programs.ops
    _, first, second = compiled(model)(x)
    assert first.data_ptr() != second.data_ptr()


@pytest.mark.parametrize(
    "settings",
    [
        {"scale_factor": 4},
        {"scale_factor": (3.3, 4.7), "mode": "bilinear"},
        {"size": (70, 81), "mode": "bilinear", "align_corners": True},
        {"size": 64, "mode": "bicubic"},
    ],
    ids=str,
)
def test_large_resize_runs_in_aten_unless_all_must_be_lowered(settings):
    def model(x):
        return F.interpolate(x * 2, **settings) + 1

    x, op = images().requires_grad_(), f"aten::upsample_{settings.get('mode', 'nearest')}2d"
    assert {op, f"{op}_backward"} <= set(check(model, x, islands=None, tolerance=1e-4).ops)
    check(model, x, require_full_compilation=True, tolerance=1e-4)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Conv1d(32, 32, 3, 2), (2, 32, 400)), (nn.Conv2d(3, 64, 8, 8), (2, 3, 64, 64))],
    ids=str,
)
def test_convolutions_over_sequences_and_patches_stay_in_xla(layer, shape):
    check(layer.requires_grad_(False), torch.randn(shape), tolerance=1e-4)


def optimised(function, *args, folder, **options):
    check(function, *args, dump_dir=folder, cache_dir=None, tolerance=1e-4, **options)
    return "".join(path.read_text() for path in folder.rglob("*optimised.hlo"))


def test_large_weight_is_not_the_operand_that_is_repacked(lowerer, tmp_path):
    x, weight = torch.randn(4, 96), torch.randn(200, 96)
    assert "f32[200,4]" in optimised(F.linear, x, weight, folder=tmp_path, lowerer=lowerer)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv1d(4, 4, 4, padding=3, groups=4),
        nn.Conv2d(4, 4, (3, 2), (2, 3), (1, 0), (1, 2), groups=4),
        nn.ConvTranspose2d(4, 4, 3, 2, 2, 1, groups=4),
        nn.Conv2d(4, 4, 7, padding=3, groups=4),
    ],
    ids=str,
)
def test_depthwise_convolution_runs_as_shifted_products(layer, lowerer, tmp_path):
    x = torch.randn(2, 4, 9, 11)[:, :, 0] if len(layer.stride) == 1 else torch.randn(2, 4, 9, 11)
    text = optimised(layer.requires_grad_(False), x, folder=tmp_path, lowerer=lowerer)
    assert "multiply(" in text and " convolution(" not in text


def test_clone_of_an_image_keeps_what_a_black_box_overwrites():
    @custom_op(fake=None, mutates=("x",))
    def wipe(x: Tensor) -> None:
        x.zero_()

    def model(x, kernel):
        before = x.clone()
        wipe(x)
        return F.conv2d(before, kernel)

    x = images().to(memory_format=torch.channels_last)
    programs = check(model, x, torch.randn(16, 16, 3, 3) / 12, islands=None, tolerance=1e-4)
    assert "aten::convolution" in programs.ops


def test_require_full_compilation_turns_placement_off():
    programs = check(
        Residual().eval().requires_grad_(False),
        images(),
        require_full_compilation=True,
        tolerance=1e-4,
    )
    assert stablehlo_ops(programs.text).count("convolution") == 2


@pytest.mark.parametrize("reach", [0, 5])
@pytest.mark.parametrize("training", [False, True])
def test_long_attention_never_builds_every_score(reach, training):
    def model(x):
        positions = torch.arange(1024)
        return (
            F.scaled_dot_product_attention(x * 2, x, x, positions <= positions[:, None] + reach) + 1
        )

    programs = check(
        model, torch.randn(1, 4, 1024, 8, requires_grad=training), islands=None, tolerance=1e-4
    )
    assert "4x1024x1024" not in programs.text and len(programs.ops) == 1 + training
    assert training or ("1024x1024" in programs.text) == bool(reach), "a causal mask is not built"


@pytest.mark.parametrize("transposed", [False, True])
def test_bfloat16_operands_are_not_widened_where_the_cpu_has_them(
    transposed, lowerer, tmp_path, monkeypatch
):
    monkeypatch.setattr(cpu_kernels, "multiplies_bfloat16", lambda: True)
    x, w = torch.randn(2, 128, 128, dtype=torch.bfloat16) / 16
    check(
        lambda x, w: (x.t() if transposed else x) @ w,
        x,
        w,
        dump_dir=tmp_path,
        cache_dir=None,
        lowerer=lowerer,
    )
    (text,) = (path.read_text() for path in tmp_path.rglob("*optimised.hlo"))
    assert "bf16[128,128]) -> f32[128,128]" in text


def test_bfloat16_products_write_into_xlas_buffer_where_the_cpu_has_them(monkeypatch):
    monkeypatch.setattr(placement, "multiplies_bfloat16", lambda: True)
    x, w = torch.randn(2, 256, 256, dtype=torch.bfloat16) / 16
    check(lambda x, w: (x.sin() @ w).cos(), x, w, islands=["aten::mm"])
    run = compiled(lambda x, w: (x.sin() @ w).cos())
    run(x, w)
    with torch.profiler.profile(record_shapes=True) as profile:
        run(x, w)
    assert [len(event.input_shapes) for event in profile.events() if event.name == "aten::mm"] == [
        3
    ]


def test_one_row_of_bfloat16_does_not_widen_the_weight(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu_kernels, "multiplies_bfloat16", lambda: True)
    x, w = (torch.randn(rows, 256, dtype=torch.bfloat16) / 16 for rows in (1, 600))
    check(F.linear, x, w, dump_dir=tmp_path, cache_dir=None)
    (text,) = (path.read_text() for path in tmp_path.rglob("*optimised.hlo"))
    assert "f32[600,256]" not in text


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
    assert len(donation.donated_types(program.plan, 2)) == 4
    run(inputs[0])
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert_same(list(pool.map(run, inputs)), list(map(model, inputs)), rtol=1e-3, atol=1e-3)


def test_training_recomputes_rather_than_saves():
    x = torch.randn(100, requires_grad=True)
    forward, _ = check(lambda x: x.sin().cos().sin().cos().sum(), x)
    assert len(forward.plan.block.outputs) == 1


def test_frozen_weights_belong_to_their_model_and_die_with_it():
    x = images()
    for _ in range(3):
        model = Residual().eval().requires_grad_(False)
        assert_same(compiled(model, freeze=True)(x), model(x), rtol=1e-4, atol=1e-4)
    storage = weakref.ref(model.convs[0].weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


def test_freeze_folds_what_depends_on_weights_alone():
    class Model(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return F.linear(x, self.weight.exp().t()) * self.calls, self.bias.sin()

    eager = Model(3, 3).requires_grad_(False)
    eager.register_buffer("calls", torch.zeros(()))
    run, x = compiled(copy.deepcopy(eager), freeze=True), torch.randn(2, 3)
    with watching() as programs:
        for _ in range(2):
            assert_same(results := run(x), eager(x))
            results[1].zero_()
    assert "exponential" not in programs.text


def test_a_size_is_specialised_once_it_has_paid_for_it(monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(
        specialise, "time", type("Time", (), {"perf_counter": lambda: next(clock) * 0.05})
    )
    monkeypatch.setattr(specialise, "MAX_SPECIALISED", 2)
    run = compiled(lambda x: x.sin().sum() * x.shape[0] ** 0.5, dynamic=True)

    def is_specialised(size):
        x = torch.randn(size)
        with watching() as programs:
            assert_same(run(x), x.sin().sum() * size**0.5)
        return not programs.ops

    assert not any(map(is_specialised, range(2, 50)))
    for size in (60, 61, 62):
        assert [is_specialised(size) for _ in range(5)] == [False] * 3 + [True] * 2
    assert list(map(is_specialised, (62, 61, 60))) == [True, True, False]


def test_generation_compiles_a_few_programs_with_every_projection_in_xla():
    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(99, (1, 5))
    settings = {"max_new_tokens": 100, "min_new_tokens": 100, "do_sample": False}
    expected = model.generate(prompt, **settings)
    model.forward = compiled(model.forward)
    with watching() as programs:
        assert_same(model.generate(prompt, **settings), expected)
    assert len(programs) == 100 and len(set(programs)) <= 4
    assert stablehlo_ops(programs[-1].as_text()).count("dot_general") >= 2 * 7 + 1


@pytest.mark.slow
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


@pytest.fixture
def compiles(monkeypatch):
    """One entry for each program that is lowered."""
    seen, module = [], on_cpu.CpuExecutable._module
    monkeypatch.setattr(
        on_cpu.CpuExecutable, "_module", lambda self: seen.append(self) or module(self)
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
        print(len(psutil.Process().children()))
        """
    python(script, tmp_path, "cold")
    assert python(script, tmp_path, "warm").strip() == "0"
