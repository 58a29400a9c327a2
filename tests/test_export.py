"""`ob.export`: black boxes, capture, dynamic shapes, and the other forms of a Program."""

import collections
import copy
import operator

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from support import assert_same, custom_op, hand_built, my_op, stablehlo_ops
from torch import Tensor, nn
from torch._prims import rng_prims
from torch.export import Dim

import opaque_backend as ob
from opaque_backend.errors import BadDataError, ExportError, InputError, OptionError

HAS_TRACE = hasattr(torch.jit, "trace")
needs_trace = pytest.mark.skipif(not HAS_TRACE, reason="this torch has no torch.jit.trace")
STRATEGIES = ["nostrict", "strict", "dynamo", pytest.param("jit", marks=needs_trace)]
pytestmark = pytest.mark.filterwarnings('ignore:strategy="jit" runs')


def reloaded(program, folder):
    program.save(folder / "a model é.program")
    return ob.load(folder / "a model é.program")


def close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


class Wrapped(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_black_box_is_never_run_and_stays_a_readable_custom_call(lowerer, tmp_path):
    @custom_op()
    def forbidden(x: Tensor, scale: float, sizes: list[int], mode: str = "a b") -> Tensor:
        raise AssertionError("it ran")

    class Block(nn.Module):
        def forward(self, x):
            y = torch.sin(x)
            return torch.cos(forbidden(y, 2.5, [1, 2]))

    model = nn.Sequential(collections.OrderedDict(inner=Block()))
    program = reloaded(ob.export(model, (torch.randn(4, 3),), lowerer=lowerer), tmp_path)
    text, line = program.as_text(), Block.forward.__code__.co_firstlineno
    assert stablehlo_ops(text) == ["sine", "@" + forbidden._qualname.replace("::", "."), "cosine"]
    sine, call = (
        next(row for row in text.splitlines() if word in row) for word in ("sine", "custom_call")
    )
    assert ": (tensor<4x3xf32>) -> tensor<4x3xf32>" in call
    assert all(part in call for part in ("scale = 2.5", "[1, 2]", 'mode = "a b"'))
    assert f'"inner"("{__file__}":{line + 1}:0)' in sine
    assert f'"inner"("{__file__}":{line + 2}:0)' in call
    assert (program.lowerer, [island.op for island in program.islands]) == (
        lowerer,
        [forbidden._qualname],
    )


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8)
        self.embedding, self.drop = nn.Embedding(10, 8), nn.Dropout()

    def forward(self, image, index):
        features = F.max_pool2d(F.gelu(self.norm(self.conv(image))), 2).flatten(2).transpose(1, 2)
        mixed = torch.einsum("bnc,bkc->bnk", self.drop(features), self.embedding(index))
        return mixed.softmax(-1).cumsum(1).gather(2, index[:, None] % 3).topk(2)[0]


def dense():
    return Dense().eval(), (torch.randn(2, 3, 8, 8), torch.randint(10, (2, 3)))


@pytest.mark.parametrize("decompositions", [None, "default", "all", "none"])
def test_model_without_black_boxes_has_no_custom_call(decompositions, lowerer):
    model, inputs = dense()
    program = ob.export(model, inputs, lowerer=lowerer, decompositions=decompositions)
    close(program(*inputs), model(*inputs))
    assert "custom_call" not in program.as_text()
    assert {"convolution", "gather", "dot_general"} <= set(stablehlo_ops(program.as_text()))
    with pytest.raises(BadDataError, match="out of range"):
        program(inputs[0], inputs[1] + 10)


@pytest.mark.slow
def test_iree_runs_the_stablehlo(lowerer):
    from iree import compiler, runtime

    model, inputs = dense()
    program = ob.export(model, inputs, lowerer=lowerer)
    flags = ["--iree-llvmcpu-target-cpu=generic"]
    binary = compiler.compile_str(
        program.as_text(), input_type="stablehlo", target_backends=["llvm-cpu"], extra_args=flags
    )
    module = runtime.load_vm_flatbuffer(binary, driver="local-sync")
    result = module.main(*(x.numpy() for x in (*program.weights.values(), *inputs)))
    close(torch.from_numpy(np.array(result)), model(*inputs))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_keywords_and_nesting(strategy, tmp_path):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 3)

        def forward(self, pair, first=None, second=None):
            return {"sum": self.linear(pair[0]) + first, "parts": [pair[1]["x"] * 2, (second - 1,)]}

    model, (a, b, c, d) = Model(), torch.randn(4, 2, 3)
    program = ob.export(model, ((a, {"x": b}),), {"second": d, "first": c}, strategy=strategy)
    assert program.strategy == strategy
    assert program.signature.paths == ["pair[0]", "pair[1]['x']", "first", "second"]
    for run in (program, reloaded(program, tmp_path), program.to_fx()):
        close(run((b, {"x": a}), second=c, first=d), model((b, {"x": a}), d, c))
        close(run((b, {"x": a}), d, c), model((b, {"x": a}), d, c))


