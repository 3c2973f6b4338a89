"""Whether mirroring or turning a picture could change its label, judged from labelled examples' features."""

from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

LEAST_PER_CLASS = 5
# All are mean cosines between the moves that the change makes in a pretrained ResNet-18's features, at 64 px.
_USUAL_WAY = 0.05
_USUAL_WAY_OF_A_CLASS = 0.2
_OPPOSITE = 0.04
_OF_THE_DISTANCE = 0.3  # between two classes, that the change must account for
_TOLD_APART = 0.01  # that distance, over the variance of the features


def is_harmless(plain: Sequence[Tensor], changed: Sequence[Tensor], labels: Tensor) -> bool:
    """False in doubt. `plain` and `changed` hold several features of the same images, the deepest last.

    Where a changed picture is as likely as the original, the moves within a class cancel. Where the change
    turns one class into another, theirs are opposite, and little else tells the two apart.
    """
    if labels.bincount().min() < LEAST_PER_CLASS:
        return False
    within = class_products(F.normalize(changed[-1] - plain[-1]), labels).diag()
    if within.mean() > _USUAL_WAY or within.max() > _USUAL_WAY_OF_A_CLASS:
        return False
    pairs = [_by_pair_of_classes(before, after, labels) for before, after in zip(plain, changed, strict=True)]
    if any(
        ((opposition > _OPPOSITE) & (opposition > _OF_THE_DISTANCE * distance)).any()
        for opposition, distance, _ in pairs
    ):
        return False
    # If nothing that the change leaves alone tells the classes apart, it may be the very thing that does.
    return bool(max(distance.mean() / variance for _, distance, variance in pairs) > _TOLD_APART)


def _by_pair_of_classes(before: Tensor, after: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """How opposite their moves are, and how far apart they are otherwise; and that remainder's variance."""
    moves = after - before
    lengths = moves.norm(dim=1, keepdim=True).clamp(min=1e-9)
    unchanged = (before + after) / lengths.mean()
    products = class_products(unchanged - unchanged.mean(0), labels)
    distance = (products.diag()[:, None] + products.diag() - 2 * products) / 4
    return -class_products(moves / lengths, labels).fill_diagonal_(0), distance, unchanged.var(0).sum()


def class_products(features: Tensor, labels: Tensor) -> Tensor:
    """(classes, classes): the mean dot product of two different images, one from each."""
    members = F.one_hot(labels).to(features.dtype)
    sums, sizes = members.T @ features, members.sum(0)
    squares = members.T @ features.square().sum(1)
    return (sums @ sums.T - squares.diag()) / (sizes[:, None] * sizes - sizes.diag())
