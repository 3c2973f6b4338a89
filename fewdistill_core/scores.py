"""Accuracy figures, votes and calibration, from logits."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

_Z_95 = 1.959964


def accuracies(logits: Tensor, labels: Tensor, split: str) -> dict[str, float]:
    """Accuracy, and the mean recall of the classes that the split has. Nothing for an empty split."""
    from torchmetrics.functional.classification import multiclass_accuracy  # slow, and prediction needs none

    if not len(labels):
        return {}
    predicted, classes = logits.argmax(1), logits.shape[1]
    recalls = multiclass_accuracy(predicted, labels, classes, average=None)
    return {
        f"{split}_accuracy": multiclass_accuracy(predicted, labels, classes, average="micro").item(),
        f"{split}_balanced_accuracy": recalls[labels.unique()].mean().item(),
    }


def vote(logits: Sequence[Tensor], says: Sequence[float] | None = None) -> Tensor:
    """The log of the voters' mean probabilities, weighted by their says."""
    weights = torch.tensor(says) if says and any(says) else torch.ones(len(logits))
    probabilities = torch.stack([voter.float().softmax(1) for voter in logits])
    return torch.einsum("j,jnc->nc", weights / weights.sum(), probabilities).log()


def wilson_interval(accuracy: float, images: int) -> tuple[float, float]:
    """The 95% interval of an accuracy measured on so many images."""
    pull = _Z_95**2 / images
    centre = (accuracy + pull / 2) / (1 + pull)
    radius = math.sqrt(pull * accuracy * (1 - accuracy) + pull**2 / 4) / (1 + pull)
    return centre - radius, centre + radius


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """The temperature with the least cross-entropy; 1 without images.

    Labels are smoothed by one image's worth, or a few faultless images would drive it to zero.
    """
    if not len(labels):
        return 1.0
    candidates = torch.logspace(-1, 1, 401).tolist()
    smoothing = 1 / (len(labels) + 1)
    return min(candidates, key=lambda t: F.cross_entropy(logits / t, labels, label_smoothing=smoothing).item())
