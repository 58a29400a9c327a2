"""Forms that the lowering picks for speed. Each must mean what the plain form does."""

import random
import re

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compiled, custom_op, significant_strides, stablehlo_ops
from torch import nn

import opaque_backend as ob
from opaque_backend.graph.rules import convolution
from opaque_backend.program import cpu_convolutions


def random_convolution(seed):
    pick = random.Random(seed).choice
    axes, groups, transposed = pick([1, 2, 2, 3]), pick([1, 1, 3]), pick([False, True])
    window = [pick([1, 1, 2, 3]) for _ in range(axes)]
    strides = pick([window, [pick([1, 2, 3]) for _ in window]])
    dilation = [pick([1, 1, 1, 2, 3]) for _ in window]
    settings = {"stride": strides, "dilation": dilation, "groups": groups}
    settings["padding"] = [pick([0, 1]) for _ in window]
    if transposed:
        settings["output_padding"] = [
            pick(range(max(p))) for p in zip(strides, dilation, strict=True)
        ]
    given, made = (groups * pick([1, 1, 2]) for _ in range(2))
    channels = (given, made // groups) if transposed else (made, given // groups)
    function = getattr(F, f"conv{'_transpose' * transposed}{axes}d")
    shapes = [pick([1, 2]), given, *(pick([7, 8, 9]) for _ in window)], [*channels, *window], [made]
    return function, settings, shapes


@pytest.mark.parametrize("form", ["native", "gathered", "few windows"])
@pytest.mark.parametrize("batch", range(4))
def test_convolutions_of_every_geometry(batch, form, lowerer, monkeypatch):
    if form == "few windows":
        monkeypatch.setattr(convolution, "_OUTPUTS_PER_WINDOW", 0)
    if form == "gathered":
        for name, limit in {"_MIN_PRODUCTS": 1, "_WINDOW_BYTES": 2000, "_MIN_ROWS": 1}.items():
            monkeypatch.setattr(cpu_convolutions, name, limit)
    cases = [random_convolution(12 * batch + seed) for seed in range(12)]
    operands = [[torch.randn(s, requires_grad=True) for s in shapes] for *_, shapes in cases]
    layers = [(function, settings) for function, settings, _ in cases]

    def model(operands):
        pairs = zip(layers, operands, strict=True)
        return [f(*args, **settings).contiguous() for (f, settings), args in pairs]

    options = {"lowerer": lowerer, "require_full_compilation": True, "cache_dir": None}
    check(model, operands, tolerance=2e-4, **options)


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(3, 5, 1, 2), nn.Conv2d(3, 5, 9, 9), nn.ConvTranspose2d(3, 5, 2, 2)], ids=str
)
def test_windows_that_do_not_overlap_are_a_product(layer):
    x = torch.randn(2, 3, 20, 19, requires_grad=True)
    lowered = stablehlo_ops(check(layer, x, tolerance=1e-4).text)
    assert lowered.count("dot_general") == 3 and "convolution" not in lowered


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv2d(3, 4, 1, 2),
        nn.Conv2d(3, 4, 2, 2),
        nn.Conv2d(3, 4, 3, 2, 1),
        nn.Conv2d(3, 4, 4, 2, 1),
        nn.ConvTranspose2d(3, 4, 2, 2),
        nn.ConvTranspose2d(3, 4, 3, 2, 1, 1),
    ],
    ids=str,
)
def test_convolution_exports_for_any_image_size(layer):
    sizes = dict.fromkeys([0, 2, 3], torch.export.Dim.AUTO)
    program = ob.export(
        layer.requires_grad_(False), (torch.randn(2, 3, 12, 14),), dynamic_shapes=(sizes,)
    )
    assert not program.islands
    for x in (torch.randn(3, 3, 9, 16), torch.randn(2, 3, 10, 11)):
        torch.testing.assert_close(program(x), layer(x))


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (nn.Conv2d(40, 128, 3, padding=1), 4),
        (nn.Conv2d(40, 128, 3, 2, 1), 7),
        (nn.ConvTranspose2d(128, 40, 4, 2, 1), 4),
    ],
    ids=str,
)
def test_few_windows_multiply_the_kernel_where_it_lies(layer, size):
    x = torch.randn(2, layer.in_channels, size, size, requires_grad=True)
    text = check(layer, x, tolerance=1e-4).text
    assert stablehlo_ops(text).count("dot_general") == 3
    assert not any("transpose" in line and "128x40" in line for line in text.splitlines())


