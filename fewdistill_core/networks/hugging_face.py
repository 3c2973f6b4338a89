"""Hugging Face's vision backbones, convolutional or ViT."""

import inspect
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, ImageProcessingMixin

from fewdistill_core.networks.network import IMAGENET_MEAN, IMAGENET_STD, Network, evenly_spaced
from fewdistill_core.networks.spec import NetworkSpec, is_folder


class _Backbone(nn.Module):
    """The model's embedding, or a linear head on it."""

    def __init__(self, model: nn.Module, image_size: int, outputs: int) -> None:
        super().__init__()
        self.model = model.eval()
        takes_any_size = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if takes_any_size else {}
        with torch.no_grad():
            probe = torch.zeros(1, 3, image_size, image_size)
            found = model(pixel_values=probe, output_hidden_states=True, **self.options)
        self.depth = len(found.hidden_states) - 1  # the first state precedes every block
        width = _pooled(found.last_hidden_state).shape[1]
        self.head = nn.Linear(width, outputs) if outputs else nn.Identity()
        if isinstance(unused := getattr(model, "pooler", None), nn.Module):
            unused.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(_pooled(self.model(pixel_values=images, **self.options).last_hidden_state))

    def blocks(self) -> list[str]:
        for name, module in self.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.depth:
                return [f"{name}.{number}" for number in range(self.depth)]
        raise ValueError("its blocks cannot be found")


def _pooled(last: Tensor) -> Tensor:
    """Not `pooler_output`: a classifier's checkpoint leaves that layer at random weights."""
    if last.ndim == 4:
        return last.mean((2, 3))
    patches = math.isqrt(last.shape[1]) ** 2
    pooled = last[:, -patches:].mean(1)
    return pooled if patches == last.shape[1] else torch.cat([last[:, 0], pooled], 1)


def from_transformers(spec: NetworkSpec, pretrained: bool) -> Network:
    """Code from the repository is never run."""
    if not spec.mean:
        spec = _with_published_preprocessing(spec)
    assert spec.image_size and spec.mean and spec.std
    changes: dict[str, Any] = spec.args | ({"num_hidden_layers": spec.blocks} if spec.blocks else {})
    if "model_type" in changes:
        config: Any = AutoConfig.for_model(**changes)
    else:
        config = AutoConfig.from_pretrained(spec.name, trust_remote_code=False, **changes)
    if pretrained:
        model = AutoModel.from_pretrained(
            spec.name, config=config, dtype=torch.float32, trust_remote_code=False
        )
    else:
        model = AutoModel.from_config(config, dtype=torch.float32)
    body = _Backbone(getattr(model, "vision_model", model), spec.image_size, spec.outputs)
    network = Network(body, evenly_spaced(body.blocks()), spec.image_size, spec.mean, spec.std)
    left_out = ("_name_or_path", "id2label", "label2id", "transformers_version")
    network.spec = replace(
        spec,
        name=Path(spec.name).name if is_folder(spec.name) else spec.name,  # an artifact holds no path
        args={key: value for key, value in config.to_diff_dict().items() if key not in left_out},
        weights=getattr(config, "_commit_hash", None) if pretrained else spec.weights,
    )
    return network


def _with_published_preprocessing(spec: NetworkSpec) -> NetworkSpec:
    published, _ = ImageProcessingMixin.get_image_processor_dict(spec.name)
    size = spec.image_size or published.get("crop_size") or published["size"]
    return replace(
        spec,
        image_size=min(size.values()) if isinstance(size, dict) else size,
        mean=list(published.get("image_mean", IMAGENET_MEAN)),
        std=list(published.get("image_std", IMAGENET_STD)),
    )
