"""Numbers, bad data and random draws."""

import math
from fractions import Fraction

import jax
import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compiled, custom_op, my_op, python, stablehlo_ops, watching
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import opaque_backend as ob

pytestmark = pytest.mark.semantics

SPECIALS = [0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 2.5, -3.5, 49.0, 88.0, 100.0, -80.0, 1e30, -1e30]
SPECIALS += [1e-5, math.inf, -math.inf, math.nan]
UNARY = """abs neg exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan tanh sinh cosh asin
acos atan asinh acosh atanh erf sigmoid relu floor ceil trunc round frac sign signbit reciprocal
isfinite isinf isnan nan_to_num square logit angle"""
BINARY = """add sub mul div maximum minimum fmax fmin atan2 pow fmod remainder floor_divide
copysign eq lt logaddexp xlogy"""
ACTIVATIONS = "silu softplus elu leaky_relu hardtanh hardswish hardsigmoid logsigmoid mish"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_special_values_elementwise(dtype, lowerer):
    x = torch.tensor(SPECIALS, dtype=dtype)
    unary = [name for name in UNARY.split() if (name, dtype) != ("erf", torch.float64)]

    def model(x, column, row):
        results = {name: getattr(torch, name)(x) for name in unary}
        results |= {name: getattr(F, name)(x) for name in ACTIVATIONS.split()}
        results |= {name: getattr(torch, name)(column, row) for name in BINARY.split()}
        return results | {
            "root": x**0.5,
            "clamp": x.clamp(min=0),
            "exp ratio": x.exp() / (x + 1).exp(),
        }

    check(model, x, *torch.meshgrid(x, x, indexing="ij"), lowerer=lowerer)


@pytest.mark.parametrize("size", [7, 4096, 100_003])
@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_special_values_in_reductions_at_every_size(size, special, lowerer):
    x = torch.randn(3, size)
    x[0, size // 2], x[1] = special, special

    def model(x):
        extremes = x.max(), x.amin(1), *x.max(1), x.argmin(1), x.argmax(), x.logsumexp(1)
        return (
            *extremes,
            x.softmax(1),
            x.log_softmax(1),
            x.mean(1),
            x.var(1),
            F.layer_norm(x, [size]),
        )

    check(model, x, lowerer=lowerer, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16], ids=str)
def test_shifts_of_every_byte(dtype, lowerer):
    def model(x, by):
        return x >> 4, x << 4, x >> by, x << by, 100 >> by

    x, by = torch.arange(256).to(dtype), torch.tensor([0, 1, 7, 8, 9, 16, 200]).to(dtype)
    check(model, x, by[:, None], lowerer=lowerer)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_operands_are_rounded_to_sixteen_bits_first(dtype, lowerer):
    def model(x, tenth, whole):
        masks = x == 0.1, x > 0.1, x <= tenth, x != -1e4 - 1, x == whole, x < math.nan
        return masks, x - 0.1, 0.1 - x, x % 0.1, x.fmod(tenth), x + whole, x * 0.1, x**1e-9

    x = torch.tensor([0.1, 0.2, -1e4 - 1, 2049, 3], dtype=dtype)
    args = x, torch.tensor(0.1), torch.tensor([0, 1, -10_001, 2049, 3])
    check(model, *args, lowerer=lowerer, tolerance=0)
    check(lambda x: F.threshold(x, 0.1, -1), x.requires_grad_(), lowerer=lowerer, tolerance=0)


def test_promotion_and_exact_wide_types(lowerer):
    def model(big, small, flags, double):
        return (
            (
                big + 1,
                big // 3,
                big % -7,
                torch.div(big, -3, rounding_mode="trunc"),
                big >> 3,
                big * big,
            ),
            (
                1.0 - small,
                small + double[0],
                small == 0.1,
                small.sum(),
                small.long(),
                small.to(torch.uint8),
            ),
            (flags.cumsum(0), flags + flags, flags.sum(), flags * 2.5, flags.int().clamp(0.2, 0.7)),
            (
                double + 1e-12,
                (small * 0 + 49) / 49,
                torch.arange(0, 1, 0.1),
                big.to(torch.int8) + 300,
            ),
        )

    big = torch.tensor([2**62 + 7, -(2**40) - 1, 2**30 + 7])
    args = (
        big,
        torch.tensor([0.1, -2.5, 300.7]),
        torch.ones(300, dtype=torch.bool),
        torch.ones(2).double(),
    )
    check(model, *args, lowerer=lowerer)
    exact = compiled(model, lowerer=lowerer)(*args)[3]
    assert exact[0].tolist() == [1 + 1e-12] * 2 and exact[1].tolist() == [1.0] * 3


