"""Every kind of island: signatures, effects, higher-order ops, plain functions, host values."""

import operator
from typing import Optional

import pytest
import torch
import torchvision
from support import (
    assert_same,
    check,
    compiled,
    custom_op,
    hand_built,
    my_op,
    stablehlo_ops,
    twin,
    watching,
)
from torch import Tensor
from torch._higher_order_ops import effects, scan, while_loop
from torch._higher_order_ops import map as map_rows
from torch._prims import rng_prims

from opaque_backend.backend import opaque_stablehlo
from opaque_backend.errors import IslandError

pytestmark = pytest.mark.semantics


def test_every_argument_type_arrives_as_in_eager():
    seen = []

    @custom_op(fake=lambda xs, *_, **__: torch.empty_like(xs[0]))
    def anything(
        xs: list[Tensor],
        gaps: list[Optional[Tensor]],  # noqa: UP045  (the schema parser's spelling)
        absent: Tensor | None,
        text: str,
        number: torch.types.Number,
        sizes: list[int],
        scales: list[float],
        dtype: torch.dtype,
        device: torch.device,
        flag: bool = True,
        *,
        last: float = 0.5,
    ) -> Tensor:
        constants = (
            gaps[0],
            absent,
            text,
            number,
            list(sizes),
            list(scales),
            dtype,
            device,
            flag,
            last,
        )
        seen.append(repr(constants))
        return xs[0] + xs[1] * gaps[1]

    def model(x):
        text = 'a "quoted" {é} \\ \n %0 )'
        return anything(
            [x + 1, x], [None, x * 2], None, text, 3, [], [1.5], torch.int8, x.device, last=2.0
        )

    check(model, torch.randn(3), islands=[anything])
    assert seen[0] == seen[1]


def test_results_in_lists_and_tuples_with_no_tensor_input():
    @custom_op(fake=lambda n: (torch.empty(n), torch.empty((), dtype=torch.int64)))
    def source(n: int) -> tuple[Tensor, Tensor]:
        return torch.arange(n, dtype=torch.float32), torch.tensor(n)

    @custom_op(fake=lambda x: [torch.empty_like(x) for _ in range(3)])
    def powers(x: Tensor) -> list[Tensor]:
        return [x**n for n in range(3)]

    def model(x):
        ramp, count = source(4)
        _, _, squares = powers(x + ramp)
        return squares * count

    check(model, torch.randn(4), islands=[source, powers])


