"""A linear probe on each of several frozen networks, their weights, and the labels that they correct."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.folds import fit_to_calibrate
from fewdistill_core.fitting.probe import FittedProbe

_ROUNDS = 4  # of correcting labels


@dataclass(frozen=True)
class Ensemble:
    """Linear probes whose logits are pooled by weight."""

    probes: list[FittedProbe]
    weights: list[float]  # of each one's logits, in their sum
    corrected_labels: Tensor | None  # (images, outputs), which they were fitted to; None where the labels stand

    @property
    def held_out(self) -> Tensor:
        """The out-of-fold logits of the labelled images."""
        return weighted_sum([fitted.held_out for fitted in self.probes], self.weights)

    def votes(self, networks: Sequence[Features]) -> list[Tensor]:
        """Each probe's logits."""
        pairs = zip(self.probes, networks, strict=True)
        return [fitted.probe(features.vectors.float()) for fitted, features in pairs]

    def inputs(self, networks: Sequence[Features]) -> Iterator[Tensor]:
        """What each probe reads."""
        for fitted, features in zip(self.probes, networks, strict=True):
            yield fitted.probe.standardised(features.vectors.float())

    def logits(self, networks: Sequence[Features]) -> Tensor:
        return weighted_sum(self.votes(networks), self.weights)


class Objective:
    """The part of a task that fits on vectors use."""

    def probe(
        self, features: Features, examples: Examples, corrected_labels: Tensor | None, depths: int | None
    ) -> FittedProbe:
        """A probe fitted to the targets or, if there are any, to the corrected labels."""
        raise NotImplementedError

    def says(self, votes: Sequence[Tensor], targets: Tensor) -> tuple[list[float], float]:
        """Fit the ensemble weights of those logits, and return them with their loss."""
        raise NotImplementedError

    def corrected(self, ensemble: Ensemble, examples: Examples) -> Tensor | None:
        """Corrected labels; None to let the targets stand."""
        return None

    def self_trained(
        self, logits: Tensor, ensemble: Ensemble, networks: Sequence[Features], examples: Examples
    ) -> Tensor:
        """Better pseudo-labels than the ensemble's `logits`, from where the unlabelled images gather."""
        return logits

    def for_regression(self, logits: Tensor) -> Tensor:
        """Pseudo-labels without what means nothing in them."""
        return logits


def weighted_sum(votes: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    return torch.stack([weight * vote for weight, vote in zip(weights, votes, strict=True)]).sum(0)


def weighed(
    task: Objective, probes: Sequence[FittedProbe], examples: Examples, corrected: Tensor | None
) -> Ensemble:
    """Those probes of the labelled `examples`, under the weights that suit their out-of-fold predictions."""
    if not (judges := fit_to_calibrate(examples.classes, examples.groups)).any():
        return Ensemble(list(probes), [1 / len(probes)] * len(probes), corrected)
    targets = examples.targets if corrected is None else corrected
    weights, _ = task.says([probe.held_out[judges] for probe in probes], targets[judges])
    return Ensemble(list(probes), weights, corrected)


def fit_ensemble(
    task: Objective,
    networks: Sequence[Features],
    examples: Examples,
    corrects_labels: bool = False,
    probes: Sequence[FittedProbe] = (),
) -> Ensemble:
    """Fit a probe to each network's labelled images, unless `probes` has them, and weigh those.

    Probes and corrected labels then improve each other in turn.
    """
    rows = examples.is_counted.nonzero()[:, 0]
    networks, examples = [features.at(rows) for features in networks], examples[rows]
    probes = probes or [task.probe(features, examples, None, None) for features in networks]
    ensemble = weighed(task, probes, examples, None)
    for left in reversed(range(_ROUNDS if corrects_labels else 0)):
        if (corrected := task.corrected(ensemble, examples)) is None:
            break
        # Which depths a probe reads is chosen again only in the last round.
        depths = [fitted.probe.depths if left else None for fitted in ensemble.probes]
        probes = [
            task.probe(own, examples, corrected, count) for own, count in zip(networks, depths, strict=True)
        ]
        ensemble = weighed(task, probes, examples, corrected)
    return ensemble
