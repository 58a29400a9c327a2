"""The forms that XLA's CPU kernels are given."""

import functools
import re

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compiled, custom_op, stablehlo_ops
from torch import nn
from torch._higher_order_ops import while_loop

import opaque_backend as ob
from opaque_backend.program import cpu_products


def optimised(function, *args, folder, **options):
    check(function, *args, dump_dir=folder, cache_dir=None, **options)
    return "".join(path.read_text() for path in folder.rglob("*optimised.hlo"))


def products(text):
    """The shape of each one's result."""
    return re.findall(r"= f32\[([\d,]+)\]\S* dot\(", text)


def test_large_weight_is_not_the_operand_that_is_repacked(lowerer, tmp_path):
    x, weight = torch.randn(4, 96), torch.randn(200, 96)
    text = optimised(F.linear, x, weight, folder=tmp_path, lowerer=lowerer, tolerance=1e-4)
    assert "f32[200,4]" in text
    assert text.count(" fusion(") == 2, "One kernel multiplies, and one transposes the result."


def test_one_long_row_stays_out_of_the_matrix_kernel(lowerer, tmp_path):
    x, weight = torch.randn(1, 1536) / 40, torch.randn(576, 1536)
    text = optimised(F.linear, x, weight, folder=tmp_path, lowerer=lowerer, tolerance=1e-4)
    assert " dot(" in text and "ynn_fusion" not in text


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
    text = optimised(
        layer.requires_grad_(False), x, folder=tmp_path, lowerer=lowerer, tolerance=1e-4
    )
    assert "multiply(" in text and " convolution(" not in text


@pytest.mark.parametrize("transposed", [False, True])
def test_bfloat16_operands_are_not_widened_where_the_cpu_has_them(
    transposed, lowerer, tmp_path, monkeypatch
):
    monkeypatch.setattr(cpu_products, "multiplies_bfloat16", lambda: True)
    x, w = torch.randn(2, 128, 128, dtype=torch.bfloat16) / 16
    text = optimised(
        lambda x, w: (x.t() if transposed else x) @ w, x, w, folder=tmp_path, lowerer=lowerer
    )
    assert "bf16[128,128]) -> f32[128,128]" in text


def test_one_row_of_bfloat16_does_not_widen_the_weight(monkeypatch, tmp_path):
    monkeypatch.setattr(cpu_products, "multiplies_bfloat16", lambda: True)
    x, w = (torch.randn(rows, 256, dtype=torch.bfloat16) / 16 for rows in (1, 600))
    assert "f32[600,256]" not in optimised(F.linear, x, w, folder=tmp_path)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv3d(16, 32, 3, 2, 1), (2, 16, 9, 12, 12)),
        (nn.Conv2d(3, 12, 3, padding=2, dilation=2), (2, 3, 20, 21)),
        (nn.Conv2d(32, 32, 3, padding=1, groups=2), (2, 32, 9, 11)),
    ],
    ids=str,
)
def test_convolutions_that_xla_runs_slowly_become_products(layer, shape, lowerer, tmp_path):
    options = {"lowerer": lowerer, "require_full_compilation": True, "tolerance": 2e-4}
    text = optimised(layer, torch.randn(shape, requires_grad=True), folder=tmp_path, **options)
    assert " gather(" in text and " convolution(" not in text


def test_small_loop_may_hold_a_barrier(lowerer):
    def turn(count, x):
        return count + 1, (x * 2).softmax(0)

    def model(x):
        return while_loop(lambda count, x: count < 5, turn, (torch.tensor(0), x))

    assert "while" in stablehlo_ops(check(model, torch.randn(4), lowerer=lowerer).text)


@pytest.mark.parametrize("batch", [(), (3,)])
def test_the_narrower_operand_is_the_one_transposed(batch, lowerer, tmp_path):
    wide, narrow = torch.randn(*batch, 300, 70), torch.randn(*batch, 300, 5)
    options = {"folder": tmp_path, "lowerer": lowerer, "tolerance": 1e-4}
    text = optimised(lambda a, b: a.mT @ b, wide, narrow, **options)
    assert "5,300]" in text and "70,300]" not in text


@pytest.mark.parametrize(
    ("size", "folded"), [((24, 16), "3,16"), ((21, 17), "3,17"), ((17, 16), "17,2")]
)
def test_depthwise_kernel_gradient_adds_up_rows_before_it_sums(size, folded, lowerer, tmp_path):
    def model(x, kernel):
        return F.conv2d(x, kernel, padding=1, groups=32)

    x = torch.randn(2, 32, *size).to(memory_format=torch.channels_last)
    kernel = torch.randn(32, 1, 3, 3, requires_grad=True)
    text = optimised(model, x / 8, kernel, folder=tmp_path, lowerer=lowerer, tolerance=1e-4)
    assert f"f32[2,{folded},32]" in text


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32], ids=str)
@pytest.mark.parametrize(
    ("shape", "dim"), [((20_011,), 0), ((3, 700, 9), 1), ((6000, 3), 1), ((64, 300), 0)], ids=str
)
def test_long_running_sums_go_in_blocks(shape, dim, dtype, lowerer, tmp_path):
    # Whole numbers sum exactly in any order.
    x = torch.randint(-9, 10, shape).to(dtype)
    if dtype.is_floating_point:
        x.view(-1)[[15_000, 16_001, 17_002]] = torch.tensor([torch.inf, torch.nan, -torch.inf]).to(
            x
        )
    text = optimised(lambda x: x.cumsum(dim), x, folder=tmp_path, lowerer=lowerer, tolerance=0)
    assert "reduce-window(" not in text


