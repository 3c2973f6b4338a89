"""Hugging Face's vision backbones, convolutional or ViT."""

import inspect
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from transformers import AutoConfig, AutoImageProcessor, AutoModel

from fewdistill_core.errors import require
from fewdistill_core.images.sizes import Size, sides
from fewdistill_core.networks.network import Network, evenly_spaced
from fewdistill_core.networks.spec import NetworkSpec, cached_commit, is_folder


class _Backbone(nn.Module):
    """The model's embedding, or a linear head on it."""

    def __init__(self, model: Any, image_size: Size, outputs: int, blue_first: bool) -> None:
        super().__init__()
        self.model, self.blue_first = model.eval(), blue_first
        self.registers = getattr(model.config, "num_register_tokens", 0)
        takes = inspect.signature(model.forward).parameters
        self.options = {"interpolate_pos_encoding": True} if "interpolate_pos_encoding" in takes else {}
        # A masked autoencoder sorts its patches by noise, even when it masks none.
        self.sorted_patches = (
            math.prod(side // model.config.patch_size for side in sides(image_size)) if "noise" in takes else 0
        )
        with torch.no_grad():
            probe = torch.zeros(1, 3, *sides(image_size))
            found, again = (self._run(probe, output_hidden_states=True) for _ in range(2))
        require(
            torch.allclose(found.last_hidden_state, again.last_hidden_state, atol=1e-4),
            f"This {model.config.model_type} network gives another answer each time that it sees an image, "
            "so nothing can be learnt from it. Choose another.",
        )
        self.depth = len(found.hidden_states) - 1  # the first state precedes every block
        width = self._pooled(found.last_hidden_state).shape[1]
        self.head = nn.Linear(width, outputs) if outputs else nn.Identity()
        if isinstance(unused := getattr(model, "pooler", None), nn.Module):
            unused.requires_grad_(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self._pooled(self._run(images).last_hidden_state))

    def _run(self, images: Tensor, **options: Any) -> Any:
        if self.sorted_patches:
            options["noise"] = torch.arange(self.sorted_patches, device=images.device).expand(
                images.shape[0], -1
            )
        return self.model(pixel_values=images.flip(1) if self.blue_first else images, **self.options, **options)

    def _pooled(self, last: Tensor) -> Tensor:
        """Not `pooler_output`: a classifier's checkpoint leaves that layer at random weights."""
        if last.ndim == 4:
            return last.mean((2, 3))
        patches = math.isqrt(last.shape[1] - self.registers) ** 2
        pooled = last[:, -patches:].mean(1)
        return pooled if patches == last.shape[1] else torch.cat([last[:, 0], pooled], 1)

    def blocks(self) -> list[str]:
        for name, module in self.named_modules():
            if isinstance(module, nn.ModuleList) and len(module) == self.depth:
                return [f"{name}.{number}" for number in range(self.depth)]
        raise ValueError("its blocks cannot be found")


def from_transformers(spec: NetworkSpec, pretrained: bool) -> Network:
    """Code from the repository is never run."""
    if not spec.mean:
        spec = _with_published_preprocessing(spec)
    assert spec.image_size and spec.mean and spec.std
    changes: dict[str, Any] = spec.args | ({"num_hidden_layers": spec.blocks} if spec.blocks else {})
    if "model_type" in changes:
        config: Any = AutoConfig.for_model(**changes)
    else:
        config = AutoConfig.from_pretrained(spec.name, **_whence(spec), **changes)
    if getattr(config, "mask_ratio", 0):
        config.mask_ratio = 0.0
    if pretrained:
        model = AutoModel.from_pretrained(spec.name, config=config, dtype=torch.float32, **_whence(spec))
    else:
        model = AutoModel.from_config(config, dtype=torch.float32)
    body = _Backbone(getattr(model, "vision_model", model), spec.image_size, spec.outputs, spec.blue_first)
    taps = evenly_spaced(body.blocks())
    network = Network(body, taps, spec.image_size, spec.mean, spec.std, registers=body.registers)
    left_out = ("_name_or_path", "id2label", "label2id", "transformers_version")
    network.spec = replace(
        spec,
        name=Path(spec.name).name if is_folder(spec.name) else spec.name,  # an artifact holds no path
        args={key: value for key, value in config.to_diff_dict().items() if key not in left_out},
        weights=spec.weights or (cached_commit(spec.name) if pretrained else None),
    )
    return network


def _whence(spec: NetworkSpec) -> dict[str, Any]:
    return {"revision": spec.weights or "main", "trust_remote_code": False}


def _with_published_preprocessing(spec: NetworkSpec) -> NetworkSpec:
    """Processors spell their steps in many ways, so this reads off what one does to plain colours."""
    processor: Any = AutoImageProcessor.from_pretrained(spec.name, **_whence(spec))
    published = processor.to_dict()
    size = spec.image_size or published.get("crop_size") or published["size"]
    colours = [Image.new("RGB", (64, 64), colour) for colour in ("black", "red", "lime", "blue")]
    pixels = processor(colours, return_tensors="pt")["pixel_values"].double()
    centres = pixels[..., pixels.shape[-2] // 2, pixels.shape[-1] // 2]  # (colour, channel)
    slopes, channels = (centres[1:] - centres[0]).max(1)
    return replace(
        spec,
        image_size=min(size.values()) if isinstance(size, dict) else size,
        mean=(-centres[0, channels] / slopes).round(decimals=6).tolist(),
        std=(1 / slopes).round(decimals=6).tolist(),
        blue_first=channels.tolist() == [2, 1, 0],
    )
