"""`ob.opaque`, the callback table, `inline_ops`, einsum, and ops with no fake kernel."""

import collections
import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import torch
from support import assert_same, check, compiled, custom_op, stablehlo_ops, watching
from torch import Tensor

import opaque_backend as ob
from opaque_backend.errors import FakeInferenceError, IslandError, OptionError

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Boxed:
    content: Tensor


@pytest.mark.parametrize("dynamic", [False, True])
def test_opaque_function_with_pytrees(dynamic):
    runs = []

    def nesting(x, size):
        return {"erf": x, "parts": Pair([x.new_zeros(size), None], (Boxed(x.long()),))}

    @ob.opaque(fake=lambda named, pair, *, mode, size: nesting(named["x"], size))
    def special(named, pair, *, mode, size):
        runs.append((mode, pair.right, size))
        x = torch.from_numpy(scipy.special.erf(named["x"].numpy() * pair.right))
        return nesting(x + pair.left.content, size)

    def model(x):
        found = special({"x": x.sin()}, Pair(Boxed(x), 2.5), mode="é", size=x.shape[0] + 1)
        return found["erf"].cos(), found["parts"].left, found["parts"].right[0].content + 1

    programs = check(model, torch.randn(4), islands=None, dynamic=dynamic)
    assert runs == [("é", 2.5, 5)] * 2
    assert len(programs) == 1 and "test_extending::special" in programs.ops


def test_opaque_function_may_return_numpy_and_needs_no_fake_when_like_its_input():
    @ob.opaque
    def reverse(x):
        return x.numpy()[::-1]

    programs = check(lambda x: reverse(x * 2) + 1, torch.randn(4), islands=[reverse])
    assert "@test_extending.reverse" in programs.text


