"""The main path: regions and islands as one program."""

import copy

import numpy as np
import pytest
import torch
from support import assert_same, check, compiled, custom_op, my_op, python, stablehlo_ops, watching

import opaque_backend as ob
from opaque_backend.errors import CompileError, OptionError, UnavailableError


def test_python_op_is_one_custom_call_between_two_regions(lowerer):
    def model(x):
        return torch.cos(my_op(torch.sin(x)))

    check(model, torch.randn(4, 3), islands=[my_op], lowerer=lowerer)
    report = ob.explain(model, lowerer=lowerer)(torch.randn(4, 3))
    assert stablehlo_ops(report.as_text()) == ["sine", "@mylib.my_op", "cosine"]
    assert (report.programs, report.lowerer) == (1, lowerer)
    (island,) = report.islands
    assert (island.op, island.reason, island.route) == ("mylib::my_op", "custom op", "python")
    assert island.source == f"{__file__}:{model.__code__.co_firstlineno + 1}"
    assert "mylib::my_op" in str(report)


def test_body_runs_once_a_call_and_never_while_compiling(lowerer):
    runs = []

    @custom_op()
    def counted(x: torch.Tensor) -> torch.Tensor:
        runs.append(x.sum().item())
        return torch.from_numpy(np.square(x.numpy()))

    model = compiled(lambda x: counted(x.sin()).cos(), lowerer=lowerer)
    inputs = [torch.randn(5) for _ in range(3)]
    for x in inputs:
        assert_same(model(x), x.sin().square().cos())
    assert runs == pytest.approx([x.sin().sum().item() for x in inputs], abs=1e-5)


@pytest.mark.parametrize("shape", [(4, 3), (600, 700)])
def test_cpp_op_takes_the_native_route(cpp, lowerer, shape):
    def model(x):
        return torch.cos(cpp.mul4(torch.sin(x)))

    before = cpp.calls()
    programs = check(model, torch.randn(shape), islands=["cpp::mul4"], lowerer=lowerer)
    assert cpp.calls() - before == 2, "once in eager, and once compiled"
    assert [island.route for island in programs.islands] == ["native"]
    assert stablehlo_ops(programs.text) == ["sine", "@cpp.mul4", "cosine"]


def test_native_route_carries_scalars_optionals_and_several_results(cpp):
    def model(x, bias):
        first = cpp.affine(x.t() + 1, bias, 0.5, -3, True, 7)
        return cpp.both(cpp.affine(first, None, 2, -1, False, None))

    programs = check(model, torch.randn(3, 4), torch.randn(3), islands=None)
    assert [island.route for island in programs.islands] == ["native"] * 3


def test_cpp_op_that_the_shim_cannot_call_takes_the_python_route(cpp):
    programs = check(
        lambda x: cpp.tile(x + 1, [2, 3]) * 2, torch.randn(2, 2), islands=["cpp::tile"]
    )
    assert programs.islands[0].route == "python"


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: torch.fft.fft(x * 2).abs() + 1, "aten::_fft_"),
        (lambda x: torch.linalg.cholesky(x @ x.T + torch.eye(4)) + 1, "aten::linalg_cholesky_ex"),
        (lambda x: torch.special.bessel_j0(x * 2) + 1, "aten::special_bessel_j0"),
    ],
)
def test_aten_op_without_a_lowering_becomes_an_island(function, op, lowerer):
    programs = check(function, torch.randn(4, 4), islands=None, lowerer=lowerer)
    assert len(programs) == 1
    assert programs.islands[0].op.startswith(op)
    assert programs.islands[0].reason.startswith("no lowering")
    assert "add" in stablehlo_ops(programs.text)


def test_value_between_two_islands_stays_on_the_host():
    seen = []

    @custom_op()
    def passing(x: torch.Tensor) -> torch.Tensor:
        seen.extend([x.data_ptr(), (result := x + 1).data_ptr()])
        return result

    x = torch.randn(8)
    result = compiled(lambda x: passing(passing(x)))(x)
    assert seen == [x.data_ptr(), seen[1], seen[1], result.data_ptr()]


def test_symbolic_graph_is_right_at_every_size(lowerer):
    def model(x, w):
        return my_op(x @ w).reshape(-1)[1:].sum() * x.shape[0], x[:, :2] / x.shape[0] ** 0.5

    run, w = compiled(model, dynamic=True, lowerer=lowerer), torch.randn(4, 5)
    for rows in (3, 7, 2, 40, 3):
        x = torch.randn(rows, 4)
        assert_same(run(x, w), model(x, w))