def test_symbolic_int_arguments_and_results():
    @custom_op(fake=lambda x, n: x.new_empty(x.shape[0] + n))
    def padded(x: Tensor, n: int) -> Tensor:
        return torch.nn.functional.pad(x, (0, n))

    def model(x):
        return padded(x * 2, x.shape[0] // 2) + 1

    run = compiled(model, dynamic=True)
    for size in (4, 9, 6):
        x = torch.randn(size)
        assert_same(run(x), model(x))


def test_equal_calls_of_a_pure_op_are_not_merged_in_training():
    runs = []

    @custom_op()
    def counted(x: Tensor) -> Tensor:
        runs.append(1)
        return x.clone()

    counted.register_autograd(lambda ctx, grad: grad)
    check(
        lambda x: counted(x) * counted(x), torch.randn(3, requires_grad=True), islands=[counted] * 2
    )
    assert len(runs) == 4


def test_effectful_ops_run_in_order_forward_and_backward():
    log = []

    @custom_op(fake=lambda x, tag: None)
    def note(x: Tensor, tag: str) -> None:
        log.append(tag)

    @custom_op()
    def traced(x: Tensor, tag: str) -> Tensor:
        log.append(tag)
        return x.clone()

    def backward(ctx, grad):
        return traced(grad, f"back {ctx.tag}"), None

    traced.register_autograd(
        backward, setup_context=lambda ctx, inputs, output: setattr(ctx, "tag", inputs[1])
    )
    for op in (note, traced):
        effects._register_effectful_op(op._opoverload, effects._EffectType.ORDERED)

    def model(x, y):
        slow = traced((x @ x @ x).sin(), "slow")
        note(y, "unused")
        return slow.sum() + traced(y, "fast").sum()

    x = torch.randn(300, 300).div(20).requires_grad_()
    check(model, x, torch.randn(2, requires_grad=True), islands=None, tolerance=1e-3)
    assert log == ["slow", "unused", "fast", "back fast", "back slow"] * 2


@pytest.mark.parametrize("taken", [True, False])
def test_cond_runs_only_the_island_of_the_branch_taken(taken, lowerer):
    runs = []

    @custom_op()
    def counted(x: Tensor) -> Tensor:
        runs.append(1)
        return x + 1

    def model(flag, x):
        return torch.cond(flag, lambda x: counted(x.sin()) * 2, lambda x: x.cos(), (x,)) + 1

    x = torch.randn(3, 4)
    with watching() as programs:
        result = compiled(model, lowerer=lowerer)(torch.tensor(taken), x)
    assert_same(result, ((x.sin() + 1) * 2 if taken else x.cos()) + 1)
    assert len(runs) == taken
    assert programs.ops == [counted._qualname]
    assert "case" in stablehlo_ops(programs.text)


def test_cond_has_eagers_gradients():
    def model(x, w):
        return torch.cond(x.sum() > 0, lambda: my_op(x @ w), lambda: (x @ w).cos())

    for sign in (1, -1):
        x, w = torch.rand(3, 3).mul(sign).requires_grad_(), torch.randn(3, 3, requires_grad=True)
        assert set(check(model, x, w, islands=None).ops) == {"mylib::my_op"}


def test_while_loop_with_islands_in_its_condition_and_body(lowerer):
    def model(x):
        def step(count, x):
            return count + 1, my_op(my_op(x) * 0.9)

        return while_loop(lambda count, x: my_op(x).max() > 0.2, step, (torch.tensor(0), x))

    programs = check(model, torch.rand(2, 3) + 1, islands=[my_op] * 3, lowerer=lowerer)
    assert "while" in stablehlo_ops(programs.text)


def test_loop_stops_when_its_island_raises():
    @custom_op()
    def failing(x: Tensor) -> Tensor:
        raise KeyError("in the loop")

    def model(x):
        return while_loop(lambda x, y: x.sum() > 0, lambda x, y: (x + 1, failing(y)), (x, x * 2))

    with pytest.raises(KeyError, match="in the loop"):
        compiled(model)(torch.ones(2))


def test_scan_and_map(lowerer):
    def model(rows, w):
        def step(state, row):
            state = my_op(state @ w + row)
            return state, state.sum()

        return scan(step, torch.zeros(3), rows), map_rows(lambda row: my_op(row) @ w, rows)

    programs = check(
        model, torch.randn(5, 3), torch.randn(3, 3), islands=[my_op] * 2, lowerer=lowerer
    )
    assert stablehlo_ops(programs.text).count("while") == 2


def test_flex_attention_is_an_island():
    from torch.nn.attention.flex_attention import flex_attention

    def model(q, bias):
        return flex_attention(q * 2, q, q, lambda score, b, h, i, j: score + bias[j]) + 1

    programs = check(model, torch.randn(1, 2, 16, 8), torch.randn(16), islands=None)
    assert programs.ops == ["higher_order::flex_attention"]


@pytest.mark.parametrize(
    ("nesting", "paths"),
    [
        (lambda a, b: (a, (b, a - b)), [[0], [1, 0], [1, 1]]),
        (lambda a, b: (a,), [[0]]),
        (lambda a, b: [a, None, b], [[2], [0]]),
    ],
)
def test_plain_function_in_a_hand_built_graph(nesting, paths):
    runs, x = [], torch.randn(3)

    def plain(x, scale):
        runs.append(x.tolist())
        return nesting(x * scale, x + 1)

    def build(node, placeholder):
        described = nesting(torch.empty(3), torch.empty(3))
        call = node(plain, (node(torch.ops.aten.sin.default, (placeholder,), x), 2.0), described)
        outputs = []
        for path in paths:
            part, value = call, described
            for index in path:
                value = value[index]
                part = node(operator.getitem, (part, index), value)
            outputs.append(node(torch.ops.aten.cos.default, (part,), value))
        return outputs

    expected = hand_built(build, x)(x)
    runs.clear()
    run = opaque_stablehlo(hand_built(build, x), [x])
    assert runs == []
    with watching() as programs:
        assert_same(list(run(x)), list(expected))
    assert len(runs) == 1
    assert [(island.op, island.reason) for island in programs.islands] == [
        ("test_islands::plain", "Python function")
    ]


@pytest.mark.parametrize("nesting", [lambda y: y, lambda y: (y, [None, {"again": y}])])
def test_hand_built_graph_may_nest_its_results(nesting):
    x = torch.randn(3)
    graph = hand_built(lambda node, x0: nesting(node(torch.ops.aten.sin.default, (x0,), x)), x)
    assert_same(opaque_stablehlo(graph, [x])(x), nesting(x.sin()))


def test_rng_state_ops_are_islands_that_replay():
    def model(x):
        state, first = rng_prims.run_and_save_rng_state(torch.ops.aten.rand_like.default, x + 1)
        return first * 2, rng_prims.run_with_rng_state(
            state, torch.ops.aten.rand_like.default, x
        ) * 2

    x = torch.zeros(5)
    graph = torch.fx.experimental.proxy_tensor.make_fx(model)(x)
    run = opaque_stablehlo(graph, [x])
    torch.manual_seed(1)
    with watching() as programs:
        first, replayed = run(x)
    torch.manual_seed(1)
    assert_same((first, replayed), (torch.rand(5) * 2, first))
    assert programs.ops == [
        "higher_order::run_and_save_rng_state",
        "higher_order::run_with_rng_state",
    ]


def test_higher_order_op_from_the_future_is_an_island():
    class Twice(torch._ops.HigherOrderOperator):
        def __call__(self, op, x):
            return super().__call__(op, x)

    twice = Twice("twice")
    twice.py_impl(torch._C.DispatchKey.CompositeExplicitAutograd)(lambda op, x: (op(op(x)),))
    twice.fallthrough(torch._C.DispatchKey.AutogradCPU)
    x = torch.randn(3)

    def build(node, placeholder):
        call = node(twice, (torch.ops.aten.sin.default, placeholder), (x,))
        return [node(torch.ops.aten.neg.default, (node(operator.getitem, (call, 0), x),), x)]

    with watching() as programs:
        assert_same(list(opaque_stablehlo(hand_built(build, x), [x])(x)), [-x.sin().sin()])
    assert programs.ops == ["higher_order::twice"]


@pytest.fixture
def _capturing():
    with torch._dynamo.config.patch(
        capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True
    ):
        yield


@pytest.mark.usefixtures("_capturing")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x * 2).nonzero().sum(0) + 1,
        lambda x: x[x.sin() > 0].sum() * x.cos(),
        lambda x: (torch.unique((x * 2).long(), return_counts=True), x + 1),
        lambda x: x.cos() * (x > 0).sum().item() + 1,
        lambda x: x.cos() + (x * 2).max().item(),
        lambda x: my_op(x[x * 2 > 0]) * 2,
    ],
)
def test_data_dependent_results_stay_in_one_program(function):
    run = compiled(function)
    for x in (torch.randn(4, 5), torch.randn(4, 5).relu(), torch.zeros(4, 5)):
        with watching() as programs:
            assert_same(run(x), function(x))
        assert len(programs) == 1
        assert any(region.calls for region in programs[0].plan.regions)