def test_few_windows_export_for_a_bounded_size():
    layer = nn.ConvTranspose2d(256, 3, 3, 2, 1), nn.Conv2d(3, 512, 3, 2, 1)
    model = nn.Sequential(*layer).requires_grad_(False)
    sizes = {dim: torch.export.Dim(f"size{dim}", min=3, max=5) for dim in (0, 2)}
    program = ob.export(model, (torch.randn(4, 256, 4, 3),), dynamic_shapes=(sizes,))
    assert not program.islands and "convolution" not in stablehlo_ops(program.as_text())
    for x in (torch.randn(3, 256, 5, 3), torch.randn(5, 256, 3, 3)):
        torch.testing.assert_close(program(x), model(x), rtol=1e-4, atol=1e-4)


def test_separable_network_stays_in_xla_and_channels_last():
    def block():
        return (
            nn.Conv2d(32, 32, 3, padding=1, groups=32),
            nn.BatchNorm2d(32),
            nn.Conv2d(32, 32, 1),
            nn.ReLU(),
        )

    model = nn.Sequential(*block(), *block()).eval().requires_grad_(False)
    text = check(model, torch.randn(2, 32, 40, 40), tolerance=1e-4).text
    assert sum("transpose" in line and "40x40" in line for line in text.splitlines()) == 2


@pytest.mark.parametrize("steps", [range(6), [0, 1, 2, 4, 5, 1, 2, -1], [5, 3, 1]], ids=str)
def test_gradients_of_a_loop_are_summed_at_once(steps, lowerer):
    def model(xs, weight):
        state = xs[:, 0, :].cos()
        for step in steps:
            state = (F.linear(state, weight) + xs[:, step]).tanh()
        return state

    xs, weight = (torch.randn(s, requires_grad=True) for s in [(2, 6, 16), (16, 16)])
    _, backward = check(model, xs, weight, lowerer=lowerer, tolerance=1e-4)
    lowered = stablehlo_ops(backward.as_text())
    assert lowered.count("dot_general") == len(steps) + 1, "the weight's gradient is one product"
    assert lowered.count("pad") <= 4


@pytest.mark.parametrize(
    "shape", [(6, 20), (2, 3, 2, 2, 5), (1, 120), (4, 1, 30), (12, 10), (5, 24)]
)
@pytest.mark.parametrize("order", [(0, 1, 3, 2), (2, 3, 0, 1), (3, 0, 1, 2)])
def test_reshape_of_a_permuted_tensor(shape, order):
    check(lambda x: x.permute(order).sin().reshape(shape).cos().sum(0), torch.randn(2, 3, 4, 5))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_gradient_of_embedding_bags(mode, weighted, lowerer):
    ids, offsets = torch.randint(7, (20,)), torch.tensor([0, 0, 3, 11, 11, 20, 20])
    weights = torch.rand(20) if weighted and mode == "sum" else None

    def model(table):
        return F.embedding_bag(ids, table, offsets, mode=mode, per_sample_weights=weights)

    islands = ["aten::_embedding_bag", *["aten::_embedding_bag_backward"] * (mode == "mean")]
    check(model, torch.randn(7, 5, requires_grad=True), islands=islands, lowerer=lowerer)