def test_half_precision_accumulates_in_float32(lowerer):
    x = torch.full([5000], 60.0, dtype=torch.float16)
    check(lambda x: (x.mean(), x.bfloat16().sum(), x.softmax(0)), x, lowerer=lowerer)


def test_normalisation_far_from_zero(lowerer):
    def model(x):
        return F.layer_norm(x, [64]), F.group_norm(x, 2), F.batch_norm(x, None, None, training=True)

    x = torch.randn(3, 4, 64) + 1000
    actual = compiled(model, lowerer=lowerer)(x)
    torch.testing.assert_close(actual, model(x.double()), rtol=0, atol=1e-3, check_dtype=False)


def test_attention_row_that_is_all_masked(lowerer):
    mask = torch.ones(5, 5, dtype=torch.bool).tril(-1)
    q = torch.randn(1, 2, 5, 8, requires_grad=True)
    check(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask), q, mask, lowerer=lowerer)


@pytest.mark.cpu_only
def test_flush_to_zero_stays_inside_xla():
    printed = python(
        """
        import torch
        tiny = torch.tensor([1e-40]).expand(1 << 20).clone(memory_format=torch.contiguous_format)
        seen = []
        @torch.library.custom_op("test::probe", mutates_args=())
        def probe(x: torch.Tensor) -> torch.Tensor:
            seen.append(bool((tiny * 0.5).view(torch.int32).all()))
            return x + 1
        probe.register_fake(torch.empty_like)
        def model(x, small):
            return probe(probe(x @ x) @ x), probe(small)[0] * 1e-20 * small * 1e-20
        run = torch.compile(model, backend="opaque_stablehlo", options={"lowerer": "jax"})
        flushed = {run(torch.ones(300, 300), torch.ones(2))[1][0].item() for _ in range(20)}
        print(all(seen), bool((tiny * 0.5).view(torch.int32).all()), len(flushed))
        """
    )
    assert printed.split() == ["True", "True", "1"]


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (lambda x, i: x[i], 4),
        (lambda x, i: x[:, i], -5),
        (lambda x, i: F.embedding(i, x), -1),
        (lambda x, i: x.index_select(0, i), 4),
        (lambda x, i: x.gather(1, i[None]), -1),
        (lambda x, i: x.scatter(1, i[None], 1.0), 4),
        (lambda x, i: x.index_put([i], x[0]), 2**40),
        (lambda x, i: x.index_add(0, i, x), 4),
        (lambda x, i: F.cross_entropy(x, i), 4),
        (lambda x, i: F.cross_entropy(x, i), -1),
        (lambda x, i: 7 // i, 0),
        (lambda x, i: x.long() % i, 0),
        (lambda x, i: torch.div(x.long(), i, rounding_mode="trunc"), 0),
    ],
)
def test_bad_data_raises_as_in_eager(function, bad, lowerer):
    x, good, index = torch.randn(4, 4), torch.tensor([1, 3, 2, 1]), torch.tensor([1, bad, 2, 1])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        function(x, index)
    run = compiled(function, lowerer=lowerer)
    with pytest.raises(eager.type, match=r"in aten::\w+ \(at .*test_numbers.py:\d+\)"):
        run(x, index)
    assert_same(run(x, good), function(x, good))


def test_nothing_after_bad_data_takes_effect():
    runs = []

    @custom_op()
    def counted(x: Tensor) -> Tensor:
        runs.append(1)
        return x + 1

    x = torch.zeros(3)
    with pytest.raises(IndexError):
        compiled(lambda x, i: x.add_(counted(counted(x)[i])))(x, torch.tensor([3]))
    assert (runs, x.tolist()) == ([1], [0, 0, 0])


