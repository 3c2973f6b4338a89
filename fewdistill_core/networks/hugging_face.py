"""Hugging Face's vision backbones, convolutional or ViT, as networks that output their embedding."""

import inspect
import math

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, ImageProcessingMixin

from fewdistill_core.networks.network import IMAGENET_MEAN, IMAGENET_STD, Network, evenly_spaced


class _Backbone(nn.Module):
    """Passes each block's hidden state through a module of its own, where `Network` can tap it."""

    def __init__(self, model: nn.Module, image_size: int) -> None:
        super().__init__()
        self.model = model.eval()
        self.options = {"output_hidden_states": True}
        if "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
            self.options["interpolate_pos_encoding"] = True
        with torch.no_grad():
            states = model(pixel_values=torch.zeros(1, 3, image_size, image_size), **self.options).hidden_states
        self.blocks = nn.ModuleList(nn.Identity() for _ in states[1:])  # the first state precedes every block

    def forward(self, images: Tensor) -> Tensor:
        outputs = self.model(pixel_values=images, **self.options)
        for block, state in zip(self.blocks, outputs.hidden_states[1:], strict=True):
            block(state)
        # Not `pooler_output`: a classifier's checkpoint leaves that layer at random weights.
        last = outputs.last_hidden_state
        if last.ndim == 4:
            return last.mean((2, 3))
        patches = math.isqrt(last.shape[1]) ** 2
        pooled = last[:, -patches:].mean(1)
        return pooled if patches == last.shape[1] else torch.cat([last[:, 0], pooled], 1)


def load_hugging_face(name: str, image_size: int | None, pretrained: bool) -> Network:
    """`name` is a repository or a folder. Without `image_size`, it takes the size that it was published for."""
    preprocessing, _ = ImageProcessingMixin.get_image_processor_dict(name)
    if image_size is None:
        published = preprocessing.get("crop_size") or preprocessing["size"]
        image_size = min(published.values()) if isinstance(published, dict) else published
    if pretrained:
        model = AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
    else:
        model = AutoModel.from_config(AutoConfig.from_pretrained(name, trust_remote_code=False))
    body = _Backbone(getattr(model, "vision_model", model), image_size)
    return Network(
        body,
        evenly_spaced([f"blocks.{number}" for number in range(len(body.blocks))]),
        image_size,
        preprocessing.get("image_mean", IMAGENET_MEAN),
        preprocessing.get("image_std", IMAGENET_STD),
    )
