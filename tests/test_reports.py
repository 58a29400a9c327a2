"""`ob.explain`, `ob.profile`, `ob.verify`, and the other ways to see what happened."""

import copy
import io
import os
import shutil
import subprocess
import sys
import time
import types
import uuid

import jax.numpy as jnp
import pytest
import torch
from support import assert_same, compiled, custom_op, my_op, python, watching
from torch import Tensor, nn

import opaque_backend as ob
from opaque_backend.program import progress

MARKUP = '<img src=x onerror="document.title=1">$x$\x1b[2J'


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        return my_op(self.linear(x)) + x


def deep():
    return nn.Sequential(*(Layer() for _ in range(12)))


def test_deep_model_is_grouped_forward_and_backward():
    report = ob.explain(deep())(torch.randn(4, 8))
    assert (report.programs, len(report.islands), report.flop_share) == (1, 12, 1.0)
    assert [island.module for island in report.islands] == [str(n) for n in range(12)]
    assert report.backward.programs == 1 and "dot_general" in report.backward.as_text()
    text = str(report)
    assert len(text.splitlines()) < 35
    for part in (
        "10 times",
        "float32[4, 8]",
        "Backward",
        "custom op",
        "test_reports.py:",
        "inline_ops",
    ):
        assert part in text and part in report._repr_html_()


def test_flop_share_counts_what_aten_runs():
    x = torch.randn(4, 4)
    report = ob.explain(lambda x: (x @ x @ x @ x)[None].bmm(x[None]), opaque_ops="aten::bmm")(x)
    assert report.flop_share == 0.75


def test_graph_breaks_are_reported_each_time_and_cost_no_recompiles():
    def model(x):
        y = x.sin()
        print(end="")
        return y.cos()

    for size in range(1, 12):
        report = ob.explain(model, lowerer="jax")(torch.ones(size))
        (cause,) = report.graph_breaks
        assert report.programs == 2 and "print" in cause.reason
        assert cause.source == f"{__file__}:{model.__code__.co_firstlineno + 2}"
    with watching() as programs:
        compiled(model, fullgraph=False)(torch.ones(1))
    assert len(programs) == 2


def test_explain_says_when_a_symbolic_graph_runs_in_aten():
    report = ob.explain(lambda x: x.sin() * 2, dynamic=True)(torch.ones(5))
    assert "2 ops have symbolic shapes, and run in ATen" in str(report)


def test_explain_takes_a_compiled_model():
    assert len(ob.explain(compiled(Layer()))(torch.randn(4, 8)).islands) == 1


@pytest.mark.slow
@pytest.mark.parametrize("theme", ["light", "dark"])
def test_saved_report_in_a_browser(theme, tmp_path):
    from playwright.sync_api import sync_playwright

    hostile, model = (
        ob.opaque(lambda x: x + 1, name=f"mine::{MARKUP}"),
        deep().requires_grad_(False),
    )
    report = ob.explain(lambda x: hostile(model(x)))(torch.randn(4, 8))
    assert "\x1b" not in str(report)
    report.save(tmp_path / "a report é.html")
    flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    with sync_playwright() as playwright:
        path = (
            shutil.which("chromium")
            or shutil.which("chromium-browser")
            or shutil.which("google-chrome")
        )
        page = playwright.chromium.launch(executable_path=path, args=flags).new_page(
            color_scheme=theme
        )
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((tmp_path / "a report é.html").as_uri())
        assert (
            len(requests) == 1
            and page.title() == "opaque_backend"
            and page.locator("img").count() == 0
        )
        assert MARKUP[:-4] in page.locator(".ob-island").last.inner_text()
        assert page.locator(".ob-box").count() < 10
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        colour = page.locator(".ob-box").first.evaluate("box => getComputedStyle(box).color")
        assert colour == {"light": "rgb(0, 0, 0)", "dark": "rgb(255, 255, 255)"}[theme]
        assert not page.get_by_text("stablehlo.dot_general").is_visible()
        page.get_by_text("StableHLO", exact=True).click()
        assert page.get_by_text("stablehlo.dot_general").is_visible()


def test_profile_splits_the_time_and_changes_nothing(cpp):
    @custom_op()
    def sleepy(x: Tensor) -> Tensor:
        time.sleep(0.02)
        return x + 1

    x = torch.zeros(4, 4)
    found = ob.profile(lambda x: cpp.mul4(sleepy(x.add_(1) @ x) + 1) * 2)(x)
    assert set(found.islands) == {sleepy._qualname, "cpp::mul4"}
    assert min(found.eager, found.total) >= 0.02
    parts = [found.xla, found.copies, found.outside, *found.islands.values()]
    assert min(parts) > 0 and sum(parts) == pytest.approx(found.total)
    assert "#" in str(found) and 'class="ob-bar ob-island"' in found._repr_html_()
    assert not x.any()


def test_islands_and_programs_appear_in_the_torch_profiler(cpp):
    run = compiled(lambda x: cpp.mul4(my_op(x.sin()) + 1) * 2)
    expected = run(torch.ones(3))
    with torch.profiler.profile() as profile:
        assert_same(run(torch.ones(3)), expected)
    names = {event.name for event in profile.events()}
    assert {"opaque_backend program", "island mylib::my_op", "island cpp::mul4"} <= names


