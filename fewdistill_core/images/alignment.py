"""How much two thumbnails still differ once one is shifted, scaled and turned onto the other."""

from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

_RADIUS = 0.9  # of the disc that is compared; turning a picture fills its corners
_LEVELS = ((12, 5), (24, 3))  # the side in pixels, and the Gauss-Newton steps at that side
_HOPELESS = 0.25  # a coarse mismatch that refining will not mend
_SCALES = (0.65, 1.5)
_MOST_STRETCH = 1.35
_MOST_TURN = 0.3  # as a tangent
_LEAST_OVERLAP = 0.5
_BUSY = 0.45  # the share of a photo that its detail covers
_GRAIN = 0.02
_OTHER_TINT = 0.1  # a mean change of the colours' shares that makes two pictures strangers


class Difference(NamedTuple):
    """Each is 0 for copies, and about 1 for strangers."""

    shapes: Tensor  # one less the correlation of the details, under whatever warp fits them best
    strict: Tensor  # also asks for a slight warp, the same colours and faint texture, and more than one blob


def difference(first: Tensor, second: Tensor, warps: Tensor) -> Difference:
    """`warps` are first guesses at what carries the second images onto the first."""
    shapes, strict, left = torch.ones(len(first)), torch.ones(len(first)), torch.arange(len(first))
    greys = [luma(images) for images in (first, second)]
    for side, steps in _LEVELS:
        fixed, moving = (details_of(grey[left], side) for grey in greys)
        warps = refined(fixed, moving, warps, steps)
        shapes[left] = _mismatch(fixed, moving, warps)
        promising = shapes[left] < _HOPELESS
        left, warps = left[promising], warps[promising]
        if not len(left):
            return Difference(shapes, strict)
    strict[left] = torch.where(is_slight(warps), _closely(first[left], second[left], warps), 1)
    return Difference(shapes, strict)


def warped(images: Tensor, warps: Tensor, side: int) -> Tensor:
    """`warps` are (B, 3, 3), from the result's coordinates to the image's. Both run from -1 to 1."""
    return F.grid_sample(images, _grid(warps, side), padding_mode="border", align_corners=False)


def blurred(images: Tensor, side: int, sigma: float) -> Tensor:
    """Square images, resampled to `side` through a Gaussian of `sigma` of those pixels."""
    offsets = (_steps(side)[:, None] - _steps(images.shape[-1])) * side / 2
    kernel = (-0.5 * (offsets / sigma) ** 2).clamp(min=-30).softmax(1)
    return ((images @ kernel.T).mT @ kernel.T).mT.contiguous()


def luma(images: Tensor) -> Tensor:
    """JPEG keeps this, and blurs the colours."""
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]


def details_of(images: Tensor, side: int) -> Tensor:
    """Without the broad shading that unrelated pictures share, and the grain that resampling changes."""
    return blurred(images, side, 0.85) - blurred(images, side, 3 * (side / 32) ** 0.5)


def _closely(fixed: Tensor, moving: Tensor, warps: Tensor) -> Tensor:
    """Filters after warping, and within the shared part alone, so that a crop or a turn leaves no trace."""
    side = fixed.shape[-1]
    shared = _shared(warps, side).view(-1, 1, side, side)

    def local_mean(images: Tensor, sigma: float) -> Tensor:
        return shared * blurred(images * shared, side, sigma) / blurred(shared, side, sigma).clamp(min=1e-3)

    def mean(images: Tensor) -> Tensor:
        return (images.mean(1, keepdim=True) * shared).sum((1, 2, 3)) / shared.sum((1, 2, 3)).clamp(min=1)

    details, tints = [], []
    for images in (fixed, F.grid_sample(moving, _grid(warps, side), "bicubic", "border", align_corners=False)):
        broad = local_mean(images, 3)
        detail = local_mean(luma(images), 0.85) - luma(broad)
        # Faint texture tells two pictures with one outline apart, so strong edges must not drown it.
        energy = local_mean(detail.square(), 2)
        details.append(detail / (energy + 0.3 * mean(energy).view(-1, 1, 1, 1) + _GRAIN**2).sqrt())
        tints.append((broad + 0.05) / (broad + 0.05).sum(1, keepdim=True))
    mismatch = 1 - F.cosine_similarity(details[0].flatten(1), details[1].flatten(1), eps=1e-4)
    # Any two pictures of one blob or edge can be made to fit, so those have to fit better.
    energy = details[0].square()
    spread = mean(energy).square() / mean(energy.square()).clamp(min=1e-12)
    tint = mean((tints[0] - tints[1]).abs())
    return mismatch / (spread / _BUSY).clamp(0.1, 1) + (tint / _OTHER_TINT) ** 2


