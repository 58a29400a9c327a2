"""What runs in ATen for speed, and what `freeze` prepares for it."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same,
    check,
    compiled,
    custom_op,
    significant_strides,
    stablehlo_ops,
    watching,
)
from torch import Tensor, nn

from opaque_backend.graph import placement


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
        Residual(), Residual(), nn.MaxPool2d(2), nn.ConvTranspose2d(16, 8, 4, 2, 1), nn.SiLU()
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


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("mode", "dims"),
    [("nearest", 2), ("bilinear", 2), ("bicubic", 2), ("nearest", 3), ("trilinear", 3)],
)
def test_resize_of_any_size_stays_whole(mode, dims, channels_last):
    def model(x):
        larger = F.interpolate(x * 2, scale_factor=2, mode=mode)
        return F.interpolate(larger.sin(), [n + 3 for n in x.shape[2:]], mode=mode)

    def outcome(function, x):
        result = function(x)
        return result, result.stride(), *torch.autograd.grad(result.square().sum(), x)

    run, op = compiled(model, dynamic=True), f"aten::upsample_{mode}{dims}d"
    for sides in [(5, 6, 7), (9, 4, 11), (8, 10, 6)]:
        x = torch.randn(2, *sides[:dims], 3).movedim(-1, 1)
        x = (x if channels_last else x.contiguous()).requires_grad_()
        with watching() as programs:
            actual = outcome(run, x)
        assert_same(actual, outcome(model, x), rtol=1e-4, atol=1e-4)
        assert programs.ops.count(op) == programs.ops.count(f"{op}_backward") == 2
        assert "aten::index" not in programs.ops


def calls_of(programs, name):
    steps = (step for program in programs for step in program.plan.block.walk())
    return [call for step in steps for call in step.calls if call.name == name]


@pytest.mark.parametrize(
    "middle",
    [
        *(nn.LeakyReLU(), nn.PReLU(16), nn.ELU(), nn.CELU(), nn.Mish(), nn.Softplus()),
        *(nn.Hardswish(), nn.Hardsigmoid(), nn.GELU(), nn.SiLU()),
        nn.Sequential(nn.PixelShuffle(2), nn.PixelUnshuffle(2)),
    ],
    ids=lambda layer: type(layer).__name__,
)
def test_images_train_channels_last_through_a_layer(middle):
    model = nn.Sequential(nn.Conv2d(16, 16, 3), middle, nn.Conv2d(16, 16, 3))
    programs = check(model, images().requires_grad_(), islands=None, tolerance=1e-4)
    between = [c for c in calls_of(programs, "aten::clone") if c.result.tensor.shape[-1] == 18]
    assert "aten::convolution_backward" in programs.ops and not between


def test_images_that_meet_have_one_layout():
    layer = nn.Conv2d(16, 16, 3, padding=1).requires_grad_(False)
    programs = check(lambda x, y: layer(x) * y, images(), images(), islands=None, tolerance=1e-4)
    (product,) = calls_of(programs, "aten::mul")
    assert [value.tensor.strides[1] for value in product.operands] == [1, 1]


@pytest.mark.parametrize(
    ("mode", "channels", "last"),
    [("bilinear", 3, False), ("bilinear", 4, True), ("bicubic", 4, False)],
)
def test_few_channels_are_resized_channels_first(mode, channels, last):
    model = nn.Sequential(nn.Conv2d(16, channels, 3), nn.Upsample(scale_factor=8, mode=mode))
    programs = check(model, images().requires_grad_(), islands=None, tolerance=1e-3)
    (resize,) = calls_of(programs, f"aten::upsample_{mode}2d")
    assert (resize.result.tensor.strides[1] == 1) == last


@pytest.mark.parametrize("mode", ["nearest", "trilinear"])
def test_large_volume_is_resized_in_aten(mode):
    x, op = torch.randn(2, 8, 8, 9, 10, requires_grad=True), f"aten::upsample_{mode}3d"
    programs = check(nn.Upsample(scale_factor=2, mode=mode), x, islands=None, tolerance=1e-4)
    assert programs.ops == [op, f"{op}_backward"]


@pytest.mark.parametrize("size", [6, 32])
def test_only_large_samplings_and_uneven_poolings_run_in_aten(size):
    def model(x, grid):
        return F.grid_sample(x, grid, align_corners=False), F.adaptive_avg_pool2d(x, 5)

    x, grid = torch.randn(2, 8, size, size), torch.rand(2, size, size, 2) * 2.2 - 1.1
    islands = ["aten::grid_sampler_2d", "aten::_adaptive_avg_pool2d"] * (size > 6)
    check(model, x, grid, islands=islands)


@pytest.mark.parametrize("batch", [1, 2])
def test_gradient_of_a_single_small_volume_stays_in_xla(batch):
    x = torch.randn(batch, 8, 10, 10, 10, requires_grad=True)
    programs = check(nn.Conv3d(8, 8, 3, padding=1), x, islands=None, tolerance=1e-4)
    assert ("aten::convolution_backward" in programs.ops) == (batch > 1)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Conv1d(32, 32, 3, 2), (2, 32, 400)), (nn.Conv2d(3, 64, 8, 8), (2, 3, 64, 64))],
    ids=str,
)
def test_convolutions_over_sequences_and_patches_stay_in_xla(layer, shape):
    check(layer.requires_grad_(False), torch.randn(shape), tolerance=1e-4)


def test_small_convolutions_train_in_xla_beside_large_ones():
    gate = nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 4, 1), nn.SiLU(), nn.Conv2d(4, 16, 1)
    model = nn.Sequential(Residual(), *gate)
    programs = check(model, images().requires_grad_(), islands=None, tolerance=1e-4)
    assert programs.ops.count("aten::convolution") == 2
    assert programs.ops.count("aten::convolution_backward") == 2


def test_sequences_pass_to_the_backward_graph_channels_last():
    model = nn.Sequential(nn.Conv1d(4, 32, 5, 2), nn.GELU(), nn.Conv1d(32, 8, 3))
    _, backward = check(model, torch.randn(2, 4, 99, requires_grad=True), tolerance=1e-4)
    saved = [v.tensor for v in backward.plan.inputs if v.tensor.shape == (2, 32, 48)]
    assert saved and all(type.strides[1] == 1 for type in saved)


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


def test_frozen_weights_belong_to_their_model_and_die_with_it():
    x = images()
    for _ in range(3):
        model = Residual().eval().requires_grad_(False)
        assert_same(compiled(model, freeze=True)(x), model(x), rtol=1e-4, atol=1e-4)
    storage = weakref.ref(model.convs[0].weight.untyped_storage())
    del model
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("freeze", [False, True])
def test_frozen_separable_network_runs_on_packed_kernels(freeze):
    convolutions = nn.Conv2d(64, 64, 3, padding=1, groups=64), nn.Conv2d(64, 64, 1)
    layers = [(layer, nn.BatchNorm2d(64), nn.ReLU6()) for layer in convolutions]
    model = nn.Sequential(*layers[0], *layers[1]).eval().requires_grad_(False)
    x = torch.randn(2, 64, 20, 20).to(memory_format=torch.channels_last)
    check(model, x, islands=["aten::convolution"] * 2 * freeze, freeze=freeze, tolerance=1e-4)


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