def draws(x):
    noise = torch.rand_like(x) + torch.randn(x.shape) * torch.randint(5, x.shape)
    return F.dropout(x + noise, 0.3), torch.bernoulli(x.sigmoid()), torch.empty(4).uniform_(2, 3)


@pytest.mark.parametrize("training", [False, True])
def test_torch_rng_gives_eagers_draws(training):
    programs = check(draws, torch.randn(6, 50, requires_grad=training), islands=None)
    assert {island.reason for island in programs.islands} == {"draws from torch's generator"}


def test_checkpointing_replays_dropout():
    def block(x, w):
        return F.dropout(my_op(x @ w), 0.5).sin()

    def model(x, w):
        return checkpoint(
            block, checkpoint(block, x, w, use_reentrant=False), w, use_reentrant=False
        )

    x, w = (torch.randn(8, 8, requires_grad=True) for _ in range(2))
    assert "higher_order::run_with_rng_state" in check(model, x, w, islands=None).ops


def test_xla_rng_is_fresh_repeatable_and_well_distributed(lowerer):
    def model(x):
        pair = torch.rand_like(x), torch.rand_like(x)
        return *pair, torch.randn_like(x), F.dropout(x, 0.25), torch.randint(2, 7, x.shape).float()

    run, x = compiled(model, rng="xla", lowerer=lowerer), torch.ones(200_000)
    with watching() as programs:
        torch.manual_seed(1)
        first, second = torch.stack(run(x)), torch.stack(run(x))
    torch.manual_seed(1)
    assert torch.equal(torch.stack(run(x)), first)
    assert programs.ops == []
    moments = torch.tensor([[0.5, 1 / 12], [0.5, 1 / 12], [0, 1], [1, 1 / 3], [4, 2]])
    torch.testing.assert_close(
        torch.stack([first.mean(1), first.var(1)], 1), moments, atol=0.02, rtol=0
    )
    correlations = torch.corrcoef(torch.cat([first, second, first.roll(1, 1)])) - torch.eye(15)
    assert correlations.abs().max() < 0.012
    assert first[0].min() >= 0 and first[0].max() < 1


def test_xla_rng_dropout_uses_one_mask_both_ways():
    x = torch.ones(1000, requires_grad=True)
    result = compiled(lambda x: F.dropout(x, 0.5), rng="xla")(x)
    result.sum().backward()
    assert_same(x.grad, result.detach())
    assert 400 < result.count_nonzero() < 600


