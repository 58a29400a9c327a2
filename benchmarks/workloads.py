"""The workloads. Weights are random but seeded, so every process builds the same ones."""

import copy
import dataclasses
import functools
from collections.abc import Callable

import torch
import transformers as hf
from torch import nn

from benchmarks import ops


@dataclasses.dataclass
class Case:
    model: nn.Module
    inputs: tuple
    # "inference", "training" or "generate"
    kind: str = "inference"
    # False where peers draw other random numbers, so that results cannot be compared.
    deterministic: bool = True
    settings: dict = dataclasses.field(default_factory=dict)

    @property
    def tolerance(self):
        """The relative error that rounding explains. A ReLU that flips moves a gradient most."""
        half = any(weight.dtype == torch.bfloat16 for weight in self.model.parameters())
        return 3e-2 if half else 1e-2 if self.kind == "training" else 1e-4


GROUPS: dict[str, dict[str, Callable[[], Case]]] = {}


def workload(group, name, **arguments):
    def register(build):
        GROUPS.setdefault(group, {})[name] = functools.partial(build, **arguments)
        return build

    return register


class First(nn.Module):
    """A Hugging Face model as a function of positional tensors that returns one tensor."""

    def __init__(self, model, names=("input_ids",), **fixed):
        super().__init__()
        self.model, self.names, self.fixed = model, names, fixed

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True)), **self.fixed)[0]


def tokens(*shape):
    return torch.randint(3, 1000, shape)


def bert_config(layers=6, width=384, dropout=0.0):
    dropouts = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    return hf.BertConfig(**sizes, **dropouts)


def llama(layers=8):
    config = hf.LlamaConfig(
        vocab_size=8192,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
    )
    return hf.LlamaForCausalLM(config)


@workload("bfloat16", "minilm-bf16", dtype=torch.bfloat16, shape=(2, 64))
@workload("training", "minilm-dropout", kind="training", dropout=0.1)
@workload("training", "minilm-training", kind="training")
@workload("transformers", "bert", layers=12, width=768, shape=(1, 128))
@workload("transformers", "minilm")
def bert(shape=(8, 64), kind="inference", dtype=torch.float32, **sizes):
    encoder = hf.BertModel(bert_config(**sizes), add_pooling_layer=False).to(dtype)
    model = First(encoder, ("input_ids", "attention_mask"))
    mask = torch.ones(shape, dtype=torch.int64)
    mask[0, -5:] = 0
    return Case(model, (tokens(*shape), mask), kind, deterministic=not sizes.get("dropout"))


@workload("training", "gpt2-training", kind="training", shape=(2, 128), n_layer=3, vocab_size=8192)
@workload("transformers", "gpt2")
def gpt2(shape=(1, 256), kind="inference", n_layer=6, **sizes):
    config = hf.GPT2Config(n_layer=n_layer, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, **sizes)
    return Case(First(hf.GPT2LMHeadModel(config), use_cache=False), (tokens(*shape),), kind)


@workload("bfloat16", "llama-bf16", length=64, dtype=torch.bfloat16)
@workload("transformers", "llama-2048", length=2048, layers=2)
@workload("transformers", "llama-decode", length=1)
@workload("transformers", "llama-prefill", length=128)
def llama_forward(length, layers=8, dtype=torch.float32):
    return Case(First(llama(layers).to(dtype), use_cache=False), (tokens(1, length),))


@workload("transformers", "vit")
def vit():
    config = hf.ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    return Case(First(hf.ViTModel(config), ("pixel_values",)), (torch.randn(1, 3, 224, 224),))


@workload("transformers", "t5")
def t5():
    model = First(hf.T5Model(hf.T5Config()), ("input_ids", "decoder_input_ids"), use_cache=False)
    return Case(model, (tokens(2, 64), tokens(2, 32)))


class Chain(nn.Module):
    def __init__(self, op, length):
        super().__init__()
        self.op, self.length = op, length

    def forward(self, x):
        for _ in range(self.length):
            x = self.op(x) * 1.5 + 0.25
        return x


@workload("islands", "40-python-ops")
def small_python_ops():
    return Case(Chain(ops.softsign, 40), (torch.randn(8, 8),))


@workload("islands", "40-cpp-ops")
def small_cpp_ops():
    return Case(Chain(ops.cpp_squash(), 40), (torch.randn(8, 8),))