def test_verify_passes_and_leaves_everything_as_it_was():
    model = nn.Sequential(Layer(), nn.BatchNorm1d(8), nn.Dropout())
    x, counter = torch.randn(4, 8, requires_grad=True), torch.zeros(1)
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    verdict = ob.verify(lambda x, counter: model(x) * counter.add_(1))(x, counter)
    assert verdict and verdict.compared > 8, verdict
    assert_same(
        (model.state_dict(), torch.get_rng_state(), counter), (state, random, torch.zeros(1))
    )
    assert all(tensor.grad is None for tensor in (x, *model.parameters()))


def test_verify_names_a_wrong_lowering_and_writes_a_script():
    @custom_op()
    def cube(x: Tensor) -> Tensor:
        return x**3

    ob.register_lowering(cube)(lambda x: jnp.square(x))

    def model(x):
        y = cube(x.sin() + 1)
        return y.cos() * 2

    verdict = ob.verify(model)(torch.randn(5))
    assert not verdict and list(verdict.differences) == ["output 0"]
    culprit = verdict.culprit
    assert (culprit.op, culprit.source) == (
        cube._qualname,
        f"{__file__}:{model.__code__.co_firstlineno + 1}",
    )
    assert culprit.op in str(verdict)
    ran = subprocess.run([sys.executable, culprit.script], capture_output=True, text=True)
    assert "Tensor-likes are not close" in ran.stderr and "stablehlo" in ran.stdout
    shutil.rmtree(culprit.script.parent)


def test_verify_finds_a_wrong_gradient_and_a_wrong_write():
    @custom_op()
    def halve(x: Tensor) -> Tensor:
        return x / 2

    square = ob.opaque(lambda x: x * x, backward=lambda grad, x: grad * x * 2)
    ob.register_callback(f"{square.island_name}_backward", lambda grad, x: [grad * x])
    verdict = ob.verify(lambda x: square(x).sum())(torch.randn(3, requires_grad=True))
    ob.register_callback(f"{square.island_name}_backward", None)
    assert (
        list(verdict.differences) == ["gradient of input 0"] and verdict.culprit.phase == "backward"
    )
    ob.register_callback(halve, torch.clone)

    def write(x):
        x.copy_(halve(x))

    assert list(ob.verify(write)(torch.ones(2)).differences) == ["input 0 after the call"]


CELLS = {
    "op": """
@torch.library.custom_op("cell::f", mutates_args=())
def f(x: torch.Tensor) -> torch.Tensor: return x + {n}
f.register_fake(torch.empty_like)
""",
    "opaque": "@ob.opaque\ndef f(x): return x + {n}",
    "callback": "f = my_op\nob.register_callback(f, lambda x: x + {n})",
    "lowering": "f = my_op\nob.register_lowering(f)(lambda x: x + {n})",
}


@pytest.mark.parametrize(
    ("kind", "call", "options"),
    [(kind, "f", {}) for kind in CELLS]
    + [("op", "torch.ops.cell.f", {}), ("op", "f", {"inline_ops": ["cell::f"]})],
)
def test_rerunning_a_cell_uses_the_new_definition(kind, call, options, monkeypatch):
    # Dynamo remembers a module by its name.
    module = types.ModuleType(f"cells_{uuid.uuid4().hex}")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    notebook = vars(module)
    notebook.update(torch=torch, ob=ob, my_op=my_op)
    exec(f"def model(x): return {call}(x * 2) * 2", notebook)
    run = compiled(notebook["model"], **options)
    try:
        for n in (1, 2, 1):
            exec(CELLS[kind].format(n=n), notebook)
            assert run(torch.ones(1)).item() == (2 + n) * 2
    finally:
        ob.register_callback(my_op, None)


@pytest.mark.parametrize("terminal", [True, False])
def test_slow_compile_shows_progress_only_to_a_person(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.01)

    @custom_op()
    def slow(x: Tensor) -> Tensor:
        return x + 1

    ob.register_lowering(slow)(lambda x: time.sleep(0.4) or x + 1)
    compiled(lambda x: slow(x), cache_dir=None)(torch.ones(1))
    assert ("opaque_backend: lowering through" in stream.getvalue()) == terminal
    assert stream.getvalue().rstrip("\r").rpartition("\r")[2].strip() == ""


@pytest.mark.slow
def test_logs_traces_and_dumps(tmp_path):
    script = """
import sys, torch
options = {"dump_dir": sys.argv[1], "lowerer": "jax", "cache_dir": None}
torch.compile(torch.sin, backend="opaque_stablehlo", options=options)(torch.ones(2))
"""
    environment = os.environ | {
        "TORCH_LOGS": "+opaque_backend",
        "TORCH_TRACE": str(tmp_path / "trace"),
    }
    command = [sys.executable, "-c", script, tmp_path / "dumps é"]
    assert (
        "Compiling program"
        in subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    )
    dumps = {
        path.name.partition("-")[2]: path.read_text() for path in (tmp_path / "dumps é").iterdir()
    }
    assert set(dumps) == {"graph.txt", "plan.txt", "stablehlo.mlir", "optimised.hlo"}
    assert all("sin" in text for text in dumps.values())
    (trace,) = (tmp_path / "trace").iterdir()
    assert "opaque_backend_stablehlo" in trace.read_text() and "stablehlo.sine" in trace.read_text()


@pytest.mark.slow
def test_doctor():
    script = "import runpy; runpy.run_module('opaque_backend', run_name='__main__')"
    printed = python(script, "doctor", env=os.environ | {"JAX_PLATFORMS": "cpu"})
    for part in (
        f"torch {torch.__version__[:4]}",
        "Devices: ",
        "Cache: ",
        "Self-test through jax: passed",
    ):
        assert part in printed
