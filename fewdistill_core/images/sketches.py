"""A perceptual hash by which a picture's altered copies can be recognised without the picture.

A sketch is 35 bytes: the signs of 256 cosine coefficients of the picture's details, and its mean tint. The new
image does the searching: it is flipped, turned and aligned until it agrees best with a sketch.
"""

from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy.fft import dct
from torch import Tensor

from fewdistill_core.batches import to_images
from fewdistill_core.images.alignment import details_of, is_slight, luma, refined, warped
from fewdistill_core.images.neighbours import VIEWS

_SIDE, _WAVES, _BROAD_WAVES = 24, 16, 9
_BYTES = _WAVES**2 // 8
_CANDIDATES = 4  # by the broad waves, which survive a crop, and as many by all of them
_LEAST_LIKENESS = 0.6  # to be worth aligning
_MOST_MISMATCH = 0.08
_STRANGERS = 0.23  # the closest of them usually mismatch by more
_RICH = 100  # equally strong waves; a photo has about 150
_OTHER_TINT = 20  # of 255
_BATCH, _SCORES = 256, 2**24
# The new image may be the whole picture, or the crop.
_VIEWS = torch.cat([VIEWS, VIEWS.inverse()]).round(decimals=4).unique(dim=0)


def sketches_of(thumbnails: np.ndarray) -> np.ndarray:
    """(images, 35) bytes."""
    parts = [np.empty((0, _BYTES + 3), np.uint8)]
    for start in range(0, len(thumbnails), _BATCH):
        images = to_images(torch.tensor(thumbnails[start : start + _BATCH])).contiguous()
        signs = _waves(details_of(luma(images), _SIDE)).flatten(1) > 0
        parts.append(np.hstack([np.packbits(signs.numpy(), 1), _tints(images).round().byte().numpy()]))
    return np.concatenate(parts)


def originals_of(thumbnails: np.ndarray, sketches: np.ndarray, sets: np.ndarray) -> np.ndarray:
    """For each thumbnail, the row of the sketch that it is a copy of, or -1.

    Sketches with one number in `sets` are copies of each other, and so are no rivals.
    """
    if not len(sketches) or not len(thumbnails):
        return np.full(len(thumbnails), -1)
    signs = torch.tensor(np.unpackbits(sketches[:, :_BYTES], 1)).view(-1, _WAVES, _WAVES) * 2.0 - 1
    tints = torch.tensor(sketches[:, _BYTES:]).float()
    numbers = torch.tensor(sets).unique(return_inverse=True)[1]
    size, rows = max(1, min(_BATCH, _SCORES // (len(_VIEWS) * len(signs)))), []
    for start in range(0, len(thumbnails), size):
        images = to_images(torch.tensor(thumbnails[start : start + size])).contiguous()
        likeness, candidates, views = _candidates(images, signs, numbers)
        mismatch, worth = torch.ones_like(likeness), likeness.amax(1) > _LEAST_LIKENESS
        if worth.any():
            asking = images[worth].repeat_interleave(likeness.shape[1], 0)
            mismatches = _mismatches(asking, signs[candidates[worth].flatten()], _VIEWS[views[worth].flatten()])
            mismatch[worth] = mismatches.view(-1, likeness.shape[1])
        least, best = mismatch.min(1)
        original = candidates.gather(1, best[:, None])
        # The more alike the pictures are anyway, as under a fixed camera, the closer a copy has to be.
        usual = mismatch.where(numbers[candidates] != numbers[original], torch.nan).nanmedian(1).values
        is_copy = least < _MOST_MISMATCH * (usual.nan_to_num(1) / _STRANGERS).clamp(max=1) ** 2.5 * _richness(
            images
        )
        is_copy &= (_tints(images) - tints[original[:, 0]]).abs().amax(1) < _OTHER_TINT
        rows.append(original[:, 0].where(is_copy, -1))
    return torch.cat(rows).numpy()


def _candidates(images: Tensor, signs: Tensor, sets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """(images, candidates) each: the likeness, the row and the view."""
    grey, sketches = luma(images), []
    seen = torch.stack([_waves_in(grey, view.expand(len(images), 3, 3)) for view in _VIEWS], 1)
    for waves in (_BROAD_WAVES, _WAVES):
        asked = F.normalize(seen[..., :waves, :waves].flatten(2), p=1, dim=2)
        likeness, views = (asked @ signs[:, :waves, :waves].flatten(1).T).max(1)
        best = torch.full((len(images), int(sets.max()) + 1), -1.0).scatter_reduce(
            1, sets.expand_as(likeness), likeness, "amax"
        )
        top = likeness.where(likeness == best[:, sets], -1).topk(min(_CANDIDATES, best.shape[1]))
        sketches.append((top.values, top.indices, views.gather(1, top.indices)))
    likeness, rows, views = (torch.cat(parts, 1) for parts in zip(*sketches, strict=True))
    return likeness, rows, views


def _mismatches(images: Tensor, signs: Tensor, warps: Tensor) -> Tensor:
    """The share of each image's waves, by their strength, whose sign is not its sketch's."""
    grey, cosines, tried = luma(images), _cosines(), []
    details = details_of(grey, _SIDE)
    for _ in range(4):
        waves = _waves_in(grey, warps)
        wrong = (waves * signs).clamp(max=0).abs().sum((1, 2)) / waves.abs().sum((1, 2)).clamp(min=1e-6)
        tried.append(wrong.where(is_slight(warps), 1))
        # The sketch has no strengths, so the image lends its own.
        target = (0.5 * waves.abs() + 0.5 * waves.abs().mean((1, 2), keepdim=True)) * signs / _boosts()
        warps = refined((cosines.T @ target @ cosines)[:, None] / _window().clamp(min=0.4), details, warps, 3)
    return torch.stack(tried).amin(0)


def _waves_in(grey: Tensor, warps: Tensor) -> Tensor:
    return _waves(details_of(warped(grey, warps, grey.shape[-1]), _SIDE))


def _waves(details: Tensor) -> Tensor:
    """(images, waves, waves). The border, which crops and turns change, counts least."""
    return _boosts() * (_cosines() @ (details[:, 0] * _window()) @ _cosines().T)


def _richness(images: Tensor) -> Tensor:
    """From 0 to 1. Stripes have few waves, whose signs can agree by chance."""
    waves = _waves(details_of(luma(images), _SIDE)).flatten(1)
    return (waves.abs().sum(1) ** 2 / waves.square().sum(1).clamp(min=1e-12) / _RICH).clamp(max=1) ** 2


def _tints(images: Tensor) -> Tensor:
    colours = images.mean((2, 3)) + 0.05
    return 255 * colours / colours.sum(1, keepdim=True)


@cache
def _cosines() -> Tensor:
    return torch.tensor(dct(np.eye(_SIDE), axis=0, norm="ortho")[:_WAVES]).float()


@cache
def _boosts() -> Tensor:
    """Fine waves are faint, and tell pictures of one outline apart."""
    waves = torch.arange(_WAVES).float()
    return 1 + (waves[:, None] ** 2 + waves**2) / 64


@cache
def _window() -> Tensor:
    steps = torch.linspace(-1, 1, _SIDE)
    return ((1 - (steps[:, None] ** 2 + steps**2).sqrt()) / 0.4).clamp(0, 1)
