"""The sweep's models: shallow configurations of other families than the workloads have.

Each builder returns a model and a function from a scale, 1 or 10, to its inputs. Nothing draws
random numbers in training, so that every contender can be checked.
"""

import timm
import torch
import torchvision
import transformers as hf
from torch import nn

from benchmarks.workloads import First, calibrated, tokens

ARCHITECTURES = {}
_SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"intermediate_size": 1024}
_TEXT = _SIZES | {"vocab_size": 1000}
_ENCODER_DECODER = {"d_model": 256} | {
    f"{half}_{name}": size
    for half in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 1024}.items()
}


def architecture(build):
    ARCHITECTURES[build.__name__] = build
    return build


def _steady(config):
    for name, value in vars(config).items():
        if isinstance(value, float) and ("drop" in name or name.endswith("_prob")):
            setattr(config, name, 0.0)
    return config


def _texts(length):
    return lambda scale: (tokens(2 * scale, length),)


def _seeing(model, *size):
    def images(scale):
        return (torch.randn(2 * scale, 3, *size),)

    return calibrated(model, *images(4)), images


@architecture
def whisper():
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    config = hf.WhisperConfig(vocab_size=1000, max_source_positions=100, **_ENCODER_DECODER, **ids)
    names = "input_features", "decoder_input_ids"
    model = First(hf.WhisperForConditionalGeneration(config), names, use_cache=False)
    return model, lambda scale: (torch.randn(2 * scale, 80, 200), tokens(2 * scale, 16))


@architecture
def wav2vec2():
    config = hf.Wav2Vec2Config(**_SIZES, conv_dim=[128] * 7, num_conv_pos_embeddings=32)
    model = First(hf.Wav2Vec2ForCTC(_steady(config)), ("input_values",))
    return model, lambda scale: (torch.randn(2, 4000 * scale),)


@architecture
def detr():
    backbone = hf.ResNetConfig(depths=[1, 1], hidden_sizes=[128, 256], out_features=["stage2"])
    config = hf.DetrConfig(backbone_config=backbone, num_queries=20, **_ENCODER_DECODER)
    return _seeing(First(hf.DetrForObjectDetection(_steady(config)), ("pixel_values",)), 64, 64)


class RegionHead(nn.Module):
    """The second stage of a detector: suppression, then a box head on the regions."""

    def __init__(self):
        super().__init__()
        self.features = torchvision.ops.Conv2dNormActivation(3, 32, 7, 4, norm_layer=None)
        self.head = torchvision.models.detection.faster_rcnn.TwoMLPHead(32 * 49, 256)

    def forward(self, images, boxes, scores):
        kept = torchvision.ops.nms(boxes, scores, 0.7)
        weights = torch.zeros_like(scores).index_fill(0, kept, 1)
        regions = torchvision.ops.roi_pool(self.features(images), [boxes], 7, 0.25)
        return self.head(regions) * weights[:, None]


@architecture
def region_head():
    def inputs(scale):
        corners = torch.rand(30 * scale, 2, 2).cumsum(1).flatten(1) * 64
        return torch.randn(1, 3, 128, 128), corners, torch.rand(30 * scale)

    return RegionHead(), inputs


@architecture
def segformer():
    config = _steady(hf.SegformerConfig(depths=[1] * 4, num_labels=8))
    return _seeing(First(hf.SegformerForSemanticSegmentation(config), ("pixel_values",)), 64, 64)


@architecture
def deeplab():
    features = torchvision.ops.Conv2dNormActivation(3, 64, 7, 4)
    pyramid = torchvision.models.segmentation.deeplabv3.ASPP(64, [2, 4], 64)
    pyramid.project[-1].p = 0.0
    restore = nn.Upsample(scale_factor=4, mode="bilinear")
    return _seeing(nn.Sequential(features, pyramid, nn.Conv2d(64, 8, 1), restore), 96, 96)


@architecture
def mixtral():
    config = hf.MixtralConfig(**_TEXT, num_key_value_heads=2, num_local_experts=4)
    return First(hf.MixtralForCausalLM(config), use_cache=False), _texts(32)