def refined(fixed: Tensor, moving: Tensor, warps: Tensor, steps: int) -> Tensor:
    """Lucas and Kanade's affine alignment, in the inverse compositional form."""
    side = fixed.shape[-1]
    places = _places(side)
    disc = _in_disc(places)
    fixed = fixed / (fixed.flatten(1) * disc).norm(dim=1).clamp(min=1e-6).view(-1, 1, 1, 1)
    slopes = torch.cat(torch.gradient(fixed, spacing=2 / side, dim=(3, 2)), 1).flatten(2) * disc
    jacobian = (slopes[:, :, None] * places.T.contiguous()).flatten(1, 2)  # (B, 6, pixels)
    solver = (jacobian @ jacobian.mT + 0.05 * torch.eye(6)).inverse() @ jacobian
    for _ in range(steps):
        error = F.normalize(warped(moving, warps, side).flatten(1) * disc, eps=1e-6) - fixed.flatten(1)
        step = (error[:, None] @ solver.mT).view(-1, 2, 3).clamp(-0.15, 0.15)
        warps = warps @ (torch.eye(3) - F.pad(step, (0, 0, 0, 1)))
    return warps


def _mismatch(fixed: Tensor, moving: Tensor, warps: Tensor) -> Tensor:
    side = fixed.shape[-1]
    shared = _shared(warps, side)
    ours, theirs = ((x.flatten(2) * shared[:, None]).flatten(1) for x in (fixed, warped(moving, warps, side)))
    overlaps = shared.sum(1) > _LEAST_OVERLAP * _in_disc(_places(side)).sum()
    return torch.where(overlaps, 1 - F.cosine_similarity(ours, theirs, eps=1e-4), 1)


def is_slight(warps: Tensor) -> Tensor:
    most, least = torch.linalg.svdvals(warps[:, :2, :2]).unbind(1)
    turn = (warps[:, 0, 1] * warps[:, 1, 0] / (warps[:, 0, 0] * warps[:, 1, 1])).abs().sqrt()
    off_square = turn.minimum(1 / turn)  # right angles do not count
    return (
        (least > _SCALES[0]) & (most < _SCALES[1]) & (most < _MOST_STRETCH * least) & (off_square < _MOST_TURN)
    )


def _steps(side: int) -> Tensor:
    return (torch.arange(side) + 0.5) * 2 / side - 1


@cache
def _places(side: int) -> Tensor:
    """(x, y, 1) of each pixel, row by row."""
    return F.pad(torch.cartesian_prod(_steps(side), _steps(side)).flip(1), (0, 1), value=1)


def _grid(warps: Tensor, side: int) -> Tensor:
    return (_places(side) @ warps[:, :2].mT).view(-1, side, side, 2)


def _shared(warps: Tensor, side: int) -> Tensor:
    return _in_disc(_places(side)) * _in_disc(_grid(warps, side).flatten(1, 2))


def _in_disc(points: Tensor) -> Tensor:
    return (points[..., 0] ** 2 + points[..., 1] ** 2 < _RADIUS**2).float()
