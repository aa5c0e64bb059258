"""OWL-ViT (Minderer et al., 2022) as separate image and text encoders, so that image features can be cached.

A box's logit for a name is `keys · query + bias`. Submodule, input and output names are stored in model directories.
"""

import re
from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional

from pointserve_partseg.partslip.detector.owlvit import GRID_SIDE, MAX_TOKEN_COUNT, PATCH_SIZE_PX

LAYER_COUNT, HEAD_WIDTH, EMBEDDING_WIDTH, VOCABULARY_SIZE = 12, 64, 512, 49_408
PIXEL_MEAN, PIXEL_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class TransformerLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.head_count = width // HEAD_WIDTH
        self.layer_norm1, self.layer_norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.fc1, self.fc2 = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        normalized = self.layer_norm1(x)
        q, k, v = (
            projection(normalized).reshape(1, -1, self.head_count, HEAD_WIDTH)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        attention = (q.transpose(1, 2) @ k.permute(0, 2, 3, 1) * HEAD_WIDTH**-0.5 + bias).softmax(-1)
        x = x + self.out_proj((attention @ v.transpose(1, 2)).transpose(1, 2).reshape(-1, self.head_count * HEAD_WIDTH))
        hidden = self.fc1(self.layer_norm2(x))
        out: Tensor = x + self.fc2(hidden * torch.sigmoid(1.702 * hidden))
        return out


class ImageEncoder(nn.Module):
    """Encodes a subset of an image's patches, at the position indices `places`.

    Attention weights each patch by `counts`, so one blank patch can represent several.
    """

    def __init__(self, width: int = 768) -> None:
        super().__init__()
        self.patch = nn.Linear(3 * PATCH_SIZE_PX * PATCH_SIZE_PX, width, bias=False)
        self.class_embedding = nn.Parameter(torch.empty(width))
        self.position_embedding = nn.Embedding(GRID_SIDE * GRID_SIDE + 1, width)
        self.pre_layernorm, self.post_layernorm, self.layer_norm = (nn.LayerNorm(width) for _ in range(3))
        self.layers = nn.ModuleList(TransformerLayer(width) for _ in range(LAYER_COUNT))
        self.key, self.shift, self.scale = nn.Linear(width, EMBEDDING_WIDTH), nn.Linear(width, 1), nn.Linear(width, 1)
        self.box = nn.ModuleList(nn.Linear(width, output_width) for output_width in (width, width, 4))

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        mean, std = (
            255 * torch.tensor(values).repeat(PATCH_SIZE_PX * PATCH_SIZE_PX) for values in (PIXEL_MEAN, PIXEL_STD)
        )
        x = self.patch((inputs["patches"].float() - mean) / std) + self.position_embedding(inputs["places"])
        x = self.pre_layernorm(torch.cat([self.class_embedding + self.position_embedding.weight[:1], x]))
        bias = (torch.cat([torch.ones(1), inputs["counts"]]) + 1e-30).log()
        for layer in self.layers:
            x = layer(x, bias)
        x = self.post_layernorm(x)
        x = self.layer_norm(x[1:] * x[:1])
        scale = functional.elu(self.scale(x)) + 1
        box_deltas = self.box[2](functional.gelu(self.box[1](functional.gelu(self.box[0](x)))))
        return {"keys": _normalize_rows(self.key(x)) * scale, "bias": self.shift(x) * scale, "moves": box_deltas}


class TextEncoder(nn.Module):
    def __init__(self, width: int = 512) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(VOCABULARY_SIZE, width)
        self.position_embedding = nn.Embedding(MAX_TOKEN_COUNT, width)
        self.layers = nn.ModuleList(TransformerLayer(width) for _ in range(LAYER_COUNT))
        self.final_layer_norm, self.projection = nn.LayerNorm(width), nn.Linear(width, EMBEDDING_WIDTH, bias=False)

    def forward(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Encode concatenated names, with causal attention within each. A name's last token gives its query."""
        name_ids, positions = inputs["names"].float(), inputs["places"].float()
        x = self.token_embedding(inputs["tokens"]) + self.position_embedding(inputs["places"])
        bias = -1e4 * ((name_ids - name_ids[:, None]).abs() + (positions - positions[:, None]).relu())
        for layer in self.layers:
            x = layer(x, bias)
        return {"queries": _normalize_rows(self.projection(self.final_layer_norm(x)))}


def _normalize_rows(x: Tensor) -> Tensor:
    return x / ((x * x).sum(-1, keepdim=True).sqrt() + 1e-6)


_KEY_SUBSTITUTIONS = {
    r"^owlvit\.vision_model\.": "image.",
    r"^owlvit\.text_model\.": "text.",
    r"^owlvit\.text_projection": "text.projection",
    r"^class_head\.dense0": "image.key",
    r"^class_head\.logit_": "image.",
    r"^box_head\.dense": "image.box.",
    r"^layer_norm": "image.layer_norm",
    r"patch_embedding": "patch",
    r"(embeddings|encoder|self_attn|mlp)\.": "",
}


def from_state_dict(state_dict: Mapping[str, Tensor]) -> nn.ModuleDict:
    """Build both encoders from the Hugging Face weights. Raises KeyError or RuntimeError for another network's."""
    with torch.device("meta"):
        encoders = nn.ModuleDict({"image": ImageEncoder(), "text": TextEncoder()})
    converted = {}
    for name, values in state_dict.items():
        for pattern, replacement in _KEY_SUBSTITUTIONS.items():
            name = re.sub(pattern, replacement, name)
        converted[name] = values.permute(0, 2, 3, 1).flatten(1) if name == "image.patch.weight" else values
    encoders.load_state_dict({name: converted[name].float() for name in encoders.state_dict()}, assign=True)
    return encoders.eval()
