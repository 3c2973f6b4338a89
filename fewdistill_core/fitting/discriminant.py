"""A shrunk linear discriminant, which tells many classes apart better than a regression on their labels."""

import torch
from torch import Tensor

from fewdistill_core.fitting.folds import folds_of

_FOLDS = 5


def discriminant(
    features: Tensor, labels: Tensor, classes: int, groups: Tensor, shrinkage: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Slopes, intercept, and each row's scores from a fit without its fold, which holds all of its group.

    The covariance within classes moves that share of the way to a sphere.
    """
    features = features.float()
    second_moment, held_out = features.T @ features, features.new_empty(len(labels), classes)
    for answered, withheld in folds_of(labels, groups, _FOLDS):
        rest = second_moment - features[withheld].T @ features[withheld]
        slopes, intercept = _fitted(features[~withheld], labels[~withheld], classes, rest, shrinkage)
        held_out[answered] = features[answered] @ slopes + intercept
    return *_fitted(features, labels, classes, second_moment, shrinkage), held_out


def _fitted(
    features: Tensor, labels: Tensor, classes: int, second_moment: Tensor, shrinkage: float
) -> tuple[Tensor, Tensor]:
    sizes = labels.bincount(minlength=classes)[:, None].to(features)
    means = features.new_zeros(classes, features.shape[1]).index_add(0, labels, features) / sizes.clamp(min=1)
    covariance = (second_moment - means.T @ (sizes * means)) / max(1, len(labels))
    sphere = covariance.trace().clamp(min=1e-6) / len(covariance) * torch.eye(len(covariance))
    slopes = torch.linalg.solve(torch.lerp(covariance, sphere, shrinkage), means.T)
    return slopes, -0.5 * (means * slopes.T).sum(1)