def test_exported_program_alone():
    model, inputs = dense()
    exported = torch.export.export(model, inputs)
    before = str(exported)
    close(ob.export(exported)(*inputs), model(*inputs))
    assert str(exported) == before
    with pytest.raises(OptionError, match="Pass it alone"):
        ob.export(exported, inputs)


class NeedsStorage(nn.Module):
    """Only a real run gets through this."""

    def __init__(self, then):
        super().__init__()
        self.then = then
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        torch._dynamo.graph_break()
        if isinstance(x, torch._subclasses.FakeTensor):
            raise TypeError("no fake tensors")
        return self.then(x + self.calls)


@needs_trace
def test_fallback_reaches_a_trace_and_says_that_it_runs_the_model():
    with pytest.warns(UserWarning, match="runs the model for real"):
        program = ob.export(NeedsStorage(torch.sin), (torch.ones(2),))
    assert program.strategy == "jit"
    close(program(torch.zeros(2) + 3), torch.full([2], 3.0).sin())


def test_fallback_never_runs_a_black_box_drops_a_dimension_or_bakes_in_a_branch():
    runs = []

    @custom_op()
    def counted(x: Tensor) -> Tensor:
        runs.append(1)
        return x + 1

    plain = ob.opaque(lambda x: runs.append(1) or x + 1)
    branching = "would bake in a value" if HAS_TRACE else "no longer has torch.jit.trace"
    attempts = [
        (NeedsStorage(counted), None, "would run test::counted"),
        (NeedsStorage(plain), None, "would run test_export::<lambda>"),
        (NeedsStorage(torch.sin), ({0: Dim("n")},), "cannot keep dynamic_shapes"),
        (Wrapped(lambda x: x + 1 if x.sum() > 0 else x - 1), None, branching),
    ]
    for model, dynamic_shapes, cause in attempts:
        with pytest.raises(
            ExportError, match=f"(?s)- nostrict: .*- strict: .*- dynamo: .*- jit: .*{cause}"
        ):
            ob.export(model, (torch.ones(2),), dynamic_shapes=dynamic_shapes)
    assert runs == []
    assert not nn.modules.module._global_buffer_registration_hooks


@pytest.mark.parametrize("decompositions", [None, "default", "all", "none", "table"])
def test_transpose_then_view_survives(decompositions):
    def model(x):
        attended = F.scaled_dot_product_attention(*[x.transpose(1, 2)] * 3)
        return attended.transpose(1, 2).view(2, 5, 12), (x.transpose(0, 1) * 2).transpose(
            0, 1
        ).view(-1)

    if decompositions == "table":
        decompositions = {torch.ops.aten.mul.Tensor: lambda x, y: x.contiguous() / (1 / y)}
    x = torch.randn(2, 5, 3, 4)
    program = ob.export(model, (x,), decompositions=decompositions)
    close(program(x), model(x))
    assert program.islands == []


def test_one_artifact_serves_every_size_through_a_cpp_island(cpp, tmp_path):
    def model(x, y):
        return cpp.mul4(x + y)

    seq = Dim("seq", min=1, max=256)
    program = ob.export(model, tuple(torch.randn(2, 1, 10, 3)), dynamic_shapes=({1: seq}, {1: seq}))
    program = reloaded(program, tmp_path)
    assert program.lowerer == "jax" and "tensor<1x?x3xf32>" in program.as_text()
    assert [(island.op, island.route) for island in program.islands] == [("cpp::mul4", "native")]
    for length in (1, 2, 77, 256):
        x, y = torch.randn(2, 1, length, 3)
        close(program(x, y), (x + y) * 4)
    with pytest.raises(
        InputError, match=r"Dimension 1 of x is 257, out of the exported range \[1, 256\]"
    ):
        program(*torch.randn(2, 1, 257, 3))
    with pytest.raises(
        InputError, match=r"y must be float32\[1, 4, 3\].*but is float32\[1, 5, 3\]"
    ):
        program(torch.randn(1, 4, 3), torch.randn(1, 5, 3))