def test_opaque_backward():
    def backward(grad, x, power, weight):
        return grad * power * x ** (power - 1) * weight, None, grad * x**power

    @ob.opaque(backward=backward)
    def weighted(x, power, weight):
        return np.power(x.numpy(), power) * weight.numpy()

    x, w = (torch.randn(4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(lambda x, w: weighted(x, weight=w, power=3), (x, w))
    islands = [weighted, "test_extending::weighted_backward"]
    check(lambda x, w: weighted(x.sin(), weight=w, power=3).cos(), x, w, islands=islands)


def test_opaque_without_a_backward_fails_only_when_differentiated():
    @ob.opaque
    def plain(x):
        return x.numpy() + 1

    for run in (lambda x: plain(x) * 2, compiled(lambda x: plain(x) * 2)):
        result = run(torch.ones(2, requires_grad=True))
        assert result.tolist() == [4, 4]
        with pytest.raises(IslandError, match="plain has no gradient. Pass backward="):
            result.sum().backward()


@pytest.mark.parametrize("training", [False, True])
def test_opaque_effects_run_in_order_and_pure_ones_may_be_dropped(training):
    log = []

    def noting(x, tag):
        log.append(tag)
        return x.detach() + 1

    effectful, pure = ob.opaque(noting, effectful=True), ob.opaque(noting)
    silent = ob.opaque(lambda: log.append("no result"), fake=lambda: None)

    def model(x):
        effectful(x.sin(), "first"), pure(x, "unused"), silent(), effectful(x, "last")
        return x * 2

    compiled(model)(torch.ones(2, requires_grad=training))
    assert log == ["first", "no result", "last"]


def test_opaque_with_a_data_dependent_shape():
    def fake(x):
        return x.new_empty(torch.library.get_ctx().new_dynamic_size())

    unique = ob.opaque(lambda x: np.unique(x.numpy()), fake=fake)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        programs = check(lambda x: unique(x.round()).sum() + x, torch.randn(20), islands=None)
    assert len(programs) == 1


def test_opaque_functions_of_one_name_stay_apart():
    def adding(amount):
        return ob.opaque(lambda x: x + amount)

    one, ten = adding(1), adding(10)
    check(lambda x: one(x) * ten(x), torch.randn(3), islands=[one, ten])


@pytest.fixture
def scale():
    @custom_op()
    def scale(x: Tensor, factor: float) -> Tensor:
        return x * factor

    return scale


def test_rebinding_a_name_takes_effect_on_a_compiled_model(scale, ffi_library):
    run, x = compiled(lambda x: scale(x.t() + 1, 3.0) - 1), torch.randn(2, 3)

    def expect(island, routes):
        with watching() as programs:
            torch.testing.assert_close(run(x), island(x.t() + 1) - 1)
        assert [found.route for found in programs.islands] == routes

    expect(lambda y: y * 3, ["python"])
    ob.register_callback(scale._qualname, lambda y, factor: y.numpy() + np.float32(factor))
    expect(lambda y: y + 3, ["python"])
    ob.register_ffi_target(scale._qualname, ffi_library, "add_position")
    expect(lambda y: y + torch.arange(6).view(3, 2), ["native"])
    ob.register_ffi_target(scale._qualname, ffi_library, "scale")
    expect(lambda y: y * 3, ["native"])
    for offset in (5, 6):
        ob.register_lowering(scale)(lambda y, factor, offset=offset: y * factor + offset)
        expect(lambda y, offset=offset: y * 3 + offset, [])
    ob.register_callback(scale, None)
    expect(lambda y: y * 3, ["python"])


def test_callback_takes_over_from_a_cpp_kernel(cpp):
    ob.register_callback("cpp::mul4", lambda x: x * 5)
    try:
        assert compiled(lambda x: cpp.mul4(x + 1))(torch.ones(1)).item() == 10
    finally:
        ob.register_callback("cpp::mul4", None)


def test_ffi_errors_name_their_cause(scale, ffi_library):
    with pytest.raises(OptionError, match="undefined symbol: missing"):
        ob.register_ffi_target(scale, ffi_library, "missing")
    ob.register_ffi_target(scale, ffi_library, "scale")
    with pytest.raises(IslandError, match=f"{scale._qualname}: the factor is negative"):
        compiled(lambda x: scale(x, -1.0))(torch.ones(2))


def test_registered_lowering(scale, lowerer):
    ob.register_lowering(scale)(lambda x, factor: jnp.multiply(x, factor))
    programs = check(lambda x: scale(x.t().sin(), 2.0).cos(), torch.randn(2, 3), lowerer=lowerer)
    assert "custom_call" not in programs.text
    ob.register_lowering(scale)(lambda x, factor: x[1:])
    with pytest.raises(Exception, match=f"lowering registered for {scale._qualname}"):
        compiled(lambda x: scale(x, 2.0))(torch.ones(3))


def project(x: Tensor, w: Tensor) -> Tensor:
    return torch.einsum("...n,mn->...m", x, w)


def one_product(programs):
    return stablehlo_ops(programs.text) == ["dot_general"]


def test_einsum_is_one_product(lowerer):
    x, w = torch.randn(2, 3, 4), torch.randn(5, 4)
    assert one_product(check(project, x, w, lowerer=lowerer))
    check(project, x.requires_grad_(), w.requires_grad_(), lowerer=lowerer)


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhqd,bkhd->hbkq", [(2, 3, 4, 5), (2, 6, 3, 5)]),
        ("ij , jk", [(2, 3), (3, 4)]),
        ("...ij,...jk->...ik", [(2, 5, 3, 4), (5, 4, 2)]),
        ("...ij,...jk->...ik", [(1, 3, 4), (5, 4, 2)]),
        ("ij,ji->", [(2, 3), (3, 2)]),
        ("ii,ij->j", [(3, 3), (3, 2)]),
        ("ij,jk->k", [(2, 3), (3, 4)]),
        ("i,j,k->kij", [(2,), (3,), (4,)]),
    ],
)
def test_einsum_forms(equation, shapes, lowerer):
    operands = [torch.randn(shape, requires_grad=True) for shape in shapes]
    check(lambda *operands: torch.einsum(equation, *operands), *operands, lowerer=lowerer)


@pytest.mark.parametrize("inferred", [False, True])
def test_einsum_wrapper_is_a_black_box_until_it_is_listed(inferred, lowerer):
    x, w = torch.randn(2, 3, 4), torch.randn(5, 4)
    op = custom_op(fake=None if inferred else project)(project)
    if inferred:
        ob.infer_fake(op, x, w)
    check(lambda x, w: op(x, w), x, w, islands=[op], lowerer=lowerer)
    assert one_product(check(lambda x, w: op(x, w), x, w, inline_ops=[op], lowerer=lowerer))


