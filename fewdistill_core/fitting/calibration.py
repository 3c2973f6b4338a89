"""Turning held-out scores into logits, with every class counting equally however few images it has.

Labels are class numbers or, as PyTorch's cross-entropy also takes them, rows of probabilities.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_MOST_STEPS = 50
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

    The loss is convex in them, so Newton's method finds them in a few passes.
    """
    if len(labels) * scores[0].shape[1] > _MOST_SCORES:  # a few factors need no more evidence than that
        rows = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[
            : _MOST_SCORES // scores[0].shape[1]
        ]
        scores, labels = [logits[rows] for logits in scores], labels[rows]
    spreads = torch.tensor([spread(logits) for logits in scores], dtype=torch.float64)
    terms = (
        torch.stack([(logits - logits.mean(1, keepdim=True)).float() for logits in scores])
        / spreads.float()[:, None, None]
    )
    weights = (class_balance(labels) / len(labels)).float()
    wanted = (terms * labels).sum(2) if labels.ndim == 2 else terms[:, torch.arange(len(labels)), labels]
    wanted = wanted * len(labels) / (len(labels) + 1)

    def logits_at(factors: Tensor) -> Tensor:
        return torch.tensordot(factors.float(), terms, 1)

    factors = torch.full_like(spreads, 1 / len(scores))
    loss = balanced_loss(logits_at(factors), labels).item()
    for _ in range(_MOST_STEPS):
        weighted = terms * logits_at(factors).softmax(1)
        means = weighted.sum(2)
        gradient = ((means - wanted) @ weights).double()
        hessian = (
            (weighted * weights[:, None]).flatten(1) @ terms.flatten(1).T - (means * weights) @ means.T
        ).double()
        free = ((factors > _LEAST) | (gradient < 0)).double()
        step = torch.linalg.solve(hessian * free * free[:, None] + 1e-7 * torch.eye(len(free)), gradient * free)
        for length in (0.5**halvings for halvings in range(12)):
            tried = (factors - length * step).clamp(_LEAST, _MOST)
            if (lower := balanced_loss(logits_at(tried), labels).item()) < loss - 1e-7:
                factors, loss = tried, lower
                break
        else:
            break
    return (factors / spreads).tolist(), loss