def test_saved_slices_pass_without_gaps_and_black_boxes_still_see_them():
    seen = []

    @custom_op()
    def spy(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        seen.append(significant_strides(y))
        return (x * y).contiguous()

    spy.register_autograd(
        lambda ctx, grad: (spy(grad, *ctx.saved_tensors), None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )

    def model(x, weight):
        first, second, third = (x @ weight).chunk(3, 1)
        return spy(first @ second, third.detach())

    x, weight = (torch.randn(4, n, requires_grad=True) for n in (4, 12))
    _, backward = check(model, x, weight, islands=[spy] * 2, tolerance=1e-4)
    assert seen == [[12, 1]] * 4
    assert all(value.tensor.order for value in backward.plan.inputs)


def test_positions_mix_with_their_own_transpose():
    def model(x):
        grid = torch.arange(4)[:, None] - 2 * torch.arange(4)
        return x * (grid.t() + grid)

    check(model, torch.randn(4, 4))


@pytest.mark.parametrize("window", [8, 9])
def test_large_pooling_window_and_its_gradient_are_islands(window):
    x = torch.randn(2, 3, 2 * window, 2 * window, requires_grad=True)
    islands = ["aten::avg_pool2d", "aten::avg_pool2d_backward"] * (window > 8)
    check(nn.AvgPool2d(window), x, islands=islands)


def test_gradient_of_even_adaptive_pooling_is_a_broadcast():
    _, backward = check(nn.AdaptiveAvgPool2d((2, 3)), torch.randn(2, 3, 20, 33, requires_grad=True))
    assert "pad" not in stablehlo_ops(backward.as_text())


def test_slope_of_silu_is_left_to_the_backward_graph():
    def model(x, weight):
        return F.silu(F.silu(x @ weight, inplace=True) @ weight)

    x, weight = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    forward, backward = check(model, x, weight)
    assert stablehlo_ops(forward.as_text()).count("subtract") == 0
    names = [call.name for region in backward.plan.regions for call in region.calls]
    assert names.count("aten::silu_backward") == 2


@pytest.mark.parametrize("dim", [0, 2])
def test_gradient_of_weight_norm(dim):
    layer = nn.utils.parametrizations.weight_norm(nn.Conv1d(3, 4, 5), dim=dim)
    v, gain = layer.parametrizations.weight.original1, layer.parametrizations.weight.original0
    check(lambda v, gain: torch._weight_norm(v, gain * 3, dim), v, gain)


def test_pooling_a_channels_last_image_to_one_pixel_is_lowered():
    x = torch.randn(2, 5, 5, 8)
    check(lambda x: F.adaptive_avg_pool2d(x.permute(0, 3, 1, 2), 1).sin(), x)


def test_loop_that_fills_rows_writes_only_those(lowerer):
    def model(x):
        rows, state = torch.zeros_like(x), x[:, 0]
        for step in range(0, 40, 5):
            rows[:, step] = state = (state + x[:, step]).tanh()
        return rows

    forward, backward = check(model, torch.randn(2, 40, 3, requires_grad=True), lowerer=lowerer)
    assert stablehlo_ops(forward.as_text()).count("dynamic_update_slice") == 8
    assert "dynamic_update_slice" not in backward.as_text(), "each turn reads the gradient itself"


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=str)
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)], ids=str)
def test_reads_see_the_writes_that_they_overlap(order, dtype, lowerer):
    def model(x, y):
        x, reads = x.permute(order).clone(), []
        for place in [(3,), (..., -1), (slice(4, 6),), (slice(None), 7, slice(2)), (3, 5)]:
            x[place] = y.permute(order)[place]
            reads += [part.clone() for part in (x[3], x[2:4], x[6], x[::2], x[:, 8], x[..., :-1])]
        return x, reads

    x, y = (torch.randn(2, 64, 64, 64) * 2).round().to(dtype)
    assert "dynamic_update_slice" in check(model, x, y, lowerer=lowerer).text


