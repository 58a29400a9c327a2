"""What the tests share. Eager is the oracle, and each check also says what must be an island."""

import contextlib
import itertools
import re
import subprocess
import sys
import textwrap

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from opaque_backend.program.islands import islands_of
from opaque_backend.report.session import observing

_numbers = itertools.count()
SUITE_OPTIONS = {}


def compiled(function, *, fullgraph=True, dynamic=None, **options):
    return torch.compile(
        function,
        backend="opaque_stablehlo",
        fullgraph=fullgraph,
        dynamic=dynamic,
        options=SUITE_OPTIONS | options,
    )


class Programs(list):
    """The programs that ran, once for each run."""

    @property
    def islands(self):
        return [island for program in self for island in islands_of(program.plan)]

    @property
    def ops(self):
        return [island.op for island in self.islands]

    @property
    def text(self):
        return "\n".join(program.as_text() for program in self)


@contextlib.contextmanager
def watching():
    programs = Programs()

    def record(graph, executable, inputs):
        programs.append(executable)
        return executable(inputs)

    with observing(record):
        yield programs


def stablehlo_ops(text):
    return [
        op or target
        for target, op in re.findall(r"custom_call (@[\w.]+)|stablehlo\.(?!custom)(\w+)", text)
    ]


def twin(tensor):
    """A tensor with the same layout over its own copy of the storage."""
    raw = torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    raw = raw.conj() if tensor.is_conj() else raw
    return (raw._neg_view() if tensor.is_neg() else raw).requires_grad_(tensor.requires_grad)


def significant_strides(tensor):
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in steps if size > 1] if tensor.numel() else []


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)
    for got, want in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(want, torch.Tensor) and want.layout == torch.strided:
            assert significant_strides(got) == significant_strides(want)


def _outcome(function, args):
    args = tree_map_only(torch.Tensor, twin, args)
    torch.manual_seed(0)
    results = function(*args)
    inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    roots = [x for x in tree_leaves(results) if isinstance(x, torch.Tensor) and x.requires_grad]
    if roots:
        seeds = [torch.linspace(-1, 2, x.numel()).reshape(x.shape).to(x.dtype) for x in roots]
        torch.autograd.backward(roots, seeds)
    return results, inputs, [x.grad for x in inputs], torch.get_rng_state()


def check(function, *args, islands=(), tolerance=None, **options):
    """Compares results, inputs, gradients and the generator with eager's. Returns what ran.

    `islands` are the ops that must be islands, in order. None leaves that to the caller.
    """
    expected = _outcome(function, args)
    with watching() as programs:
        actual = _outcome(compiled(function, **options), args)
    assert_same(
        actual, expected, **({} if tolerance is None else {"rtol": tolerance, "atol": tolerance})
    )
    assert programs
    if islands is not None:
        assert programs.ops == [
            getattr(op, "_qualname", getattr(op, "island_name", op)) for op in islands
        ]
    return programs


def custom_op(fake=lambda x, *_, **__: torch.empty_like(x), mutates=(), **settings):
    """Defines an op under a name that no other test has."""

    def define(body):
        name = f"test::{body.__name__}_{next(_numbers)}"
        op = torch.library.custom_op(name, body, mutates_args=mutates, **settings)
        if fake is not None:
            op.register_fake(fake)
        return op

    return define


@torch.library.custom_op("mylib::my_op", mutates_args=())
def my_op(x: torch.Tensor) -> torch.Tensor:
    return torch.empty_like(x).copy_(torch.as_tensor(np.tanh(x.detach().numpy())))


my_op.register_fake(torch.empty_like)
my_op.register_autograd(
    lambda ctx, grad: grad * (1 - ctx.saved_tensors[0] ** 2),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output),
)


def python(source, *args, **settings):
    """Runs a script in a new process, and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def hand_built(build, *examples):
    """A graph as another tool would hand it over, with metadata and no tracing."""
    graph, mode = torch.fx.Graph(), torch._subclasses.FakeTensorMode()

    def node(target, args, value):
        made = graph.call_function(target, args)
        made.meta["val"] = torch.utils._pytree.tree_map_only(torch.Tensor, mode.from_tensor, value)
        return made

    inputs = [graph.placeholder(f"x{at}") for at in range(len(examples))]
    for placeholder, example in zip(inputs, examples, strict=True):
        placeholder.meta["val"] = mode.from_tensor(example)
    graph.output(build(node, *inputs))
    return torch.fx.GraphModule({}, graph)
