"""The external network's classifier, fitted to the labelled images' embeddings in closed form."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.scores import calibrating_scale

_RIDGES = torch.logspace(-3, 2, 21).tolist()  # per embedding dimension


@dataclass(frozen=True)
class Probe:
    """A linear classifier on standardised embeddings."""

    mean: Tensor
    std: Tensor
    weight: Tensor  # (D, classes)

    def standardised(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.mean) / self.std

    def __call__(self, embeddings: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.standardised(embeddings) @ self.weight

    def to(self, device: torch.device) -> "Probe":
        return Probe(self.mean.to(device), self.std.to(device), self.weight.to(device))


def fit_probe(embeddings: Tensor, labels: Tensor, classes: int) -> tuple[Probe, Tensor]:
    """Calibrated ridge regression, and each image's logits from a fit that leaves it out."""
    variance, mean = torch.var_mean(embeddings.double(), 0, correction=0)
    std = (variance + 0.01 * variance.mean() + 1e-12).sqrt()
    features, targets = (embeddings - mean) / std, F.one_hot(labels, classes).double()
    weight, left_out = ridge(features, targets, [each * features.shape[1] for each in _RIDGES])
    scale = calibrating_scale(left_out, labels)
    return Probe(mean.float(), std.float(), scale * weight.float()), scale * left_out.float()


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
