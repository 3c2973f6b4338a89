"""The external network's classifier, fitted to the labelled images' embeddings in closed form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.answers import Answers
from fewdistill_core.fitting.folds import can_be_answered, folds_of
from fewdistill_core.fitting.ridge import Ridge
from fewdistill_core.sources.calibration import calibrating_factors, class_balance, likeliest
from fewdistill_core.sources.discriminant import discriminant

_RIDGES = torch.logspace(-3, 2, 21).tolist()  # per embedding dimension
_MANY_CLASSES = 30
_FOLDS = 50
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

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias that give its logits from those columns as they come."""
        weight = self.weight / self.std[:, None]
        return weight, self.bias - self.mean @ weight

    def to(self, device: torch.device) -> "Probe":
        mean, std, weight, bias = (part.to(device) for part in (self.mean, self.std, self.weight, self.bias))
        return Probe(mean, std, weight, bias, self.depths)


class FittedProbe(NamedTuple):
    probe: Probe
    held_out: Tensor  # each image's logits from a fit that leaves it and its group out

    def answers(self, labels: Tensor, groups: Tensor) -> Answers:
        """The held-out ones, but for images whose class left with them."""
        return Answers(self.held_out, labels, torch.arange(len(labels)), groups)[
            can_be_answered(labels, groups)
        ]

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
    counts: Tensor | None = None,
    only_depths: int | None = None,
) -> FittedProbe:
    """Calibrated ridge regression or, for many classes, a linear discriminant if that does better.

    `labels` may be rows of probabilities. Every class weighs the same, and a row counts `counts` times.
    `widths` divides the columns into depths, shallowest first. The deepest tells
    objects apart and earlier ones textures, so it reads as many of the last as predict left-out images best.
    """
    widths = widths or [embeddings.shape[1]]
    variance, mean = torch.var_mean(embeddings.double(), 0, correction=0)
    std = torch.cat([(own + 0.01 * own.mean() + 1e-12).sqrt() for own in variance.split(list(widths))])
    features = (embeddings - mean) / std
    targets = (labels if labels.ndim == 2 else F.one_hot(labels, classes)).double()
    # With more features than images, a fit passes through every image whatever it weighs, and still slights
    # small classes on new ones. A bias by rarity makes up for that.
    rarity = -targets.sum(0).clamp(min=1).log()
    rarity -= rarity.mean()

    weights = class_balance(labels) * (1 if counts is None else counts / counts.double().mean())
    groups = torch.arange(len(labels)) if groups is None else groups
    folds = folds_of(likeliest(labels), groups, _FOLDS)

    def calibrated(depths: int, slopes: Tensor, bias: Tensor, left_out: Tensor) -> tuple[float, Probe, Tensor]:
        terms = [left_out, rarity.expand_as(left_out)][: 1 + bool(rarity.std() > _EVEN)]
        (scale, *lift), loss = calibrating_factors(terms, labels)
        offset, width = sum(lift) * rarity, len(slopes)
        slopes, bias = (scale * slopes).float(), (scale * bias + offset).float()
        probe = Probe(mean[-width:].float(), std[-width:].float(), slopes, bias, depths)
        return loss, probe, (scale * left_out + offset).float()

    def regressed(depths: int, width: int) -> tuple[float, Probe, Tensor]:
        ridge = Ridge(features[:, -width:], targets, weights)
        penalty = ridge.best_penalty([share * width for share in _RIDGES], folds)
        return calibrated(depths, *ridge.fitted(penalty), ridge.held_out(penalty, folds))

    spans = enumerate(accumulate(reversed(widths)), 1)
    candidates = (regressed(depths, width) for depths, width in spans if only_depths in (None, depths))
    best = min(candidates, key=lambda candidate: candidate[0])
    if classes >= _MANY_CLASSES:
        other = calibrated(
            best[1].depths, *discriminant(features[:, -len(best[1].mean) :], likeliest(labels), classes, groups)
        )
        best = min(best, other, key=lambda candidate: candidate[0])
    return FittedProbe(*best[1:])
