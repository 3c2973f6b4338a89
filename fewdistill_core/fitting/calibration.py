"""Turning held-out scores into logits, with every class counting equally however few images it has.

Labels are class numbers or, as PyTorch's cross-entropy also takes them, rows of probabilities.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import fmin_l_bfgs_b
from torch import Tensor

_MOST_SCORES = 2_000_000
_LEAST, _MOST = 1e-3, 1e3  # of a factor, for scores of unit spread


def likeliest(labels: Tensor) -> Tensor:
    return labels.argmax(1) if labels.ndim == 2 else labels


def class_balance(labels: Tensor) -> Tensor:
    """Weights of images, with a mean of 1, under which every class weighs the same."""
    classes = likeliest(labels)
    weights = 1 / classes.bincount()[classes].double()
    return weights / weights.mean()


def balanced_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Labels are smoothed by one image's worth, or a few faultless images would reward unbounded confidence."""
    losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=1 / (len(labels) + 1))
    return (class_balance(labels) * losses).mean()


def spread(scores: Tensor) -> float:
    return (scores.var(1).mean() if scores.shape[1] > 1 else scores.var()).sqrt().item() + 1e-12


def calibrating_factors(scores: Sequence[Tensor], labels: Tensor) -> tuple[list[float], float]:
    """The positive factors that give the sum of these (images, classes) scores its least loss, and that loss.

    The loss is convex in them.
    """
    if len(labels) * scores[0].shape[1] > _MOST_SCORES:  # a few factors need no more evidence than that
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        rows = order[: _MOST_SCORES // scores[0].shape[1]]
        scores, labels = [logits[rows] for logits in scores], labels[rows]
    spreads = torch.tensor([spread(logits) for logits in scores], dtype=torch.float64)
    terms = torch.stack([(logits - logits.mean(1, keepdim=True)).float() / spread(logits) for logits in scores])

    def loss_at(factors: Tensor) -> Tensor:
        return balanced_loss(torch.tensordot(factors.float(), terms, 1), labels)

    factors, loss = minimised(loss_at, [1 / len(scores)] * len(scores), [(_LEAST, _MOST)] * len(scores))
    return (factors / spreads).tolist(), loss


@torch.enable_grad()
def minimised(
    loss: Callable[[Tensor], Tensor], start: list[float], bounds: Sequence[tuple[float, float]]
) -> tuple[Tensor, float]:
    def with_slopes(values: np.ndarray) -> tuple[float, np.ndarray]:
        value = loss(point := torch.tensor(values, requires_grad=True))
        return value.item(), torch.autograd.grad(value, point)[0].numpy()

    point, least, _ = fmin_l_bfgs_b(with_slopes, np.array(start), bounds=bounds, factr=1e8)
    return torch.tensor(point), least
