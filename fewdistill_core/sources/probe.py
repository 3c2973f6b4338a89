"""The external network's classifier, fitted to the labelled images' embeddings in closed form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.sources.calibration import calibrating_factors, class_balance

_RIDGES = torch.logspace(-3, 2, 21).tolist()  # per embedding dimension
_EVEN = 0.1  # the deviation of classes' log sizes below which they count as equally large


@dataclass(frozen=True)
class Probe:
    """A linear classifier on the standardised embeddings of the deepest few depths."""

    mean: Tensor
    std: Tensor
    weight: Tensor  # (D, classes)
    bias: Tensor
    depths: int

    def standardised(self, embeddings: Tensor) -> Tensor:
        """The columns of those depths."""
        return (embeddings[:, -len(self.mean) :] - self.mean) / self.std

    def __call__(self, embeddings: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.standardised(embeddings) @ self.weight + self.bias

    def to(self, device: torch.device) -> "Probe":
        mean, std, weight, bias = (part.to(device) for part in (self.mean, self.std, self.weight, self.bias))
        return Probe(mean, std, weight, bias, self.depths)


class FittedProbe(NamedTuple):
    probe: Probe
    held_out: Tensor  # each image's logits from a fit that leaves it and its group out

    def tensors(self) -> dict[str, Tensor]:
        return {**vars(self.probe), "depths": torch.tensor(self.probe.depths), "held_out": self.held_out}

    @classmethod
    def blank(cls, width: int, images: int, classes: int) -> "FittedProbe":
        probe = Probe(
            torch.zeros(width), torch.ones(width), torch.zeros(width, classes), torch.zeros(classes), 1
        )
        return cls(probe, torch.zeros(images, classes))

    @classmethod
    def from_tensors(cls, saved: Mapping[str, Tensor]) -> "FittedProbe":
        probe = Probe(saved["mean"], saved["std"], saved["weight"], saved["bias"], int(saved["depths"]))
        return cls(probe, saved["held_out"])


def fit_probe(
    embeddings: Tensor,
    labels: Tensor,
    classes: int,
    widths: Sequence[int] | None = None,
    groups: Tensor | None = None,
) -> FittedProbe:
    """Calibrated ridge regression.

    Every class weighs the same. `widths` divides the columns into depths, shallowest first. The deepest tells
    objects apart and earlier ones textures, so it reads as many of the last as predict left-out images best.
    """
    widths = widths or [embeddings.shape[1]]
    variance, mean = torch.var_mean(embeddings.double(), 0, correction=0)
    std = torch.cat([(own + 0.01 * own.mean() + 1e-12).sqrt() for own in variance.split(list(widths))])
    features, targets = (embeddings - mean) / std, F.one_hot(labels, classes).double()
    # With more features than images, a fit passes through every image whatever it weighs, and still slights
    # small classes on new ones. A bias by rarity makes up for that.
    rarity = -targets.sum(0).clamp(min=1).log()
    rarity -= rarity.mean()

    def fitted(depths: int, width: int) -> tuple[float, Probe, Tensor]:
        penalties = [each * width for each in _RIDGES]
        weight, bias, left_out = ridge(features[:, -width:], targets, penalties, class_balance(labels), groups)
        terms = [left_out, rarity.expand_as(left_out)][: 1 + bool(rarity.std() > _EVEN)]
        (scale, *lift), loss = calibrating_factors(terms, labels)
        offset = sum(lift) * rarity
        weight, bias = (scale * weight).float(), (scale * bias + offset).float()
        return (
            loss,
            Probe(mean[-width:].float(), std[-width:].float(), weight, bias, depths),
            (scale * left_out + offset).float(),
        )

    candidates = (fitted(depths, width) for depths, width in enumerate(accumulate(reversed(widths)), 1))
    return FittedProbe(*min(candidates, key=lambda candidate: candidate[0])[1:])


def ridge(
    features: Tensor, targets: Tensor, penalties: list[float], weights: Tensor, groups: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Weighted regression at the best penalty: its slopes, its intercept, and held-out predictions.

    Each of those is from a fit without the row's group; without `groups`, without the row.
    """
    roots, shares = weights.sqrt()[:, None], weights / weights.sum()
    centre, level = shares @ features, shares @ targets
    left, singular, right = torch.linalg.svd(roots * (features - centre), full_matrices=False)
    centred = roots * (targets - level)
    projected = left.T @ centred
    basis = torch.cat([left, shares.sqrt()[:, None]], 1)  # the intercept's direction is never shrunk
    blocks = _equally_large(torch.arange(len(features)) if groups is None else groups)

    def errors(penalty: float) -> Tensor:
        kept = singular**2 / (singular**2 + penalty)
        found = centred - left @ (kept[:, None] * projected)
        for rows in blocks:
            leverage = (basis[rows] * F.pad(kept, (0, 1), value=1)) @ basis[rows].mT
            found[rows] = torch.linalg.solve(torch.eye(rows.shape[1]) - leverage, found[rows])
        return found

    best = min(penalties, key=lambda penalty: errors(penalty).square().sum().item())
    slopes = right.T @ ((singular / (singular**2 + best))[:, None] * projected)
    return slopes, level - centre @ slopes, targets - errors(best) / roots


def _equally_large(groups: Tensor) -> list[Tensor]:
    """For each size of group, the (groups, size) rows of those groups. One group of all cannot be left out."""
    _, numbers, sizes = groups.unique(return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return [torch.arange(len(groups))[:, None]]
    order = numbers.argsort(stable=True)
    return [order[sizes[numbers[order]] == size].view(-1, size) for size in sizes.unique().tolist()]