@pytest.mark.parametrize("right_swapped", [False, True])
@pytest.mark.parametrize("left_swapped", [False, True])
def test_many_tiny_matrices_multiply_term_by_term(left_swapped, right_swapped, lowerer, tmp_path):
    def model(left, right):
        return (left.mT if left_swapped else left) @ (right.mT if right_swapped else right)

    left = torch.randn(100, *((4, 3) if left_swapped else (3, 4)), requires_grad=True)
    right = torch.randn(100, *((2, 4) if right_swapped else (4, 2)), requires_grad=True)
    text = optimised(model, left, right, folder=tmp_path, lowerer=lowerer)
    assert "multiply(" in text and " dot(" not in text


@pytest.mark.parametrize("width", [2, 4, 5])
def test_points_are_transformed_term_by_term(width, lowerer, tmp_path):
    x, weight = torch.randn(100, width), torch.randn(20, width)
    text = optimised(
        lambda *two: F.linear(*two).relu(), x, weight, folder=tmp_path, lowerer=lowerer
    )
    assert (" dot(" in text) == (width > 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("shape", "dim"), [((40, 9, 50), 1), ((32, 600), 0), ((3000, 3), 1)])
def test_short_reductions_are_loops(shape, dim, dtype, lowerer, tmp_path):
    def model(x, weight):
        return (x * weight).sum(dim), x.mean(dim), x.amin(dim), *(x * weight).max(dim)

    x, weight = torch.randn(shape, dtype=dtype), torch.randn(shape[-1], dtype=dtype)
    x.view(-1)[[0, 7, 14]] = torch.tensor([torch.nan, torch.inf, -torch.inf], dtype=dtype)
    text = optimised(model, x, weight, folder=tmp_path, lowerer=lowerer)
    assert " reduce(" in text and "ynn_fusion" not in text


def test_small_powers_are_products_as_precise_as_eager(lowerer, tmp_path):
    def model(x):
        return [x**exponent for exponent in (4, 5, 32, -3, -12, 1.5, 2.5, -1.5)]

    edges = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 3e38, -3e38, 2e-38, -1])
    x = torch.cat([edges, torch.randn(10_000) * 3, torch.logspace(-30, 30, 10_000)])
    assert " power(" not in optimised(model, x, folder=tmp_path, lowerer=lowerer)
    for actual, expected in zip(compiled(model, lowerer=lowerer)(x), model(x), strict=True):
        assert_same(actual, expected, rtol=2.4e-7, atol=1.2e-38)
        assert actual[:2].signbit().tolist() == expected[:2].signbit().tolist()


@pytest.mark.parametrize(
    ("term", "length", "stores"),
    [
        (lambda x: x * x.log2(), 200, ["25"]),
        (F.gelu, 201, ["67"]),
        (F.gelu, 199, ["199"]),
        (lambda x: x.diff().abs(), 201, ["25"]),
        (lambda x: (x - 0.5).square(), 200, ["25"]),
        (lambda x: x * x.log(), 200, []),
    ],
    ids=["bits", "thirds", "prime", "slices", "cheap", "transcendental"],
)
def test_a_summed_formula_is_stored_once_at_most(term, length, stores, lowerer, tmp_path):
    x = torch.rand(100, length)
    text = optimised(lambda x: term(x).sum(1), x, folder=tmp_path, lowerer=lowerer)
    assert re.findall(r"\[100,(\d+)\]\S* fusion\(", text) == stores


def test_long_sum_of_narrow_rows_is_folded_first(lowerer, tmp_path):
    points = torch.randn(4000, 3)
    assert "[500,3]" in optimised(lambda x: x.mean(0), points, folder=tmp_path, lowerer=lowerer)


def test_a_loop_does_not_repeat_what_others_read(lowerer, tmp_path):
    def model(x, y):
        shared = x - y
        return (shared * x).sum(0), (shared * y).sum(1)

    text = optimised(model, *torch.randn(2, 16, 20, 50), folder=tmp_path, lowerer=lowerer)
    assert text.count(" subtract(") == 1


@pytest.mark.parametrize(("term", "stores"), [(torch.tanh, 1), (torch.square, 0)])
def test_overlapping_slices_repeat_only_cheap_work(term, stores, lowerer, tmp_path):
    x = torch.randn(100, 200)
    text = optimised(lambda x: (term(x) * 3).diff(), x, folder=tmp_path, lowerer=lowerer)
    assert len(re.findall(r"\[100,200\]\S* fusion\(", text)) == stores


