"""A meta-network that weighs each image, and each frozen network's answer for it.

It reads held-out evidence, and learns through the head's closed form: the head is fitted without a fold, under
its weights, and judged on that fold's labels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewdistill_core.batches import NO_LABEL
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.fit import Objective, Recipe, fit, folds_in
from fewdistill_core.fitting.label_noise import LabelNoise
from fewdistill_core.fitting.panel import Panel, pooled
from fewdistill_core.fitting.ridge import regression
from fewdistill_core.seeding import seeded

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

    def logits(self, weigher: ImageWeigher) -> Tensor:
        """Of the judged images, from the head's ridge regression."""
        factors, shifts = weigher(self.evidence, self.votes)
        slopes, intercept = regression(
            self.features, self.votes.sum(0) + shifts, self.weights * factors, self.penalty
        )
        return self.judged_features @ slopes + intercept


def evidence_of(panel: Panel, networks: Sequence[Features], examples: Examples) -> Tensor:
    """A standardised row for each image. A labelled one's answers are from fits that left it out."""
    is_known, logits = examples.is_counted, torch.stack(panel.votes(networks))
    logits[:, is_known] = torch.stack([probe.held_out for probe in panel.probes])
    each, joint = logits.softmax(2), pooled(list(logits), panel.says).softmax(1)
    doubt = torch.zeros(len(joint))
    doubt[is_known] = 1 - joint[is_known].gather(1, examples.classes[is_known, None])[:, 0]
    unit = F.normalize(networks[0].vectors[:, -networks[0].widths[-1] :].float())
    is_kin = (examples.lineage[:, :, None] == examples.groups[is_known]).any(1)
    likeness = (unit @ unit[is_known].T).masked_fill(is_kin, 0).amax(1)
    disagreement = (each - joint).abs().sum(2).mean(0)
    is_real = examples.in_pile | (examples.classes != NO_LABEL)
    signs = torch.stack([is_known, is_real, doubt, likeness, disagreement, joint.amax(1), *each.amax(2)], 1)
    return (signs - signs.mean(0)) / (signs.std(0) + 1e-6)


def learn_image_weights(
    task: Objective,
    networks: Sequence[Features],
    examples: Examples,
    recipe: Recipe,
    standardised: Tensor,
    penalty: float,
) -> tuple[Tensor, Tensor]:
    """The weight of each image, and the shift of its pooled logits, for a head with that input and penalty."""
    centred = standardised - standardised.mean(0)
    features = centred @ torch.linalg.eigh(centred.T @ centred)[1][:, -_DIRECTIONS:]

    def trial(judged: Tensor, kept: Tensor) -> Trial:
        teachers, known = [network.at(kept) for network in networks], examples[kept]
        panel = fit(task, teachers, known, recipe).panel
        votes = torch.stack(panel.votes(teachers)) * torch.tensor(panel.says)[:, None, None]
        evidence, votes = evidence_of(panel, teachers, known), votes - votes.mean(2, keepdim=True)
        return Trial(
            evidence, votes, known.weights, features[kept], features[judged], examples.classes[judged], penalty
        )

    trials = [trial(*fold) for fold in folds_in(examples)]
    whole = trial(torch.arange(0), torch.arange(len(examples)))
    with seeded(0, "image weights"):
        weigher = ImageWeigher(whole.evidence.shape[1], len(whole.votes))
    if any(len(fold.judged_labels) for fold in trials):
        _fit(weigher, trials)
    with torch.no_grad():
        return weigher(whole.evidence, whole.votes)


@torch.enable_grad()
def _fit(weigher: ImageWeigher, trials: list[Trial]) -> None:
    """The scale is free and wrong labels are allowed for, so neither is made up for by the weights."""
    labels = torch.cat([fold.judged_labels for fold in trials])
    optimizer = torch.optim.Adam(weigher.parameters(), _LR)
    for _ in range(_STEPS):
        logits = torch.cat([fold.logits(weigher) for fold in trials])
        optimizer.zero_grad()
        LabelNoise.of(logits.detach(), labels).loss(logits, labels).backward()
        optimizer.step()