@pytest.mark.parametrize("name", ["no_fake", "for_every_device"])
def test_op_without_a_fake_is_named(cpp, name):
    with pytest.raises(
        ExportError, match=f"(?s)cpp::{name} has no fake kernel.*ob.infer_fake.*register_fake"
    ):
        ob.export(
            Wrapped(getattr(cpp, name)), (torch.randn(1, 10, 3),), dynamic_shapes=({1: Dim("seq")},)
        )


def test_derived_and_automatic_dimensions():
    def model(x):
        return my_op(x.view(-1, 2)).sum(1)[1:].cumsum(0) / x.shape[0] + torch.arange(
            x.shape[0] // 2 - 1
        )

    for dim in (2 * Dim("half", min=3, max=50), Dim.AUTO):
        program = ob.export(model, (torch.randn(10),), dynamic_shapes=({0: dim},))
        for size in (6, 34):
            x = torch.randn(size)
            close(program(x), model(x))
        with pytest.raises(InputError):
            program(torch.randn(7))


def test_shape_that_the_ranges_do_not_settle_is_explained():
    @custom_op()
    def double(x: Tensor) -> Tensor:
        return x * 2

    ob.register_lowering(double)(lambda x: x + x if x.shape[0] > 8 else x * 2)
    example = (Wrapped(double), (torch.randn(10),))
    with pytest.raises(ExportError, match="ranges do not settle a shape"):
        ob.export(*example, dynamic_shapes=({0: Dim("n", max=50)},))
    program = ob.export(*example, dynamic_shapes=({0: Dim("n", min=9, max=50)},))
    close(program(torch.ones(20)), double(torch.ones(20)))
    assert program.islands == []


def small(kind, config, **settings):
    return kind(
        config(
            vocab_size=50, hidden_size=16, num_hidden_layers=2, num_attention_heads=2, **settings
        )
    ).eval()


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_transformer_with_dynamic_batch_and_length(family, tmp_path):
    if family == "bert":
        model = small(transformers.BertModel, transformers.BertConfig, intermediate_size=32)
    else:
        model = small(transformers.GPT2LMHeadModel, transformers.GPT2Config, use_cache=False)

    def inputs(batch, length):
        mask = torch.ones(batch, length, dtype=torch.int64)
        mask[0, 3:] = 0
        return {"input_ids": torch.randint(50, (batch, length)), "attention_mask": mask}

    dims = {0: Dim("batch", max=16), 1: Dim("length", max=128)}
    program = ob.export(model, (), inputs(2, 7), dynamic_shapes=dict.fromkeys(inputs(2, 7), dims))
    assert "custom_call" not in program.as_text()
    for run, shape in [(program, (1, 1)), (reloaded(program, tmp_path), (5, 33))]:
        given = inputs(*shape)
        actual, expected = run(**given), model(**given)
        assert type(actual) is type(expected)
        close(dict(actual), dict(expected))


def test_buffers_keep_updating_and_are_saved_as_they_stand(tmp_path):
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    eager, batches = copy.deepcopy(model), torch.randn(4, 6, 3)
    program = ob.export(model, (batches[0],))
    for x in batches:
        close(program(x), eager(x))
        program = reloaded(program, tmp_path)
    close(program.weights, dict(eager.state_dict()))
    assert model[1].num_batches_tracked == 0


