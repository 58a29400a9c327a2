"""Programs for sizes that change."""

import torch
import transformers
from support import (
    assert_same,
    compiled,
    stablehlo_ops,
    watching,
)

from opaque_backend.program import specialise


def test_a_size_is_specialised_once_it_has_paid_for_it(monkeypatch):
    clock = iter(range(10**6))
    monkeypatch.setattr(
        specialise, "time", type("Time", (), {"perf_counter": lambda: next(clock) * 0.05})
    )
    monkeypatch.setattr(specialise, "MAX_SPECIALISED", 2)
    run = compiled(lambda x: x.sin().sum() * x.shape[0] ** 0.5, dynamic=True)

    def is_specialised(size):
        x = torch.randn(size)
        with watching() as programs:
            assert_same(run(x), x.sin().sum() * size**0.5)
        return not programs.ops

    assert not any(map(is_specialised, range(2, 50)))
    for size in (60, 61, 62):
        assert [is_specialised(size) for _ in range(5)] == [False] * 3 + [True] * 2
    assert list(map(is_specialised, (62, 61, 60))) == [True, True, False]


def test_generation_compiles_a_few_programs_with_every_projection_in_xla():
    config = transformers.LlamaConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(99, (1, 5))
    settings = {"max_new_tokens": 100, "min_new_tokens": 100, "do_sample": False}
    expected = model.generate(prompt, **settings)
    model.forward = compiled(model.forward)
    with watching() as programs:
        assert_same(model.generate(prompt, **settings), expected)
    assert len(programs) == 100 and len(set(programs)) <= 4
    assert stablehlo_ops(programs[-1].as_text()).count("dot_general") >= 2 * 7 + 1
