"""Which labels are likely wrong, and which images are unlike the rest."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.deploy.familiarity import likeness_to_others
from fewdistill_core.sources.probe import fit_probe

_FAR = 3.0  # robust deviations beyond the usual distance
_LEAST_DEVIATION = 0.08  # of that distance, or images that are all much alike would have outliers too


def doubts(held_out: Tensor, labels: Tensor, lead: float = 1.0) -> tuple[Tensor, Tensor]:
    """How improbable each label is, or 0 unless another class is `lead` times as likely; and the likeliest.

    `held_out` are calibrated logits. A label with none, or alone in its class, cannot be doubted.
    """
    probabilities = held_out.float().softmax(1)
    own, (best, guesses) = probabilities.gather(1, labels[:, None])[:, 0], probabilities.max(1)
    return (1 - own).where((best > lead * own) & (labels.bincount()[labels] > 1), 0), guesses


def judged_labels(
    networks: Sequence[tuple[Tensor, Sequence[int]]], labels: Tensor, groups: Tensor
) -> tuple[Tensor, Tensor]:
    """`doubts` from a probe on each network's vectors, which come with the widths of their depths."""
    fits = [fit_probe(vectors, labels, int(labels.max()) + 1, widths, groups) for vectors, widths in networks]
    return doubts(torch.stack([own.held_out for own in fits]).mean(0), labels)


def strangeness(vectors: Tensor, widths: Sequence[int], groups: Tensor) -> Tensor:
    """Above 1 for an image whose nearest neighbour is much further off than other images' are."""
    unit = F.normalize(torch.cat([F.normalize(own) for own in vectors.float().split(list(widths), 1)], 1))
    distances = (1 - likeness_to_others(unit, groups)).clamp(min=0).sqrt()
    gaps = distances - distances.median()
    deviation = torch.maximum(1.4826 * gaps.abs().median(), _LEAST_DEVIATION * distances.median())
    return gaps / (_FAR * deviation).clamp(min=1e-6)