@workload("islands", "4-large-ops")
def large_python_ops():
    blocks = [[nn.Linear(1024, 1024), Chain(ops.softsign, 1), nn.LayerNorm(1024)] for _ in range(4)]
    return Case(nn.Sequential(*sum(blocks, [])), (torch.randn(512, 1024),))


class Experts(nn.Module):
    def __init__(self, experts=8, width=256):
        super().__init__()
        self.gate = nn.Linear(width, experts)
        self.up = nn.Parameter(torch.randn(experts, width, 4 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(experts, 4 * width, width) / width)

    def forward(self, x):
        scores = self.gate(x).softmax(-1)
        chosen = ops.route(scores, len(x) // 4)
        answers = nn.functional.gelu(x[chosen] @ self.up) @ self.down
        weighted = answers * scores.t().gather(1, chosen)[..., None]
        return x.index_add(0, chosen.flatten(), weighted.flatten(0, 1))


@workload("islands", "numpy-moe")
def mixture_of_experts():
    return Case(nn.Sequential(*(Experts() for _ in range(4))), (torch.randn(256, 256),))


def calibrated(model, images):
    """Real batch-norm statistics, without which a random network's results vanish or explode."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(images)
    return model


@workload("cnns", "resnet-training", kind="training")
@workload("cnns", "resnet")
def resnet(kind="inference"):
    config = hf.ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    model = First(hf.ResNetForImageClassification(config), ("pixel_values",))
    images = torch.randn(4, 3, 224, 224)
    return Case(calibrated(model, images), (images,), kind)


@workload("cnns", "mobilenet")
def mobilenet():
    config = hf.MobileNetV2Config(tf_padding=False)
    model = First(hf.MobileNetV2ForImageClassification(config), ("pixel_values",))
    return Case(calibrated(model, torch.randn(4, 3, 224, 224)), (torch.randn(1, 3, 224, 224),))


@workload("cnns", "convnext")
def convnext():
    model = hf.ConvNextForImageClassification(hf.ConvNextConfig(layer_scale_init_value=0.1))
    return Case(First(model, ("pixel_values",)), (torch.randn(1, 3, 224, 224),))


class UNet(nn.Module):
    def __init__(self, given=3, width=32, depth=3):
        super().__init__()

        def block(channels):
            layers = [
                [nn.Conv2d(n, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU()]
                for n in (channels, width)
            ]
            return nn.Sequential(*sum(layers, []))

        self.down, self.inner = block(given), None
        if depth:
            widen = nn.ConvTranspose2d(2 * width, width, 2, stride=2)
            self.inner = nn.Sequential(nn.MaxPool2d(2), UNet(width, 2 * width, depth - 1), widen)
            self.up = block(2 * width)

    def forward(self, x):
        x = self.down(x)
        return x if self.inner is None else self.up(torch.cat([x, self.inner(x)], 1))


@workload("cnns", "unet")
def unet():
    images = torch.randn(1, 3, 128, 128)
    return Case(calibrated(UNet(), images), (images,))


@workload("generate", "static-cache", cache_implementation="static", disable_compile=True)
@workload("generate", "growing-cache")
def generate(**settings):
    settings |= {
        "max_new_tokens": 100,
        "min_new_tokens": 100,
        "do_sample": False,
        "pad_token_id": 0,
    }
    return Case(llama(), (tokens(1, 16),), "generate", settings=settings)


@workload("overhead", "mlp")
def mlp():
    return Case(
        nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)), (torch.randn(8, 64),)
    )


def build(name):
    torch.manual_seed(0)
    case = next(group[name] for group in GROUPS.values() if name in group)()
    case.model.train(case.kind == "training")
    return case


def runner(case, wrap):
    """One step of the case, with `wrap` applied to what a user would compile."""
    model = case.model
    if case.kind == "generate":
        model = copy.copy(model)
        model.forward = wrap(case.model.forward)
        return lambda: model.generate(*case.inputs, **case.settings)
    run = wrap(model)
    if case.kind == "inference":
        return lambda: run(*case.inputs)
    return lambda: gradients(run, case.inputs)[0]


def gradients(model, inputs):
    """One forward and backward pass."""
    with torch.enable_grad():
        result = model(*inputs)
        seed = torch.linspace(-1, 2, result.shape[-1]).expand_as(result)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return list(torch.autograd.grad(result, weights, seed, materialize_grads=True))
