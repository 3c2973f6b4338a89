"""A meta-network that weighs each image, and each frozen network's answer for it.

It reads held-out evidence, and learns through the head's closed form: the head is fitted without a fold, under
its weights, and judged on that fold's labels.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewdistill_core.losses.closed_form import usual_weights
from fewdistill_core.losses.cross_validation import Fold, Folds
from fewdistill_core.seeding import seeded
from fewdistill_core.sources.label_noise import LabelNoise

_HIDDEN, _STEPS, _LR = 16, 20, 0.02
_REACH = 2.0  # the log of the most by which it scales a weight or a say
_DIRECTIONS = 192  # of the student's embedding; the head's penalty leaves little of the others


class ImageWeigher(nn.Module):
    """It starts from equal weights, and from the says that the networks earned over all images."""

    def __init__(self, evidence: int, networks: int) -> None:
        super().__init__()
        self.hidden, self.last = nn.Linear(evidence, _HIDDEN), nn.Linear(_HIDDEN, 1 + networks, bias=False)
        nn.init.zeros_(self.last.weight)

    def forward(self, evidence: Tensor, votes: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's weight, and the shift of its pooled logits. `votes` are (networks, images, classes)."""
        factors = (_REACH * torch.tanh(self.last(self.hidden(evidence).tanh()) / _REACH)).exp()
        weights, says = factors[:, 0], factors[:, 1:] / factors[:, 1:].mean(1, keepdim=True)
        return weights / weights.mean(), torch.einsum("is,sic->ic", says - 1, votes)


@dataclass(frozen=True)
class Trial:
    """What one fold gives the meta-network, and what it judges it by."""

    evidence: Tensor
    votes: Tensor
    weights: Tensor
    features: Tensor
    judged_features: Tensor
    judged_labels: Tensor
    penalty: float

    @classmethod
    def of(cls, folds: Folds, fold: Fold, features: Tensor) -> "Trial":
        votes = fold.panel.votes(folds.networks, fold.kept)
        return cls(
            evidence_of(folds, fold, votes),
            votes - votes.mean(2, keepdim=True),
            usual_weights(folds.labels[fold.kept]),
            features[fold.kept],
            features[fold.judged],
            folds.labels[fold.judged],
            folds.head.penalty,
        )

    def logits(self, weigher: ImageWeigher) -> Tensor:
        """Of the judged images, from the head's ridge regression."""
        factors, shifts = weigher(self.evidence, self.votes)
        weights, targets = self.weights * factors, self.votes.sum(0) + shifts
        centre, level = (weights @ own / weights.sum() for own in (self.features, targets))
        weighted = (self.features - centre) * weights[:, None]
        gram = weighted.T @ (self.features - centre) + self.penalty * torch.eye(len(centre))
        return (self.judged_features - centre) @ torch.linalg.solve(gram, weighted.T @ targets) + level


def evidence_of(folds: Folds, fold: Fold, votes: Tensor) -> Tensor:
    """A standardised row for each kept image. A labelled one's answers are from fits that left it out."""
    is_known, lineage = torch.isin(fold.kept, fold.known), folds.lineage[fold.kept]
    says = torch.tensor(fold.panel.says)[:, None, None]
    logits = votes / says
    logits[:, is_known] = torch.stack([own.held_out for own in fold.panel.probes])
    each, pooled = logits.softmax(2), (says * logits).sum(0).softmax(1)
    doubt = torch.zeros(len(pooled))
    doubt[is_known] = 1 - pooled[is_known].gather(1, folds.labels[fold.known, None])[:, 0]
    unit = F.normalize(folds.networks[0].vectors[fold.kept, -folds.networks[0].widths[-1] :].float())
    is_kin = (lineage[:, :, None] == lineage[is_known, 0]).any(1)
    likeness = (unit @ unit[is_known].T).masked_fill(is_kin, 0).amax(1)
    disagreement = (each - pooled).abs().sum(2).mean(0)
    is_real = folds.rows[fold.kept] < folds.real_images
    found = torch.stack([is_known, is_real, doubt, likeness, disagreement, pooled.amax(1), *each.amax(2)], 1)
    return (found - found.mean(0)) / (found.std(0) + 1e-6)


def learn_image_weights(folds: Folds) -> tuple[Tensor, Tensor]:
    """The weight of each of the lesson's images, and the shift of its pooled logits."""
    centred = folds.embeddings - folds.embeddings.mean(0)
    features = centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -_DIRECTIONS:]
    trials = [Trial.of(folds, fold, features) for fold in folds.each]
    whole = Trial.of(folds, folds.whole, features)
    with seeded(0, "image weights"):
        weigher = ImageWeigher(whole.evidence.shape[1], len(whole.votes))
    if any(len(own.judged_labels) for own in trials):
        _fit(weigher, trials)
    with torch.no_grad():
        return weigher(whole.evidence, whole.votes)


@torch.enable_grad()
def _fit(weigher: ImageWeigher, trials: list[Trial]) -> None:
    """The scale is free and wrong labels are allowed for, so neither is made up for by the weights."""
    labels = torch.cat([own.judged_labels for own in trials])
    optimizer = torch.optim.Adam(weigher.parameters(), _LR)
    for _ in range(_STEPS):
        logits = torch.cat([own.logits(weigher) for own in trials])
        optimizer.zero_grad()
        LabelNoise.of(logits.detach(), labels).loss(logits, labels).backward()
        optimizer.step()