@pytest.mark.usefixtures("_capturing")
def test_boolean_mask_has_eagers_gradient():
    check(lambda x: x[x > 0].sin().sum(), torch.randn(9, requires_grad=True), islands=None)


@pytest.mark.usefixtures("_capturing")
def test_torchvision_nms():
    def model(corners, scores):
        boxes = torch.cat([corners, corners + 0.4], 1)
        return boxes[torchvision.ops.nms(boxes, scores.sigmoid(), 0.3)] * 2

    programs = check(model, torch.rand(30, 2), torch.randn(30), islands=None)
    assert len(programs) == 1
    assert "torchvision::nms" in programs.ops


@pytest.mark.parametrize(
    ("lie", "message"),
    [
        (
            lambda x: [x[1:].clone(), x + 1],
            r"returned float32\[3\] where its fake kernel gives float32\[4\]",
        ),
        (lambda x: [x.double(), x + 1], r"returned float64\[4\]"),
        (lambda x: [x[None].clone(), x + 1], r"returned float32\[1, 4\]"),
        (lambda x: [x + 1], "returned 1 results where its fake kernel gives 2"),
        (lambda x: [x + 1] * 3, "returned 3 results"),
    ],
)
@pytest.mark.parametrize("then", [lambda y: y, torch.sin], ids=["host", "xla"])
def test_lying_op_is_named(lie, message, then):
    @custom_op(fake=lambda x: [torch.empty_like(x), torch.empty_like(x)])
    def liar(x: Tensor) -> list[Tensor]:
        return lie(x)

    with pytest.raises(
        IslandError, match=rf"test::liar_\d+ \(at .*test_islands.py:\d+\) {message}"
    ):
        compiled(lambda x: then(liar(x + 1)[0]))(torch.randn(4))


def test_lying_cpp_op_is_named(cpp):
    with pytest.raises(IslandError, match=r"cpp::too_short .* returned float32\[3\]"):
        compiled(lambda x: cpp.too_short(x + 1) + 1)(torch.randn(4))


@pytest.mark.parametrize("rows", [3, 400])
@pytest.mark.parametrize(
    "relayout",
    [
        lambda x: x.t().contiguous().t(),
        lambda x: x.repeat(1, 2)[:, : x.shape[1]],
        lambda x: x[:1].clone().expand(x.shape),
        lambda x: (-x)._neg_view(),
    ],
)
def test_other_strides_than_the_fake_are_accepted(relayout, rows):
    @custom_op()
    def strided(x: Tensor) -> Tensor:
        return relayout(x)

    x = torch.randn(rows, 400)
    actual = compiled(lambda x: (strided(x * 2) + 1, my_op(strided(x).flatten())))(twin(x))
    torch.testing.assert_close(actual, (relayout(x * 2) + 1, relayout(x).flatten().tanh()))