def test_inlined_op_keeps_its_straight_through_gradient(scale):
    @custom_op()
    def quantise(x: Tensor) -> Tensor:
        steps = scale(x, 4.0)
        steps.round_()
        return steps / torch.tensor(4.0)

    quantise.register_autograd(lambda ctx, grad: grad)
    x = torch.randn(6, requires_grad=True)
    check(lambda x: quantise(x * 2).sin(), x, inline_ops=[quantise], islands=[scale])
    check(lambda x: quantise(x * 2).sin(), x, inline_ops=[quantise, scale])


def test_body_that_cannot_be_inlined_is_named():
    with pytest.raises(Exception, match="mylib::my_op .* is in inline_ops, but its body cannot"):
        compiled(lambda x: torch.ops.mylib.my_op(x), inline_ops=["mylib::my_op"])(torch.ones(2))


def test_explain_prints_a_working_stub_for_an_op_without_a_fake(cpp):
    @custom_op(fake=None)
    def bare(x: Tensor, *, n: int = 1) -> Tensor:
        return x + n

    for op, name in [(cpp.no_fake, "cpp::no_fake"), (bare, bare._qualname)]:
        report = ob.explain(lambda x, op=op: op(x.sin()).cos())(torch.ones(3))
        assert list(report.missing_fakes) == [name]
        assert f'@torch.library.register_fake("{name}")' in str(report)
    exec(report.missing_fakes[bare._qualname], {"torch": torch})
    check(lambda x: bare(x.sin(), n=2), torch.ones(3), islands=[bare])


def test_infer_fake_keeps_a_cpp_ops_dimension_dynamic(cpp):
    ob.infer_fake(cpp.fake_inferred, torch.randn(1, 5, 3))
    run = compiled(lambda x: cpp.fake_inferred(x + 1), dynamic=True)
    with watching() as programs:
        for length in (4, 9, 30):
            x = torch.randn(2, length, 3, dtype=torch.float64)
            assert_same(run(x), (x + 1) * 4)
    assert len(set(programs)) == 1


@pytest.mark.parametrize(
    "body",
    [
        lambda x, y, n: torch.cat([x, y]),
        lambda x, y, n: x[::2].repeat(1, n),
        lambda x, y, n: x @ y.t(),
        lambda x, y, n: x.flatten().clone(),
        lambda x, y, n: x[1:].sum(1, keepdim=True).long(),
        lambda x, y, n: x.new_zeros(7, 2 * y.shape[0] + 1),
    ],
)
def test_infer_fake_finds_simple_rules(body):
    @custom_op(fake=None)
    def shaped(x: Tensor, y: Tensor, n: int) -> Tensor:
        return body(x, y, n)

    ob.infer_fake(shaped, torch.randn(4, 4), torch.randn(4, 4), 2)
    check(lambda x, y: shaped(x, y, 3) + 1, torch.randn(11, 6), torch.randn(5, 6), islands=[shaped])


@pytest.mark.parametrize(
    ("body", "why"),
    [
        (lambda x: x[x > 0], "depends on the data"),
        (lambda x: x.new_zeros(len(x).bit_length()), "no simple function"),
    ],
)
def test_infer_fake_refuses(body, why):
    @custom_op(fake=None)
    def shaped(x: Tensor) -> Tensor:
        return body(x)

    with pytest.raises(FakeInferenceError, match=f"(?s){why}.*register_fake"):
        ob.infer_fake(shaped, torch.rand(6) + 1)


def test_wrong_guess_is_caught():
    @custom_op(fake=None)
    def capped(x: Tensor) -> Tensor:
        return x[:500].clone()

    ob.infer_fake(capped, torch.randn(4))
    for dynamic in (False, True):
        with pytest.raises(IslandError, match=r"capped_\d+ .* returned float32\[500\]"):
            compiled(lambda x: capped(x), dynamic=dynamic)(torch.randn(600))