def test_mutating_op_control_flow_and_odd_strides(tmp_path):
    @custom_op(fake=lambda x: None, mutates=["x"])
    def double(x: Tensor) -> None:
        x.mul_(2)

    def model(x, n):
        double(x[1])
        return (
            torch.cond(
                x.sum() > 0, lambda: my_op(x.t()).contiguous(), lambda: x.t().cos().contiguous()
            )
            * n
        )

    program = reloaded(ob.export(model, (torch.randn(2, 3), 3)), tmp_path)
    for sign in (1, -1):
        x = torch.rand(3, 4).mul(sign).t()[::2]
        mine = x.clone()
        close((program(x, 3), x), (model(mine, 3), mine))
    with pytest.raises(InputError, match="n must be 3"):
        program(x, 4)
    with pytest.raises(InputError, match=r"x must be float32\[2, 3\] on the CPU.*float64"):
        program(x.double(), 3)
    with pytest.raises(InputError, match=r"takes \(x, n\)"):
        program(x)


def test_draws_are_in_the_program_and_follow_the_seed():
    program = ob.export(nn.Dropout(), (torch.ones(100),))
    torch.manual_seed(1)
    first, second = program(torch.ones(100)), program(torch.ones(100))
    torch.manual_seed(1)
    assert program(torch.ones(100)).equal(first) and not first.equal(second)
    assert "custom_call" not in program.as_text()


def targets(module):
    return [node.target for node in module.graph.nodes if node.op == "call_function"]


def test_to_fx_round_trip_of_a_higher_order_op(tmp_path):
    x, aten = torch.zeros(5), torch.ops.aten

    def build(node, placeholder):
        value = (torch.get_rng_state(), x)
        call = node(rng_prims.run_and_save_rng_state, (aten.rand_like.default, placeholder), value)
        state, drawn = (node(operator.getitem, (call, at), value[at]) for at in (0, 1))
        return state, node(aten.sin.default, (drawn,), x)

    graph = hand_built(build, x)
    program = ob.export(graph, (x,))
    for module in (program.to_fx(), reloaded(program, tmp_path).to_fx()):
        assert targets(module)[:3] == [
            rng_prims.run_and_save_rng_state,
            operator.getitem,
            operator.getitem,
        ]
        torch.manual_seed(0)
        actual = module(x)
        torch.manual_seed(0)
        assert_same(actual, graph(x))


def test_to_fx_round_trip_of_a_plain_function(tmp_path):
    x, aten = torch.randn(3), torch.ops.aten

    def nested(x):
        return x + 1, (x * 2, x - 3)

    def build(node, placeholder):
        call = node(nested, (node(aten.sin.default, (placeholder,), x),), nested(x))
        rest = node(operator.getitem, (call, 1), (x, x))
        a, b, c = (node(operator.getitem, pair, x) for pair in [(call, 0), (rest, 0), (rest, 1)])
        return node(aten.addcmul.default, (a, b, c), x)

    graph = hand_built(build, x)
    program = ob.export(graph, (x,))
    for module in (program.to_fx(), reloaded(program, tmp_path).to_fx()):
        calls = [target for target in targets(module) if target is not operator.getitem]
        assert [calls[0].__name__, calls[1], calls[2].__name__] == ["region", nested, "region"]
        assert len(calls) == 3
        assert_same(module(x), graph(x))


def test_to_fx_with_dynamic_shapes_and_state():
    model = nn.Sequential(nn.BatchNorm1d(3), Wrapped(lambda x: my_op(x).view(-1)[1:]))
    module = ob.export(model, (torch.randn(4, 3),), dynamic_shapes=({0: Dim("n", min=2)},)).to_fx()
    for rows in (2, 9):
        x = torch.randn(rows, 3)
        close(module(x), model(x))