def test_running_sum_pads_its_own_window(lowerer):
    """Only so does XLA see a running sum, and take linear time."""
    lowered = stablehlo_ops(check(lambda x: x.cumsum(1), torch.randn(3, 50), lowerer=lowerer).text)
    assert "reduce_window" in lowered and "pad" not in lowered


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("widths", [(2, 3), (0, 5, 4, 1), (1, 1, 0, 0, 3, 2)], ids=str)
@pytest.mark.parametrize("swapped", [False, True])
def test_edge_padding_copies_slices(mode, widths, swapped, lowerer):
    x = torch.randn(2, 3, *[4, 5, 6][-len(widths) // 2 :])
    x = x.movedim(1, -1).contiguous().movedim(-1, 1) if swapped else x
    programs = check(lambda x: F.pad(x * 2, widths, mode), x.requires_grad_(), lowerer=lowerer)
    assert not {"gather", "scatter"} & set(stablehlo_ops(programs.text))


@pytest.mark.parametrize("widths", [(2, 5), (0, 5, 4, 1), (-1, 2, 1, 0)], ids=str)
def test_circular_padding_is_a_concatenation_unless_it_cuts(widths):
    x = torch.randn(2, *[5, 6, 7][: len(widths) // 2 + 1]).movedim(1, -1).requires_grad_()
    forward, _ = check(lambda x: F.pad(x * 2, widths, "circular"), x)
    assert ("select" in stablehlo_ops(forward.as_text())) == (min(widths) < 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.pad(x, (2, 1, 1, 3), "reflect"),
        lambda x: F.pad(x, (2, 1, 1, 3), "circular"),
        lambda x: F.pad(x, (2, 1, 0, 3), "replicate"),
        lambda x: F.pad(x, (-1, 2), "reflect"),
        lambda x: x.roll(2, -1),
        lambda x: x.unfold(2, 3, 2).sum(-1),
        lambda x: x.cumsum(1),
    ],
)
def test_moves_along_a_dimension_export_for_any_size(function):
    class Model(nn.Module):
        def forward(self, x):
            return function(x)

    sizes = {dim: torch.export.Dim(f"size{dim}", min=6) for dim in (1, 2)}
    program = ob.export(Model(), (torch.randn(2, 8, 9),), dynamic_shapes=(sizes,))
    assert not program.islands
    for x in (torch.randn(2, 6, 13), torch.randn(2, 11, 8)):
        torch.testing.assert_close(program(x), function(x))


def test_rolls_and_windows_copy_slices(lowerer):
    def model(x):
        rolls = [x.roll(shifts, (0, -1)) for shifts in [(1, -3), (0, 25), (-4, 11)]]
        return rolls, [x.unfold(1, *window) * 2 for window in [(4, 2), (5, 3), (2, 4), (11, 1)]]

    assert "gather" not in stablehlo_ops(check(model, torch.randn(4, 11), lowerer=lowerer).text)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gradient_of_windows_adds_slices(dim, lowerer):
    def model(x):
        windows = [(4, 2), (5, 3), (2, 4), (11, 1), (1, 1), (3, 3), (2, 20)]
        return [x.unfold(dim, *window).sin() for window in windows]

    x = torch.randn(12, 11, 13, requires_grad=True)
    assert "scatter" not in stablehlo_ops(check(model, x, lowerer=lowerer).text)


@pytest.mark.parametrize("batch", [(), (2,)])
def test_patches_of_an_image_are_slices(batch, lowerer):
    def model(x):
        geometries = [(3, 1, 1, 1), (4, 1, 0, 4), ((2, 3), (2, 1), (0, 2), (3, 2)), (1, 1, 0, 5)]
        return [F.unfold(x, *geometry) for geometry in geometries]

    text = check(model, torch.randn(*batch, 3, 11, 13), lowerer=lowerer).text
    assert "gather" not in stablehlo_ops(text)


@pytest.mark.parametrize("padding", [None, 0, -2])
def test_gradient_of_an_embedding_masks_no_update(padding, lowerer):
    ids, weight = torch.randint(9, (4, 30)), torch.randn(9, 6, requires_grad=True)
    programs = check(lambda *two: F.embedding(*two, padding), ids, weight, lowerer=lowerer)
    assert not re.findall(r"select.*xf32>", programs[1].as_text())


@pytest.mark.parametrize(
    ("shape", "given", "dim", "indices"),
    [
        ((9, 5, 6), (20, 1, 1), 0, "20x1"),
        ((9, 5, 6), (20, 5, 1), 0, "20x5x1"),
        ((9, 5, 6), (20, 1, 6), 0, "20x5x6x1"),
        ((20, 9, 6), (20, 5, 1), 1, "20x5x1"),
    ],
    ids=["rows", "last", "middle", "batched"],
)
def test_an_expanded_index_picks_whole_rows(shape, given, dim, indices, lowerer):
    def model(x, index, source):
        index = index.expand_as(source)
        largest = x.scatter_reduce(dim, index, source, "amax", include_self=False)
        return x.gather(dim, index), x.scatter_add(dim, index, source), largest

    x, source = torch.randn(shape, requires_grad=True), torch.randn(20, 5, 6)
    text = check(model, x, torch.randint(9, given), source, lowerer=lowerer).text
    taken = re.findall(r'stablehlo.gather".*, tensor<([\dx]+)xi32>\)', text)
    assert set(taken) == {indices}


def test_an_expanded_index_may_cover_part_of_a_row(lowerer):
    def model(x, index, source):
        return x.gather(0, index), x.scatter_add(0, index, source)

    x, source = torch.randn(9, 5, 7), torch.randn(20, 5, 6)
    index = torch.randint(9, (20, 1, 1)).expand_as(source)
    # Eager's own shortcut for an expanded index is wrong here.
    expected = model(x, index.contiguous(), source)
    assert_same(compiled(model, lowerer=lowerer)(x, index, source), expected)


def test_export_does_not_take_an_expanded_example_for_a_promise():
    class Pick(nn.Module):
        def forward(self, x, index):
            return x.gather(0, index[1:])

    x, index = torch.randn(9, 6), torch.randint(9, (20, 6))
    program = ob.export(Pick(), (x, index[:, :1].expand(-1, 6)))
    assert torch.equal(program(x, index), Pick()(x, index))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.bool], ids=str)
@pytest.mark.parametrize("dim", [0, -1])
def test_reduction_across_a_stack_builds_no_stack(dim, dtype, lowerer):
    def model(*layers):
        stack = torch.stack(layers, dim)
        if dtype == torch.bool:
            return stack.any(dim), stack.all(dim), stack.amax(dim)
        return stack.sum(dim), stack.prod(dim, True), stack.amax(dim), stack.amin(dim)

    layers = (torch.randn(3, 5, 7) * 2).round().to(dtype)
    if dtype.is_floating_point:
        layers[1, 2, 3] = torch.nan
    lowered = stablehlo_ops(check(model, *layers, lowerer=lowerer).text)
    assert "reduce" not in lowered and "concatenate" not in lowered


def test_what_only_resembles_a_stack_is_reduced_whole(lowerer):
    def model(x, y):
        uneven = torch.cat([x[:2], y[:0]]).sum(0), torch.cat([x[:1], y[:3]]).view(2, -1).sum(0)
        return *uneven, torch.cat([x, y], 1).view(2, 2, -1).sum(1), torch.cat([x, y]).sum(0)

    text = check(model, *torch.randn(2, 4, 6), lowerer=lowerer).text
    assert stablehlo_ops(text).count("reduce") == 4


@pytest.mark.parametrize("whole_is_read", [False, True])
def test_loop_over_an_outer_product_computes_a_slice_at_a_time(whole_is_read, lowerer):
    def model(steps, rates, state):
        decays = (steps[:, :, :, None] * rates[:, None]).exp()
        for at in range(6):
            state = decays[:, :, at] * state + 1
        return state, decays.amax() if whole_is_read else None

    inputs = torch.rand(6, 2, 300).permute(1, 2, 0), -torch.rand(300, 20), torch.rand(2, 300, 20)
    lowered = stablehlo_ops(check(model, *inputs, lowerer=lowerer).text)
    assert lowered.count("exponential") == (1 if whole_is_read else 6)


@pytest.mark.parametrize("whole_is_read", [False, True])
def test_outer_product_is_computed_in_the_order_that_is_read(whole_is_read, lowerer):
    def model(steps, rates):
        decays = (steps[:, :, :, None] * rates[:, None]).exp()
        by_step = decays.movedim(2, 0)
        return by_step[::2] * by_step[1::2], decays.amax() if whole_is_read else None

    text = check(model, torch.rand(9, 250, 16), -torch.rand(250, 15), lowerer=lowerer).text
    (shape,) = re.findall(r"stablehlo.exponential.*tensor<(\w+)xf32>", text)
    assert shape == ("9x250x16x15" if whole_is_read else "16x9x250x15")
