"""Real checkpoints from Hugging Face."""

import pytest
import safetensors.torch
import torch
import transformers
from support import assert_same, compiled, stablehlo_ops, watching

TEXTS = [
    "A black box stays a black box.",
    "Everything around it is lowered to StableHLO and fused.",
]


def run_both(model, inputs, lowerer):
    with torch.no_grad(), watching() as programs:
        expected = model(**inputs)[0]
        actual = compiled(model, lowerer=lowerer)(**inputs)[0]
    assert_same(actual, expected, rtol=1e-4, atol=1e-4)
    assert len(programs) == 1
    return programs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "products"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel, 6 * 8 + 1),
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, 6 * 6 + 1),
    ],
)
def test_transformer_lowers_whole(name, kind, products, lowerer):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = kind.from_pretrained(name).eval()
    programs = run_both(model, tokenizer(TEXTS, padding=True, return_tensors="pt"), lowerer)
    assert programs.ops == []
    ops = stablehlo_ops(programs.text)
    assert (ops.count("dot_general"), ops.count("exponential"), ops.count("rsqrt")) == (
        products,
        6,
        13,
    )
    assert all(weight.data_ptr() % 64 == 0 for weight in model.parameters()), "read in place"


@pytest.mark.slow
def test_resnet(lowerer):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    programs = run_both(model.eval(), {"pixel_values": torch.randn(1, 3, 224, 224)}, lowerer)
    assert {island.reason for island in programs.islands} <= {"faster in ATen"}
    assert "dot_general" in stablehlo_ops(programs.text)


def test_misaligned_checkpoint_weight_that_has_a_view_is_left_in_place(tmp_path):
    safetensors.torch.save_file({"a": torch.ones(3), "w": torch.ones(8)}, tmp_path / "weights")
    with safetensors.safe_open(tmp_path / "weights", "pt") as file:
        weight = file.get_tensor("w")
    view, address, run = weight[2:], weight.data_ptr(), compiled(lambda w: w * 2)
    run(weight)
    view.fill_(5)
    assert_same(run(weight), torch.tensor([2.0] * 2 + [10.0] * 6))
    assert weight.data_ptr() == address