@pytest.mark.parametrize("x64", [False, True])
def test_as_jax_under_jit(x64, tmp_path):
    @custom_op()
    def spread(index: Tensor) -> Tensor:
        return index * 2**40

    class Model(Dense):
        def forward(self, image, index):
            return {"y": my_op(super().forward(image, spread(index) // 2**40)), "n": index + 1}

    model, (image, index) = Model().eval(), dense()[1]
    program = reloaded(ob.export(model, (image, index)), tmp_path)
    with jax.enable_x64(x64):
        weights, function = program.as_jax()
        result = jax.jit(function)(weights, image.numpy(), index=index.numpy())
        with pytest.raises(Exception, match="out of range"):
            jax.block_until_ready(jax.jit(function)(weights, image.numpy(), index.numpy() + 10))
    expected = model(image, index)
    close(torch.tensor(np.array(result["y"])), expected["y"])
    assert result["n"].tolist() == expected["n"].tolist()


def test_as_jax_gets_the_cpus_rewrites_only_on_a_cpu():
    layer, x = nn.Conv3d(16, 32, 3, 2, 1).requires_grad_(False), torch.randn(2, 16, 9, 12, 12)
    weights, function = ob.export(nn.Sequential(layer, Wrapped(torch.sin)), (x,)).as_jax()
    jitted = jax.jit(function)
    np.testing.assert_allclose(jitted(weights, x.numpy()), layer(x).sin(), atol=1e-5)
    for platform in ("cpu", "cuda"):
        text = jitted.trace(weights, x.numpy()).lower(lowering_platforms=(platform,)).as_text()
        assert ("stablehlo.convolution" in text) == (platform == "cuda")


def test_as_jax_with_the_cpus_rewrites_can_be_looped_and_exported():
    model = nn.Sequential(nn.Linear(256, 256), nn.Unflatten(1, (64, 4)), nn.Softmax(-1))
    model, x = model.append(nn.Flatten()).requires_grad_(False), torch.randn(32, 256)
    weights, function = ob.export(model, (x,)).as_jax()
    twice = jax.jit(lambda x: jax.lax.fori_loop(0, 2, lambda _, x: function(weights, x), x))
    exported = jax.export.export(twice)(x.numpy())
    assert "tensor<256x32xf32>" in exported.mlir_module(), "The weight is the left operand."
    np.testing.assert_allclose(exported.call(x.numpy()), model(model(x)), atol=1e-6)


def test_as_jax_returns_updates_and_refuses_what_it_cannot_do():
    weights, function = ob.export(nn.BatchNorm1d(2), (torch.randn(4, 2),)).as_jax()
    _, updated = jax.jit(function)(weights, np.full((4, 2), 10, np.float32))
    assert updated["running_mean"].tolist() == [1, 1]
    _, function = ob.export(torch.sin, (torch.ones(2).double(),)).as_jax()
    with pytest.raises(InputError, match="jax_enable_x64"):
        function({}, np.ones(2))
    program = ob.export(lambda x: x[x > 0].sum(), (torch.randn(4),))
    assert program(torch.tensor([1.0, -2, 3, 4])) == 8
    with pytest.raises(ExportError, match="aten::index"):
        program.as_jax()


def test_inputs_that_a_dynamic_compile_has_seen_export_as_static():
    x = torch.randn(5, 3)
    torch._dynamo.maybe_mark_dynamic(x, 0)
    assert not ob.export(torch.sin, (x,)).signature.symbols


def test_forward_with_star_args_keeps_its_conditions_on_sizes():
    def model(*xs):
        return xs[0] + xs[1].sum() if xs[0].numel() > xs[1].numel() else xs[0]

    examples, auto = (torch.randn(8), torch.randn(3)), {0: torch.export.Dim.AUTO}
    program = ob.export(model, examples, dynamic_shapes={"xs": (auto, auto)})
    fitting = torch.randn(12), torch.randn(5)
    assert_same(program(*fitting), model(*fitting))
    with pytest.raises(ob.errors.InputError):
        program(torch.randn(4), torch.randn(9))


def test_exporting_a_training_step_leaves_no_hook_behind():
    class Step(nn.Linear):
        def forward(self, x):
            return torch.autograd.grad(super().forward(x).sum(), self.weight)

    model, x = Step(3, 2), torch.randn(4, 3)
    close(ob.export(model, (x,))(x), model(x))
    assert not nn.modules.module._global_buffer_registration_hooks


def test_transposed_weight_reaches_a_black_box_without_being_moved(tmp_path):
    @custom_op(fake=lambda x, weight: x.new_empty(weight.shape[1], len(x)).t())
    def project(x: Tensor, weight: Tensor) -> Tensor:
        assert weight.stride() == (1, 5)
        return (weight.t() @ x.t()).t()

    class Model(nn.Linear):
        def forward(self, x):
            return project(x, self.weight.t()).sin()

    model, x = Model(5, 7).requires_grad_(False), torch.randn(3, 5)
    program = ob.export(model, (x,), dump_dir=tmp_path)
    assert_same(program(x), model(x))
    assert "transpose" in stablehlo_ops(program.as_text())
    (optimised,) = tmp_path.rglob("*optimised.hlo")
    assert " transpose(" not in optimised.read_text()
