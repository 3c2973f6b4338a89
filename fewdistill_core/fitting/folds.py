"""Holding images out, so that a fit cannot tell from what it lacks which class it will be asked about.

A fit that lacks one image of a class leans against that class, by more than a weak signal leans towards it. So
every fold withholds the same number of each class's groups, though it answers only those dealt to it.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Fold(NamedTuple):
    """Masks of the images."""

    answered: Tensor
    withheld: Tensor  # those, and the others that make up each class's number


def folds_of(labels: Tensor, groups: Tensor, most: int) -> list[Fold]:
    """Each class's groups are dealt out in turn, and the deal goes on from its first until it is even."""
    numbers = numbered(groups)
    classes = labels.new_zeros(int(numbers.max()) + 1).scatter_reduce(0, numbers, labels, "amax")
    places, sizes = classes.argsort(stable=True).argsort(), classes.bincount()
    count = min(most, max(2, int(sizes.max())))
    firsts, sizes = (sizes.cumsum(0) - sizes)[classes], sizes[classes]
    last_round = (sizes - 1) // count * count
    folds = []
    for fold in range(count):
        turn = last_round + (fold - firsts) % count
        answered = places % count == fold
        stands_in = (turn >= sizes) & (sizes > 1) & (places - firsts == turn % sizes)
        if answered.any():
            folds.append(Fold(answered[numbers], (answered | stands_in)[numbers]))
    return folds


def numbered(groups: Tensor) -> Tensor:
    """From 0. One group of all cannot be held out, so it is taken apart."""
    distinct, numbers = groups.unique(return_inverse=True)
    return numbers if len(distinct) > 1 else torch.arange(len(groups))


def groups_per_class(labels: Tensor, groups: Tensor, classes: int = 0) -> Tensor:
    return torch.stack([labels, numbered(groups)]).unique(dim=1)[0].bincount(minlength=classes)


def can_be_answered(labels: Tensor, groups: Tensor) -> Tensor:
    """Whether an image's class is still there once its group is held out."""
    return groups_per_class(labels, groups)[labels] > 1


def fit_to_calibrate(labels: Tensor, groups: Tensor) -> Tensor:
    """Which images' held-out predictions are evidence for a choice. There may be none.

    A class's only group is always wrong when held out. One class that is left by those favours any fit that
    always names it.
    """
    answered = can_be_answered(labels, groups)
    return answered if answered.all() or len(labels[answered].unique()) > 1 else torch.zeros_like(answered)
