"""Which unlabelled images are most worth a label."""

import torch
import torch.nn.functional as F
from torch import Tensor

MOST_CANDIDATES = 6000  # every two of them are compared
_LEAST_WEIGHT = 0.05  # where a model is sure of everything, variety decides and not its last decimals


def worth_labelling(vectors: Tensor, labelled: Tensor, weights: Tensor, count: int) -> list[int]:
    """Rows of `vectors`, the best first. Each stands for the most images that nothing labelled is near yet.

    An image counts by its weight, such as how unsure the model is of it. This is greedy facility location.
    """
    variance, centre = torch.var_mean(torch.cat([vectors, labelled]), 0, correction=0)
    spread = (variance + 0.01 * variance.mean() + 1e-12).sqrt()
    vectors, labelled = (F.normalize((rows - centre) / spread) for rows in (vectors, labelled))
    likeness, weights = vectors @ vectors.T, weights.clamp(min=_LEAST_WEIGHT)
    nearest = F.pad(vectors @ labelled.T, (0, 1)).amax(1)
    gains, picked = (likeness - nearest).clamp_(min=0) @ weights, list[int]()
    while len(picked) < min(count, len(vectors)):
        best = int(gains.argmax())
        gains[best] = (likeness[best] - nearest).clamp(min=0) @ weights
        if gains[best] >= gains.max():  # gains only ever fall, so the others need not be worked out again
            picked.append(best)
            nearest, gains[best] = torch.maximum(nearest, likeness[best]), -torch.inf
    return picked
