"""Tests that nobody here wrote: torch's databases of ops, custom ops, control flow and modules."""

import copy
import random

import opinfo
import pytest
import torch
from support import compiled, watching
from torch.testing._internal.common_modules import module_db
from torch.testing._internal.custom_op_db import custom_op_db
from torch.testing._internal.hop_db import hop_db
from torch.utils._pytree import tree_leaves, tree_map_only

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.mark.parametrize("kind", opinfo.KINDS)
def test_seeded_slice_of_op_db(kind, lowerer):
    chosen = random.Random(f"{kind} {lowerer}").sample(opinfo.entries(kind), 25)
    outcomes = {op.full_name: opinfo.check_entry(op, kind, lowerer, 2) for op in chosen}
    assert {
        name: found.detail for name, found in outcomes.items() if found.verdict == "wrong"
    } == {}
    assert sum(found.form == "lowered" for found in outcomes.values()) >= 10


@pytest.mark.parametrize("op", [*custom_op_db, *hop_db], ids=lambda op: op.full_name)
def test_custom_ops_and_higher_order_ops(op):
    capturing = {"capture_dynamic_output_shape_ops": True, "capture_scalar_outputs": True}
    with torch._dynamo.config.patch(capturing):
        found = [
            opinfo.check_entry(op, kind, "auto", 2)
            for kind in ("float32", "grad")[: 1 + op.supports_autograd]
        ]
    if all(outcome.verdict == "no samples" for outcome in found):
        pytest.skip("eager does not run it on a CPU")
    assert [outcome.detail for outcome in found if outcome.verdict == "wrong"] == []


def module_outcome(module, sample, wrap):
    module, given = copy.deepcopy(module), (sample.forward_input.args, sample.forward_input.kwargs)
    args, kwargs = tree_map_only(
        torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), given
    )
    torch.compiler.reset()
    torch.manual_seed(0)
    results = [
        x for x in tree_leaves(wrap(lambda: module(*args, **kwargs))()) if torch.is_tensor(x)
    ]
    wanted = [
        x for x in (*module.parameters(), *tree_leaves(args)) if getattr(x, "requires_grad", False)
    ]
    roots = [x for x in results if x.requires_grad]
    seeds = [torch.linspace(-1, 2, x.numel()).reshape(x.shape) for x in roots]
    grads = torch.autograd.grad(roots, wanted, seeds, materialize_grads=True) if roots else []
    return results, grads, list(module.buffers())


@pytest.mark.parametrize("info", module_db, ids=lambda info: info.formatted_name)
def test_modules(info):
    settings = {"device": "cpu", "dtype": torch.float32, "requires_grad": True, "training": True}
    sample = info.module_inputs_func(info, **settings)[0]
    module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
    module.to(torch.float32)
    if info.is_lazy:
        module(*sample.forward_input.args, **sample.forward_input.kwargs)
    expected = module_outcome(module, sample, lambda run: run)
    with torch._dynamo.config.patch(allow_rnn=True), watching() as programs:
        actual = module_outcome(module, sample, lambda run: compiled(run, fullgraph=False))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
    # Dynamo does not capture the losses that branch on their data.
    assert programs or info.module_cls in (torch.nn.CTCLoss, torch.nn.GaussianNLLLoss)
