"""Probes for labels that are each present (1), absent (0) or unknown (NO_LABEL), whatever the others are."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.calibration import class_balance, minimised
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.folds import fit_to_calibrate
from fewdistill_core.fitting.probe import FittedProbe, ridge_probes

_UNKNOWN_WEIGHT = 1e-6  # so that such an image teaches nothing, and still gets a held-out answer
_SHARED = 4.0  # how firmly a label's slope, in logs, is held to the others': a rare label cannot fix its own
_MOST_PATTERNS = 24  # of unknown cells, that get a fit each


def known_losses(logits: Tensor, targets: Tensor) -> Tensor:
    """By cell, and 0 where it is unknown."""
    wanted = targets.clamp(min=0).to(logits.dtype)
    return F.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * (targets >= 0)


def binary_probe(features: Features, examples: Examples, depths: int | None) -> FittedProbe:
    """A calibrated regression for each label, on the images where that label is known."""
    is_known, targets = examples.targets >= 0, examples.targets.clamp(min=0).float()
    prevalence = targets.sum(0) / is_known.sum(0).clamp(min=1)
    # Each label has the same say in the penalty, however rare it is.
    scaled = (targets - prevalence) * is_known / (prevalence * (1 - prevalence) + 0.01).sqrt()
    even = 1 / class_balance(examples.classes)

    def regressions(columns: Tensor, weights: Tensor, count: int | None) -> list[FittedProbe]:
        return [*ridge_probes(features, scaled[:, columns], examples.classes, examples.groups, weights, count)]

    def agreement(fitted: FittedProbe) -> float:
        return F.cosine_similarity((fitted.held_out * is_known).flatten(), scaled.flatten(), 0).item()

    probe, held_out = max(regressions(torch.arange(len(prevalence)), even, depths), key=agreement)
    patterns, numbers = is_known.unique(dim=1, return_inverse=True)
    # Above, unknown cells stood at their label's mean. That only thins the evidence, and must do for many.
    if not is_known.all() and patterns.shape[1] <= _MOST_PATTERNS:
        probe = replace(probe, weight=probe.weight.clone(), bias=probe.bias.clone())
        for number, known in enumerate(patterns.T):
            if known.sum() > 2:
                (exact,) = regressions(
                    columns := numbers == number, even * (known + _UNKNOWN_WEIGHT), probe.depths
                )
                probe.weight[:, columns], probe.bias[columns] = exact.probe.weight, exact.probe.bias
                held_out[:, columns] = exact.held_out
    fitted = FittedProbe(probe, held_out)
    if not fit_to_calibrate(examples.classes, examples.groups).any():
        return fitted.at_usual_scale(features.vectors, prevalence.logit(eps=0.01))
    return fitted.scaled(*platt(held_out, examples.targets))


def platt(scores: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each label's positive slope and its offset, under which held-out scores are its log odds."""
    centre, spread = scores.mean(0), scores.std(0, correction=0) + 1e-6
    standardised, count = ((scores - centre) / spread).double(), scores.shape[1]
    smoothed, is_known = _smoothed(targets), targets >= 0

    def loss(values: Tensor) -> Tensor:
        logs, offsets = values.split(count)
        losses = F.binary_cross_entropy_with_logits(
            logs.exp() * standardised + offsets, smoothed, is_known.double(), reduction="sum"
        )
        return losses + _SHARED / 2 * (logs - logs.mean()).square().sum()

    logs, offsets = (
        minimised(loss, [0.0] * 2 * count, [(-5, 3)] * count + [(-20, 20)] * count)[0].float().split(count)
    )
    return logs.exp() / spread, offsets - centre * logs.exp() / spread


def binary_ensemble_weights(votes: Sequence[Tensor], targets: Tensor) -> tuple[list[float], float]:
    """The positive factors that give the sum of those logits its least loss, and that loss."""
    stacked, smoothed, is_known = torch.stack([*votes]).double(), _smoothed(targets), targets >= 0

    def loss(weights: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(
            torch.tensordot(weights, stacked, 1)[is_known], smoothed[is_known]
        )

    weights, least = minimised(loss, [1 / len(votes)] * len(votes), [(1e-3, 10)] * len(votes))
    return weights.tolist(), least


def thresholds_of(probabilities: Tensor, targets: Tensor) -> Tensor:
    """Calibrated probabilities reach their best F1 at half of its value (Lipton and others, 2014).

    Their expected F1 is far steadier than one counted on a few images.
    """
    ranked = (probabilities * (targets >= 0)).sort(0, descending=True).values
    chosen = torch.arange(1, len(ranked) + 1)[:, None]
    return (ranked.cumsum(0) / (chosen + ranked.sum(0))).amax(0).clamp(0.01, 0.5)


def _smoothed(targets: Tensor) -> Tensor:
    """As Platt's are, or a few faultless images would reward unbounded confidence."""
    present, absent = ((targets == value).sum(0).double() for value in (1, 0))
    return torch.where(targets == 1, (present + 1) / (present + 2), 1 / (absent + 2))
