"""In-place writes land exactly once, and cost what is written."""

import pytest
import torch
from support import assert_same, check, compiled, custom_op, my_op, watching
from torch import Tensor

pytestmark = pytest.mark.semantics


@custom_op(fake=lambda x, amount: None, mutates=["x"])
def add_in_place(x: Tensor, amount: Tensor) -> None:
    add_in_place.addresses.append(x.data_ptr())
    x.numpy()[...] += amount.numpy()


@custom_op(fake=lambda xs, other: torch.empty_like(xs[0]), mutates=["xs", "other"])
def double_all(xs: list[Tensor], other: Tensor | None) -> Tensor:
    for x in [*xs, other]:
        if x is not None:
            x.mul_(2)
    return xs[0] + 1


@pytest.fixture(params=[True, False], ids=["v2", "v1"])
def _both_wrappers(request):
    add_in_place.addresses = []
    with torch._inductor.config.patch(enable_auto_functionalized_v2=request.param):
        yield


def swap_rows(x, y):
    x[0], y[0] = y[0].clone(), x[0].clone()


def across_tensors(x, y):
    y[1] = 7
    x[0] = y[0]
    y[0] = 1


def nested_views(x, y):
    x[1][2] = 5
    x[1][0:2] = y[0, :2]
    x[:, ::2].mul_(2)
    return x.sum()


def by_index(x, y):
    x[torch.tensor([2, 0])] = y[:2]
    x.index_add_(1, torch.tensor([1, 1]), y[:, :2])
    return x.sum(0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x.add_(y).sin(),
        lambda x, y: (x.t()[1].mul_(2), x + y),
        lambda x, y: (x.clone(), x.copy_(y), y.zero_()),
        lambda x, y: x.unsqueeze(0)[:, 1:3].fill_(2),
        swap_rows,
        across_tensors,
        nested_views,
        by_index,
    ],
)
@pytest.mark.parametrize(
    "layout", [lambda x: x, lambda x: x.t(), lambda x: x.repeat(2, 2)[1:5, 2:6]]
)
def test_writes_to_inputs_and_their_views(function, layout):
    check(function, layout(torch.randn(4, 4)), torch.randn(4, 4))


def test_inputs_that_alias_each_other():
    def model(x, row):
        row.mul_(2)
        return x + 1

    base, expected = torch.ones(3, 3), torch.ones(3, 3)
    assert_same(compiled(model)(base, base[1]), model(expected, expected[1]))
    assert_same(base, expected)


@pytest.mark.usefixtures("_both_wrappers")
def test_mutating_op_gets_the_callers_tensor_itself():
    def model(x, y):
        before = x @ x
        add_in_place(x, y * 2)
        add_in_place(x, y)
        return before + x

    x, y = torch.randn(256, 256), torch.randn(256, 256)
    check(model, x, y, islands=[add_in_place] * 2, tolerance=1e-3)
    add_in_place.addresses.clear()
    compiled(model)(x, y)
    assert add_in_place.addresses == [x.data_ptr()] * 2


def keeps_the_old_state(x, y):
    z = x * 2
    old = z.clone()
    add_in_place(z, y)
    return old, z, my_op(z)


def through_views(x, y):
    add_in_place(x[1], y[0])
    add_in_place(x[:, 1:3], y[:, :2])
    return x[1] * 2


def reads_itself(x, y):
    add_in_place(x, x)
    return x.add_(1).clone()


def several_at_once(x, y):
    z = y + 1
    return double_all([x[0], z], y) + double_all([z[1]], None), z


@pytest.mark.usefixtures("_both_wrappers")
@pytest.mark.parametrize(
    "function", [keeps_the_old_state, through_views, reads_itself, several_at_once]
)
def test_mutating_ops(function):
    assert check(function, torch.randn(4, 4), torch.randn(4, 4), islands=None).ops


@pytest.mark.usefixtures("_both_wrappers")
@pytest.mark.parametrize("view", [lambda x: x[:, 1:3], lambda x: x[2]])
@pytest.mark.parametrize("written_first", [False, True])
@pytest.mark.parametrize("starts", [(3, 0, 1), (0, 3)])
def test_mutating_op_on_a_view_of_an_input_at_any_offset(view, written_first, starts):
    def model(x):
        if written_first:
            x.t()[:2, 1:].fill_(1)
        add_in_place(view(x), torch.ones(()))
        return x.sum(0)

    run = compiled(model)
    for start in starts:
        actual = torch.randn(8, 8)
        expected = actual.clone()
        assert_same(run(actual[::2, start : start + 4]), model(expected[::2, start : start + 4]))
        assert_same(actual, expected)


def by_slice(cache, row, position):
    cache[:, 5] = row.sin()


def by_position(cache, row, position):
    cache.index_copy_(1, position, row.sin()[:, None])


def by_op(cache, row, position):
    add_in_place(cache[:, 5], row.sin())
    return cache[:, 5] * 2


@pytest.mark.usefixtures("_both_wrappers")
@pytest.mark.parametrize("update", [by_slice, by_position, by_op])
def test_updating_one_row_never_moves_the_cache(update):
    cache, row, position = torch.zeros(2, 1000, 8), torch.randn(2, 8), torch.tensor([5])
    (program,) = check(update, cache, row, position, islands=None)
    crossing = [v for step in program.plan.islands for v in step.operands + step.results]
    assert all(1000 not in v.tensor.shape for v in crossing + program.plan.block.outputs)
    with torch.profiler.profile(record_shapes=True) as profile:
        compiled(update)(cache, row, position)
    copies = [
        e.input_shapes[0] for e in profile.events() if e.name in ("aten::copy_", "aten::clone")
    ]
    assert all(torch.Size(shape).numel() < cache.numel() / 2 for shape in copies)


def test_batch_norm_statistics_in_training():
    def make():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6))

    eager, model = make(), make()
    run = compiled(model)
    with watching() as programs:
        for x in torch.randn(3, 8, 4):
            assert_same(run(x), eager(x))
    assert_same(model.state_dict(), eager.state_dict())
    assert programs.ops == []


@pytest.mark.parametrize("optimiser", [torch.optim.AdamW, torch.optim.SGD])
@pytest.mark.parametrize("foreach", [True, False])
def test_compiled_optimiser_step(optimiser, foreach):
    def train(wrap):
        torch.manual_seed(0)
        model = torch.nn.Linear(4, 3)
        step = wrap(optimiser(model.parameters(), lr=0.1, weight_decay=0.1, foreach=foreach).step)
        for x in torch.randn(3, 5, 4):
            model.zero_grad()
            model(x).square().sum().backward()
            step()
        return model.state_dict()

    with watching() as programs:
        actual = train(lambda step: compiled(lambda: step(), fullgraph=False))
    assert_same(actual, train(lambda step: step))
    assert len(programs) >= 3 and programs.ops == []