def test_transformer_with_a_custom_op_trains_on_eagers_loss_curve(lowerer):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(50, 32)
            layer = torch.nn.TransformerEncoderLayer(32, 4, 64, 0.0, my_op, batch_first=True)
            self.layers = torch.nn.Sequential(layer, copy.deepcopy(layer, {id(my_op): my_op}))
            self.head = torch.nn.Linear(32, 50)

        def forward(self, tokens):
            logits = self.head(self.layers(self.embedding(tokens[:, :-1])))
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def curve(wrap):
        torch.manual_seed(0)
        model, tokens = Model(), torch.randint(50, (4, 13))
        optimiser, run, losses = torch.optim.AdamW(model.parameters(), 3e-3), wrap(model), []
        for _ in range(20):
            optimiser.zero_grad()
            losses.append(run(tokens))
            losses[-1].backward()
            optimiser.step()
        return torch.stack(losses).detach()

    with watching() as programs:
        actual = curve(lambda model: compiled(model, lowerer=lowerer))
    expected = curve(lambda model: model)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert expected[-1] < expected[0] / 2
    assert (len(programs), len(set(programs))) == (40, 2)
    assert set(programs.ops) == {"mylib::my_op"}


def test_opaque_ops_forces_an_island():
    for spelling in (torch.ops.aten.sin, torch.ops.aten.sin.default, "aten::sin", ["aten.sin"]):
        check(lambda x: x.sin() + 1, torch.randn(3), islands=["aten::sin"], opaque_ops=spelling)


def test_require_full_compilation_names_the_op_and_the_line():
    check(lambda x: my_op(x.sin()), torch.randn(3), islands=[my_op], require_full_compilation=True)
    with pytest.raises(Exception, match=r"aten::special_bessel_j0 \(at .*test_backend.py:\d+\)"):
        compiled(lambda x: torch.special.bessel_j0(x), require_full_compilation=True)(torch.ones(3))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"lowerrer": "jax"},
            "Unknown option 'lowerrer'. Valid options: lowerer, device, opaque_ops",
        ),
        ({"lowerer": "tvm"}, "must be one of"),
        ({"opaque_ops": ["sin"]}, "looks like 'mylib::my_op'"),
        ({"opaque_ops": [3]}, "Expected an op"),
        ({"cache_dir": 3}, "must be a path"),
        ({"opaque_ops": [my_op], "inline_ops": [my_op]}, "in both"),
    ],
)
def test_bad_option_is_named(options, message):
    with pytest.raises(Exception, match=message) as caught:
        compiled(torch.sin, **options)(torch.ones(2))
    assert isinstance(caught.value.inner_exception, OptionError)


@pytest.mark.parametrize(("torch_version", "installed"), [("2.9.1", None), ("2.13.0", "2.9.0")])
def test_unusable_torch_xla_names_the_command(monkeypatch, torch_version, installed):
    from opaque_backend.lowering import regions

    def version(name):
        if installed is None:
            raise regions.importlib.metadata.PackageNotFoundError(name)
        return installed

    monkeypatch.setattr(regions.importlib.metadata, "version", version)
    monkeypatch.setattr(torch, "__version__", torch_version)
    with pytest.raises(UnavailableError, match=r'pip install "torch==2.9.\*" "torch-xla==2.9.\*"'):
        regions.choose_lowerer("torch_xla")
    assert regions.choose_lowerer("auto") == "jax"


def test_tensor_on_another_torch_device_is_refused():
    from opaque_backend.graph.importer import import_graph

    with torch._subclasses.FakeTensorMode():
        graph = torch.fx.Graph()
        x = graph.placeholder("x")
        x.meta["val"] = torch.empty(3, device="cuda")
        graph.output([x])
    with pytest.raises(CompileError, match="on cuda:0, but this backend takes and returns CPU"):
        import_graph(torch.fx.GraphModule({}, graph))


def test_graph_package_needs_no_jax():
    printed = python(
        """
        import importlib, pkgutil, sys
        import opaque_backend.graph as graph
        for module in pkgutil.walk_packages(graph.__path__, graph.__name__ + "."):
            importlib.import_module(module.name)
        print(sorted({"jax", "jaxlib", "torch_xla"} & set(sys.modules)))
        """
    )
    assert printed.strip() == "[]"
