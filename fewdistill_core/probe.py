"""The external network's classifier, fitted to the labelled images' embeddings in closed form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.scores import calibrating_scale, smoothed_cross_entropy

_RIDGES = torch.logspace(-3, 2, 21).tolist()  # per embedding dimension


@dataclass(frozen=True)
class Probe:
    """A linear classifier on the standardised embeddings of the deepest few depths."""

    mean: Tensor
    std: Tensor
    weight: Tensor  # (D, classes)
    depths: int

    def read_from(self, embeddings: Tensor) -> Tensor:
        """The columns of those depths."""
        return embeddings[:, -len(self.mean) :]

    def standardised(self, embeddings: Tensor) -> Tensor:
        return (self.read_from(embeddings) - self.mean) / self.std

    def __call__(self, embeddings: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.standardised(embeddings) @ self.weight

    def to(self, device: torch.device) -> "Probe":
        return replace(self, mean=self.mean.to(device), std=self.std.to(device), weight=self.weight.to(device))


def fit_probe(
    embeddings: Tensor, labels: Tensor, classes: int, widths: Sequence[int] | None = None
) -> tuple[Probe, Tensor]:
    """Calibrated ridge regression, and each image's logits from a fit that leaves it out.

    `widths` divides the columns into depths, shallowest first. The deepest tells objects apart and earlier
    ones textures, so it reads as many of the last as predict the left-out images best.
    """
    widths = widths or [embeddings.shape[1]]
    variance, mean = torch.var_mean(embeddings.double(), 0, correction=0)
    std = torch.cat([(own + 0.01 * own.mean() + 1e-12).sqrt() for own in variance.split(list(widths))])
    features, targets = (embeddings - mean) / std, F.one_hot(labels, classes).double()

    def fitted(depths: int, width: int) -> tuple[Probe, Tensor]:
        weight, left_out = ridge(features[:, -width:], targets, [each * width for each in _RIDGES])
        scale = calibrating_scale(left_out, labels)
        probe = Probe(mean[-width:].float(), std[-width:].float(), scale * weight.float(), depths)
        return probe, scale * left_out.float()

    candidates = (fitted(depths, width) for depths, width in enumerate(accumulate(reversed(widths)), 1))
    return min(candidates, key=lambda candidate: smoothed_cross_entropy(candidate[1], labels))


def ridge(features: Tensor, targets: Tensor, penalties: list[float]) -> tuple[Tensor, Tensor]:
    """The weights at the penalty with the least leave-one-out error, and its leave-one-out predictions.

    `features` are centred. The predictions leave out the intercept, so that no class is favoured for its size.
    """
    left, singular, right = torch.linalg.svd(features, full_matrices=False)
    centred = targets - targets.mean(0)
    projected = left.T @ centred

    def errors(penalty: float) -> Tensor:
        kept = singular**2 / (singular**2 + penalty)
        leverage = left**2 @ kept + 1 / len(features)
        return (centred - left @ (kept[:, None] * projected)) / (1 - leverage)[:, None]

    best = min(penalties, key=lambda penalty: errors(penalty).square().sum().item())
    return right.T @ ((singular / (singular**2 + best))[:, None] * projected), centred - errors(best)
