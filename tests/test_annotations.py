"""Annotations that name what only a type checker imports, as Python 3.14 allows."""

import inspect
import sys
from typing import TYPE_CHECKING

import pytest
import torch
from support import assert_same, check

import opaque_backend as ob

if TYPE_CHECKING:
    from torch import Tensor

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="it evaluates annotations")


def test_opaque_function_called_with_keywords():
    @ob.opaque(backward=lambda grad, x, factor: grad * factor, name="test::scale")
    def scale(x: Tensor, factor: float) -> Tensor:
        return x * factor

    x = torch.randn(3, requires_grad=True)
    programs = check(lambda x: scale(x.sin(), factor=2.0), x, islands=None)
    assert "test::scale" in programs.ops


@pytest.mark.parametrize("strategy", ["nostrict", "strict", "dynamo"])
def test_export(strategy):
    class Model(torch.nn.Module):
        def forward(self, x: Tensor, *, scale: Tensor) -> Tensor:
            return x.sin() * scale

    x, scale = torch.randn(2, 3)
    program = ob.export(Model(), (x,), {"scale": scale}, strategy=strategy)
    assert_same(program(x, scale=scale), Model()(x, scale=scale))
    assert program.islands == []
    with pytest.raises(NameError, match="Tensor"):
        inspect.get_annotations(Model.forward)


def test_export_of_a_decorated_training_step():
    class Step(torch.nn.Linear):
        @torch.enable_grad()
        def forward(self, x: Tensor) -> Tensor:
            return torch.autograd.grad(super().forward(x).square().sum(), self.weight)[0]

    step, x = Step(3, 2), torch.randn(4, 3)
    program = ob.export(step, (x,))
    assert_same(program(x), step(x))
    assert program.islands == []