@pytest.mark.parametrize("training", [False, True])
def test_bfloat16_autocast(training):
    def model(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            y = F.gelu(F.linear(x, w))
            return torch.einsum("ab,cb->ac", y, w), F.layer_norm(y, [16])

    x, w = (torch.randn(16, 16).div(4).requires_grad_(training) for _ in range(2))
    programs = check(model, x, w, islands=None, tolerance=3e-2)
    assert {island.reason for island in programs.islands} <= {"faster in ATen"}


def test_inference_mode():
    model, x = torch.nn.Linear(3, 3), torch.randn(2, 3)
    with torch.inference_mode():
        result = compiled(lambda x: my_op(model(x)).add_(1))(x)
        assert_same(result, model(x).tanh() + 1)
    assert result.is_inference()


@pytest.mark.parametrize("training", [False, True])
def test_lstm(training):
    lstm = torch.nn.LSTM(4, 6, 2, batch_first=True).requires_grad_(training)
    x = torch.randn(2, 5, 4, requires_grad=training)
    with torch._dynamo.config.patch(allow_rnn=True), torch.set_grad_enabled(training):
        programs = check(lambda x: lstm(x.sin())[0] * 2, x, islands=None)
    assert "sine" in stablehlo_ops(programs.text)


def test_gradient_of_a_filled_value_counts_each_index_once():
    x, value = torch.randn(5, 5, requires_grad=True), torch.tensor(2.0, requires_grad=True)
    programs = check(torch.index_fill, x, 1, torch.tensor([0, 1, 1, 3, 3]), value, islands=None)
    assert "aten::index_fill" not in programs.ops


@pytest.mark.parametrize("length", [8, 300])
def test_softmax_of_huge_scaled_scores(length):
    """A fused product rounds differently from the one that the maximum was taken over."""
    x = torch.randn(4, length, length) * 1e12
    check(lambda x: ((x * 0.3).softmax(-1), (x * 0.7 + 1).log_softmax(-1).exp()), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("shape", [(3, 70, 131), (40, 64, 96), (5, 7, 9)], ids=str)
def test_extremes_keep_a_nan_wherever_it_lies(shape, dtype, lowerer):
    def model(x):
        along = [(x.amax(dim), *x.min(dim), x.abs().amax(dim)) for dim in range(3)]
        return x.max(), x.min(), x.amax((0, 2)), x.argmax(), along

    run = compiled(model, lowerer=lowerer)
    for at in [0, -1, *torch.randint(math.prod(shape), (20,)).tolist()]:
        x = torch.randn(shape, dtype=dtype)
        x.view(-1)[at] = math.nan if at % 2 else -math.nan
        assert_same(run(x), model(x), rtol=0, atol=0)


def _amax_by_scatter(x):
    rows = torch.arange(len(x))[:, None].expand_as(x) % 7
    return x.new_zeros(7, x.shape[1]).scatter_reduce(0, rows, x, "amax", include_self=False)


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "extreme",
    [lambda x: x.amax(1), lambda x: x.t().amin(0), lambda x: x.norm(math.inf, 1), _amax_by_scatter],
    ids=["amax", "view", "norm", "scatter"],
)
def test_gradient_of_an_extreme_finds_its_element(extreme, checkpointed, lowerer):
    def block(x, y):
        x, y = x.cumsum(1), y.cumsum(0) / 8
        return extreme(x * y + x), extreme((y / 2).sinh())

    def model(x, y):
        return checkpoint(block, x, y, use_reentrant=False) if checkpointed else block(x, y)

    x, y = (torch.randn(64, 199, requires_grad=True) for _ in range(2))
    programs = check(model, x, y, lowerer=lowerer, tolerance=1e-3)
    backward = [call.name for region in programs[1].plan.regions for call in region.calls]
    assert ("aten::sinh" in backward) == checkpointed


@pytest.mark.parametrize("length", [2**24, 2**24 + 2])
def test_index_of_an_extreme_is_exact_past_float32(length):
    x = torch.zeros(length, dtype=torch.uint8)
    x[-1] = 1
    check(lambda x: x.argmax(), x, tolerance=0)


@pytest.mark.parametrize("length", [8, 32, 48, 300])
def test_a_maximum_of_huge_products_is_one_of_them(length, lowerer):
    def model(x):
        scaled = x * 0.3
        shifted = scaled - scaled.amax(-1, keepdim=True)
        return (shifted / 2).exp(), (x * 0.7).logsumexp(-1), (x * 0.9).softmax(-1)

    x = torch.randn(12, length, length) * 1e12
    check(model, x, lowerer=lowerer)
    weights, function = ob.export(model, (x,), lowerer=lowerer).as_jax()
    results = jax.device_get(jax.jit(function)(weights, x.numpy()))
    assert_same(list(map(torch.tensor, results)), list(model(x)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_vectorised_functions(dtype, lowerer):
    """Short inputs never reach the vector code."""
    names = "atan", "tanh", "exp", "expm1", "log", "log1p", "sin", "cos", "tan", "rsqrt", "sigmoid"
    functions = [getattr(torch, name) for name in names]
    check(
        lambda x: [f(x) for f in functions], torch.rand(20, 40, dtype=dtype) + 0.1, lowerer=lowerer
    )


@pytest.mark.parametrize("reach", [1e-30, 4.0, 1e3, 1e6, 1e30])
def test_long_sines_are_as_precise_as_eager(reach):
    x = torch.linspace(-reach, reach, 20_000)
    x[100::1000] = math.nan
    near_zeros = torch.arange(-5000, 5000) * (math.pi / 2)
    x = torch.cat([x, near_zeros, torch.tensor([0.0, -0.0, math.nan])])
    results = compiled(lambda x: (x.sin(), x.cos(), x.tan()))(x)
    assert_same(results, (x.sin(), x.cos(), x.tan()), rtol=2.4e-7, atol=0)
    assert results[0][-3:-1].signbit().tolist() == [False, True]


def test_long_arctangents_are_as_precise_as_eager(lowerer):
    def model(y, x):
        return torch.atan2(y, x), y.atan(), y.asin(), y.acos()

    values = torch.cat([torch.tensor(SPECIALS), torch.randn(150), torch.logspace(-7, 7, 50)])
    y, x = (grid.clamp_min(-math.inf) for grid in torch.meshgrid(values, values, indexing="ij"))
    results = compiled(model, lowerer=lowerer)(y, x)
    assert_same(results, model(y, x), rtol=3.6e-7, atol=1e-37)
    numbers = ~results[0].isnan()
    assert torch.equal(results[0].signbit()[numbers], y.signbit()[numbers])


def test_long_powers_and_logarithms_of_whole_exponents_are_exact(lowerer):
    def model(x, binary, decimal):
        return x.exp2(), 10**x, binary.log2(), decimal.log10()

    whole = torch.arange(-30.0, 31).repeat(300)
    inputs = whole, whole.exp2(), (10 ** whole.double()).float()
    exact = [result.float() for result in model(*(x.double() for x in inputs))]
    run = compiled(model, lowerer=lowerer)
    assert_same(run(*inputs), [*exact[:2], whole, whole], rtol=0, atol=0)
    odd = torch.cat([torch.tensor(SPECIALS), torch.randn(len(whole) - len(SPECIALS)) * 8])
    assert_same(run(odd, odd, odd), model(odd, odd, odd), rtol=3.6e-7, atol=1e-37)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_few_whole_powers_of_ten_and_their_logarithms_are_exact(dtype, lowerer):
    def model(x, decimal):
        return 10**x, decimal.log10(), 10 ** x[0]

    whole = torch.arange(-37, 39, dtype=dtype)
    decimal = torch.tensor([float(f"1e{n}") for n in range(-37, 39)], dtype=dtype)
    results = compiled(model, lowerer=lowerer)(whole, decimal)
    assert_same(results, [decimal, whole, decimal[0]], rtol=0, atol=0)
    check(model, whole / 7, decimal * 3, lowerer=lowerer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("base", "logarithm"), [(2, torch.log2), (10, torch.log10)])
def test_logarithm_over_the_whole_range(base, logarithm, dtype, lowerer):
    limits = torch.finfo(dtype)
    whole = range(round(math.log(limits.tiny, base)) + 1, round(math.log(limits.max, base)))
    powers = torch.tensor([float(Fraction(base) ** n) for n in whole], dtype=dtype)
    run = compiled(lambda x: logarithm(x), lowerer=lowerer, require_full_compilation=True)
    assert run(powers).tolist() == list(whole)
    edges = [0, -0.0, -1, math.inf, -math.inf, math.nan, limits.tiny, limits.max, -limits.max]
    near_one = 1 + torch.arange(-50, 50, dtype=dtype) * limits.eps
    x = torch.cat([torch.tensor(edges, dtype=dtype), near_one, powers * 0.7])
    assert_same(run(x), logarithm(x), rtol=4 * limits.eps, atol=0)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_gradient_of_a_running_product_with_zeros(dim, lowerer):
    x = torch.randn(6, 40, 5)
    x[torch.rand(x.shape) < 0.1] = 0

    def model(x):
        return x.cumprod(dim) + torch.cumprod(x / 2, dim=dim)

    programs = check(model, x.requires_grad_(), islands=None, lowerer=lowerer)
    assert set(programs.ops) == {"aten::cumprod"} and len(programs.ops) <= 4


@pytest.mark.parametrize("op", [torch.scatter, torch.scatter_add])
def test_one_write_for_each_row_needs_no_scatter(op, lowerer):
    x, source = torch.randn(3, 5, 4), torch.randn(4, 2, 4)
    programs = check(op, x, 1, torch.randint(5, (3, 1, 4)), source, lowerer=lowerer)
    assert "scatter" not in stablehlo_ops(programs.text)
