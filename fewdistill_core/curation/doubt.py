"""Which labels are likely wrong, and which images are unlike the rest."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.deploy.familiarity import likeness_to_others
from fewdistill_core.sources.probe import fit_probe

DISPUTED = 0.5  # the doubt above which another class is likelier than the label
_FAR = 3.5  # robust deviations below the usual likeness


def doubts(held_out: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """From 0 to 1, by how far the likeliest other class leads the label; and that class.

    `held_out` are calibrated logits. A label with none, or alone in its class, cannot be doubted.
    """
    probabilities = held_out.float().softmax(1)
    own = probabilities.gather(1, labels[:, None])[:, 0]
    rival, guesses = probabilities.scatter(1, labels[:, None], -1).max(1)
    return ((1 + rival - own) / 2).nan_to_num(0).where(labels.bincount()[labels] > 1, 0), guesses


def strangeness(vectors: Tensor, widths: Sequence[int], groups: Tensor) -> Tensor:
    """Above 1 for an image whose nearest neighbour is much further off than other images' are."""
    unit = F.normalize(torch.cat([F.normalize(own) for own in vectors.float().split(list(widths), 1)], 1))
    distances = (1 - likeness_to_others(unit, groups)).clamp(min=0).sqrt()
    gaps = distances - distances.median()
    return gaps / (_FAR * 1.4826 * gaps.abs().median()).clamp(min=1e-6)


def second_opinion(
    vectors: Tensor, labels: Tensor, classes: int, widths: Sequence[int], groups: Tensor
) -> Tensor:
    """Held-out logits from a second probe, in which the labels that a first one doubts count for less."""
    doubt = doubts(fit_probe(vectors, labels, classes, widths, groups).held_out, labels)[0]
    counts = (2 * (1 - doubt)).clamp(0.05, 1)
    return fit_probe(vectors, labels, classes, widths, groups, counts).held_out
