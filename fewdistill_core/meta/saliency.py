"""Which pixels a matching loss attends to."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fewdistill_core.meta.learner import Learner


@torch.enable_grad()
def saliency(
    learner: Learner, images: Tensor, source: str, maps: Sequence[Tensor], weightings: Sequence[Tensor]
) -> list[Tensor]:
    """max over colours of |d loss / d image| for the last pair, (B, H, W), under each (B, C) channel weighting.

    The source's maps are held fixed, so the gradient runs through the student alone.
    """
    images = images.detach().requires_grad_()
    errors = learner(images, {source: maps})[1][source][-1]
    gradients = [torch.autograd.grad((w * errors).sum(), images, retain_graph=True)[0] for w in weightings]
    return [gradient.abs().amax(1) for gradient in gradients]


def effective_pixel_ratio(saliency_maps: Tensor) -> Tensor:
    """The share of each map's pixels that lie above its mean."""
    flat = saliency_maps.flatten(1)
    return (flat > flat.mean(1, keepdim=True)).float().mean(1)