@architecture
def mamba():
    config = hf.MambaConfig(vocab_size=1000, hidden_size=256, num_hidden_layers=1)
    return First(hf.MambaForCausalLM(config), use_cache=False), _texts(16)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(1000, 128), nn.Linear(256, 1000)
        self.cell = nn.GRUCell(128, 256)

    def forward(self, ids):
        states = [None]
        for step in self.embed(ids).unbind(1):
            states.append(self.cell(step, states[-1]))
        return self.out(torch.stack(states[1:], 1))


@architecture
def gru():
    return Recurrent(), lambda scale: (tokens(8 * scale, 12),)


class Recommender(nn.Module):
    """DLRM: embedding bags, their pairwise products, and a perceptron on each side."""

    def __init__(self, tables=4, width=64):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(20_000, width, mode="sum") for _ in range(tables))
        self.bottom = torchvision.ops.MLP(13, [256, width])
        self.top = torchvision.ops.MLP(width + tables * (tables + 1) // 2, [512, 256, 1])
        self.register_buffer("pairs", torch.triu_indices(tables + 1, tables + 1, 1))

    def forward(self, dense, ids, offsets):
        own = self.bottom(dense)
        parts = torch.stack([own, *(bag(ids[at], offsets) for at, bag in enumerate(self.bags))], 1)
        products = (parts @ parts.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([own, products / 64], 1)).sigmoid()


@architecture
def dlrm():
    def inputs(scale):
        rows = 256 * scale
        offsets = torch.randint(8 * rows, (rows,)).sort().values.index_fill(0, torch.tensor(0), 0)
        return torch.randn(rows, 13), torch.randint(20_000, (4, 8 * rows)), offsets

    return Recommender(), inputs


class GraphAttention(nn.Module):
    def __init__(self, heads=4, width=16):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(heads * width, heads * width) for _ in range(2))
        self.attention = nn.Parameter(torch.randn(2, heads, width) / width)

    def forward(self, x, edges):
        sender, receiver = edges
        for layer in self.layers:
            x = layer(x).unflatten(1, self.attention.shape[1:])
            sent, received = (x * self.attention[:, None]).sum(-1)
            scores = nn.functional.leaky_relu(sent[sender] + received[receiver], 0.2)
            groups = receiver[:, None].expand_as(scores)
            peaks = torch.zeros_like(sent).scatter_reduce(0, groups, scores.detach(), "amax")
            weights = (scores - peaks[receiver]).exp()
            weights = weights / torch.zeros_like(sent).scatter_add(0, groups, weights)[receiver]
            messages = x[sender] * weights[..., None]
            x = nn.functional.elu(torch.zeros_like(x).index_add(0, receiver, messages).flatten(1))
        return x


@architecture
def graph_attention():
    def inputs(scale):
        nodes = 1000 * scale
        return torch.randn(nodes, 64), torch.randint(nodes, (2, 8 * nodes))

    return GraphAttention(), inputs


@architecture
def swin():
    sizes = {"img_size": 56, "depths": (2, 1), "num_heads": (3, 6), "drop_path_rate": 0.0}
    return _seeing(timm.models.SwinTransformer(**sizes), 56, 56)


@architecture
def mixer():
    return _seeing(timm.models.MlpMixer(0, img_size=112, num_blocks=2, embed_dim=256), 112, 112)


@architecture
def efficientnet():
    return _seeing(timm.create_model("test_efficientnet"), 128, 128)


@architecture
def densenet():
    return _seeing(torchvision.models.DenseNet(block_config=(3, 3)), 64, 64)


@architecture
def video_resnet():
    parts = torchvision.models.video.resnet
    layers = parts.BasicStem(), parts.BasicBlock(64, 64, parts.Conv3DSimple)
    return _seeing(nn.Sequential(*layers, nn.AdaptiveAvgPool3d(1), nn.Flatten()), 4, 24, 24)


@architecture
def deberta():
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 64}
    model = First(hf.DebertaV2Model(_steady(hf.DebertaV2Config(**_TEXT, **relative))))
    return model, lambda scale: (tokens(2, 32 * scale),)


@architecture
def fnet():
    return First(hf.FNetModel(_steady(hf.FNetConfig(**_TEXT)))), _texts(64)