def test_transposed_result_is_written_once(lowerer, tmp_path):
    def model(x, y):
        return torch.cat([x, y], 1).permute(0, 2, 1).contiguous(), torch.linalg.cross(x, y, dim=1)

    text = optimised(model, *torch.randn(2, 100, 3, 90), folder=tmp_path, lowerer=lowerer)
    for shape in ("100,90,6", "100,3,90"):
        assert len(re.findall(rf"\[{shape}\]\S* fusion\(", text)) == 1


@pytest.mark.parametrize(
    ("threads", "left", "right", "transposed", "shares"),
    [
        (2, (256, 96), (96, 128), False, "2,128,128"),
        (2, (98, 128), (384, 128), True, "2,98,192"),
        (2, (63, 320), (320, 192), False, "2,63,192"),
        (2, (32, 256), (256, 256), True, "2,128,32"),
        (3, (98, 128), (384, 128), True, "3,98,128"),
        (1, (98, 128), (384, 128), True, "98,384"),
        (2, (128, 384), (384, 384), True, "128,384"),
        (2, (97, 128), (383, 128), True, "97,383"),
    ],
    ids=["rows", "columns", "terms", "weight first", "three", "one", "many tiles", "odd"],
)
def test_product_of_one_tile_is_shared_among_the_threads(
    threads, left, right, transposed, shares, lowerer, tmp_path, request
):
    def model(x, weight):
        return (x @ (weight.t() if transposed else weight) + 1).relu()

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads)
    x, weight = torch.randn(left) / 16, torch.randn(right)
    text = optimised(model, x, weight, folder=tmp_path, lowerer=lowerer, tolerance=1e-5)
    assert products(text) == [shares]


def test_shares_of_columns_are_put_in_order_before_they_are_read(tmp_path, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    x, weight = torch.randn(98, 128) / 16, torch.randn(384, 128)
    text = optimised(lambda *two: F.linear(*two).tanh(), x, weight, folder=tmp_path, tolerance=1e-5)
    (reader,) = (kernel for kernel in text.split("\n\n") if " tanh(" in kernel)
    assert products(text) == ["2,98,192"] and "[2,98,192]" not in reader


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "blocks"),
    [
        (1024, 40, 48, "4,40,48"),
        (3920, 96, 33, "16,96,33"),
        (2560, 70, 13, "10,13,70"),
        (1031, 40, 48, "40,48"),
        (1024, 384, 384, "384,384"),
    ],
    ids=["few blocks", "many blocks", "narrow", "prime", "large result"],
)
def test_long_sum_of_a_weight_gradient_goes_in_blocks(
    rows, outputs, inputs, blocks, lowerer, tmp_path
):
    grad, x = torch.randn(rows, outputs) / 64, torch.randn(rows, inputs)
    options = {"folder": tmp_path, "lowerer": lowerer, "tolerance": 1e-5}
    assert products(optimised(lambda grad, x: grad.t() @ x, grad, x, **options)) == [blocks]


@pytest.mark.parametrize("swapped", [False, True])
def test_one_row_for_each_of_many_matrices_is_a_sum(swapped, lowerer, tmp_path):
    def model(weights, values):
        return values.mT @ weights.mT if swapped else weights @ values

    weights, values = torch.randn(3, 11, 1, 500).softmax(-1), torch.randn(3, 11, 500, 65)
    values[0, 1, 2, 3], values[1, 2, 3, 4] = torch.nan, torch.inf
    text = optimised(model, weights, values, folder=tmp_path, lowerer=lowerer)
    assert " reduce(" in text and not products(text)


@pytest.mark.parametrize("matrix_first", [False, True])
@pytest.mark.parametrize("along", [False, True])
def test_matrices_are_not_moved_for_their_vectors(along, matrix_first, lowerer, tmp_path):
    def model(vectors, matrices):
        matrices = matrices.mT if along else matrices
        return matrices.mT @ vectors.mT if matrix_first else vectors @ matrices

    vectors = torch.randn(3, 1, 700) / 32
    matrices = torch.randn(3, *((400, 700) if along else (700, 400)))
    text = optimised(model, vectors, matrices, folder=tmp_path, lowerer=lowerer, tolerance=1e-5)
    assert products(text) == ["3,400,1" if along else "3,1,400"]
    assert not re.findall(r"\[3,[47]00,[47]00\]\S* fusion\(", text)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize(
    ("left", "right"),
    [((9, 1, 500), (9, 500, 260)), ((100, 3), (3, 5)), ((98, 128), (128, 384))],
    ids=["single rows", "few terms", "one tile"],
)
def test_registered_lowering_may_sum_narrow_operands_in_float32(left, right, dtype):
    def widened(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return x.float() @ y.float()

    op = custom_op(fake=widened)(widened)
    ob.register_lowering(op)(functools.partial(jnp.matmul, preferred_element_type=jnp.float32))
    x, y = (torch.randint(-99, 99, shape).to(dtype) for shape in (left, right))
    check(lambda x, y: op(x, y), x, y)
