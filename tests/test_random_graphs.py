"""Random programs that mix views, writes, islands, dtypes, odd strides and special values."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import assert_same, compiled, custom_op, twin, watching
from torch import Tensor

pytestmark = [pytest.mark.semantics, pytest.mark.slow]


@custom_op()
def doubled(x: Tensor) -> Tensor:
    return torch.empty_like(x).copy_(x + x)


@custom_op(fake=lambda x: None, mutates=["x"])
def zero_first_row(x: Tensor) -> None:
    x[0] = 0


# Each takes and gives 4 x 4 tensors. All are exact, so that no rounding can flip a comparison.
STEPS = {
    "transpose": lambda a, b: a.t(),
    "strided view": lambda a, b: torch.cat([a, b], 1)[:, ::2],
    "repeated row": lambda a, b: a[1].expand(4, 4),
    "flip": lambda a, b: a.flip(0),
    "clone": lambda a, b: a.clone(),
    "add": lambda a, b: a + b,
    "maximum": lambda a, b: torch.maximum(a, b),
    "where": lambda a, b: torch.where(a > b, a, b),
    "row maximum": lambda a, b: a.amax(1, keepdim=True) + b,
    "gather": lambda a, b: a.gather(1, (b > 0).long()),
    "to float64": lambda a, b: a.double(),
    "to bool": lambda a, b: a.bool(),
    "add in place": lambda a, b: a.add_(b.clone()),
    "write a row": lambda a, b: (a[2].copy_(b[0].clone()), a)[1],
    "write a corner": lambda a, b: (a.t()[:2, 1:].fill_(1), a)[1],
    "write by index": lambda a, b: a.index_put_([torch.tensor([3, 0])], b[:2].clone()),
    "island": lambda a, b: doubled(a),
    "mutating island": lambda a, b: (zero_first_row(a), a)[1],
    "mutating island on a view": lambda a, b: (zero_first_row(a[:, 1:3]), a)[1],
}
LAYOUTS = [lambda x: x[:4, :4].clone(), lambda x: x[:4, :4].clone().t(), lambda x: x[::2, 3:7]]
VALUES = [0.0, -0.0, 1.0, -2.0, 0.5, 3.0, math.inf, -math.inf, math.nan]


@st.composite
def tensors(draw):
    dtype = draw(
        st.sampled_from([torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.bool])
    )
    pool = torch.tensor(VALUES if dtype.is_floating_point else VALUES[:6])
    picks = torch.randint(
        len(pool), (8, 8), generator=torch.Generator().manual_seed(draw(st.integers(0, 99)))
    )
    return draw(st.sampled_from(LAYOUTS))(pool[picks].to(dtype))


def program_of(steps):
    def program(*inputs):
        values = list(inputs)
        for step, first, second in steps:
            values.append(step(values[first % len(values)], values[second % len(values)]))
        return values[-3:]

    return program


def outcome(run, inputs):
    inputs = list(map(twin, inputs))
    return run(*inputs), inputs


def agrees(run, inputs, expected):
    try:
        assert_same(outcome(run, inputs), expected, rtol=0, atol=0)
    except Exception:
        return False
    return True


@settings(
    max_examples=80,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(
    st.lists(tensors(), min_size=2, max_size=2),
    st.lists(
        st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 11), st.integers(0, 11)),
        min_size=3,
        max_size=10,
    ),
)
def test_random_graph_matches_eager(inputs, drawn):
    steps = [(STEPS["add"], 0, 1)]
    for name, first, second in drawn:
        try:
            outcome(program_of([*steps, (STEPS[name], first, second)]), inputs)
        except RuntimeError:
            continue
        steps.append((STEPS[name], first, second))
    program = program_of(steps)
    expected = outcome(program, inputs)
    torch.compiler.reset()
    # What torch's own tracing gets wrong is not ours to match.
    if agrees(torch.compile(program, backend="aot_eager"), inputs, expected):
        with watching() as programs:
            assert_same(outcome(compiled(program, dynamic=False), inputs), expected, rtol=0, atol=0)
        assert len(programs) == 1 and all(op.startswith("test::") for op in programs.ops)
