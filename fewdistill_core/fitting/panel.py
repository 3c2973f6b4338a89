"""A probe on each of several frozen networks, whose answers are pooled."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.probe import FittedProbe


@dataclass(frozen=True)
class Panel:
    probes: list[FittedProbe]
    says: list[float]  # of each one's logits, in their sum
    beliefs: Tensor | None  # (images, outputs), which they were fitted to; None where the labels stand

    @property
    def held_out(self) -> Tensor:
        return pooled([fitted.held_out for fitted in self.probes], self.says)

    def votes(self, networks: Sequence[Features]) -> list[Tensor]:
        return [
            fitted.probe(features.vectors.float())
            for fitted, features in zip(self.probes, networks, strict=True)
        ]

    def inputs(self, networks: Sequence[Features]) -> Iterator[Tensor]:
        """What each probe reads."""
        for fitted, features in zip(self.probes, networks, strict=True):
            yield fitted.probe.standardised(features.vectors.float())

    def answers(self, networks: Sequence[Features]) -> Tensor:
        return pooled(self.votes(networks), self.says)


def pooled(votes: Sequence[Tensor], says: Sequence[float]) -> Tensor:
    return torch.stack([say * vote for say, vote in zip(says, votes, strict=True)]).sum(0)
