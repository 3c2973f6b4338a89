"""The one shape that teachers, students and external networks share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewdistill_core.networks.spec import NetworkSpec

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
DEPTHS = 4


class MapShape(NamedTuple):
    channels: int
    height: int
    width: int


@dataclass
class Outputs:
    logits: Tensor  # (B, classes)
    maps: list[Tensor]  # (B, C, H, W) each, from the shallowest to the deepest


class Network(nn.Module):
    """Any classifier, with its normalisation and the sub-modules whose outputs are its feature maps.

    Args:
        body: Maps normalised images to logits.
        taps: Names of sub-modules of `body`, shallowest first. They may give maps or token sequences.
        image_size: The side of the images that `body` takes. Others are resized to it.
        mean: Subtracted from RGB values that run from 0 to 1.
        std: Divides them next.
        channels_last_taps: The taps give (B, H, W, C), as Swin's do.
    """

    mean: Tensor
    std: Tensor
    spec: NetworkSpec | None = None  # None for one that the caller built

    def __init__(
        self,
        body: nn.Module,
        taps: Sequence[str],
        image_size: int,
        mean: Sequence[float] = IMAGENET_MEAN,
        std: Sequence[float] = IMAGENET_STD,
        channels_last_taps: bool = False,
    ) -> None:
        super().__init__()
        self.body = body.to(memory_format=torch.channels_last)
        self.taps = list(taps)
        self.image_size = image_size
        self.channels_last_taps = channels_last_taps
        self.normalisation = {"mean": list(mean), "std": list(std)}
        for name, values in self.normalisation.items():
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1), persistent=False)
        with torch.no_grad():
            probe = self.eval()(torch.zeros(1, 3, image_size, image_size))
        self.train()
        self.outputs = probe.logits.shape[1]
        self.shapes = [MapShape(*feature_map.shape[1:]) for feature_map in probe.maps]

    def forward(self, images: Tensor) -> Outputs:
        tapped: dict[str, Tensor] = {}
        hooks = [
            self.body.get_submodule(name).register_forward_hook(partial(_record, tapped, name))
            for name in self.taps
        ]
        try:
            logits = self.classify(images)
        finally:
            for hook in hooks:
                hook.remove()
        return Outputs(logits, [self._as_map(tapped[name]) for name in self.taps])

    def classify(self, images: Tensor) -> Tensor:
        """Logits alone, for images with values from 0 to 1."""
        return self.body(self.normalised(images))

    def normalised(self, images: Tensor) -> Tensor:
        if images.shape[2:] != (self.image_size, self.image_size):
            images = F.interpolate(images, self.image_size, mode="bicubic", antialias=True)
        normalised = (images - self.mean) / self.std
        return normalised.to(next(self.body.parameters()).dtype, memory_format=torch.channels_last)

    def extra_repr(self) -> str:
        return f"{self.image_size} px, {self.normalisation}, maps from {self.taps}"

    def _as_map(self, tapped: Tensor) -> Tensor:
        if tapped.ndim == 3:
            side = math.isqrt(tapped.shape[1])  # class and register tokens come first, and are dropped
            return tapped[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)  # (B, C, H, W)
        return tapped.permute(0, 3, 1, 2) if self.channels_last_taps else tapped


def evenly_spaced(blocks: Sequence[str]) -> list[str]:
    """Four of a stack's blocks, ending with its last."""
    return list(dict.fromkeys(blocks[-(-len(blocks) * depth // DEPTHS) - 1] for depth in range(1, DEPTHS + 1)))


def _record(tapped: dict[str, Tensor], name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
    tapped[name] = output if isinstance(output, Tensor) else output[0]
