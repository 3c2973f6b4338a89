"""A probe on each of several frozen networks, fitted together so that they can correct wrong labels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.sources.calibration import calibrating_factors
from fewdistill_core.sources.label_noise import LabelNoise, can_be_judged
from fewdistill_core.sources.probe import FittedProbe, fit_probe
from fewdistill_core.sources.source import StoredVectors

_ROUNDS = 4


@dataclass(frozen=True)
class Panel:
    probes: list[FittedProbe]
    says: list[float]  # of each one's logits, in their sum
    beliefs: Tensor | None  # (images, classes), which they were fitted to; None where the labels stand

    @classmethod
    def fit(
        cls,
        networks: Sequence[StoredVectors],
        rows: Tensor,
        labels: Tensor,
        groups: Tensor,
        classes: int,
        corrects: bool,
    ) -> "Panel":
        """To the labels of those rows. With `corrects`, probes and beliefs then improve each other in turn."""
        vectors = [own.vectors[rows].float() for own in networks]

        def fitted(beliefs: Tensor | None, depths: Sequence[int | None]) -> Panel:
            targets = labels if beliefs is None else beliefs
            probes = [
                fit_probe(own, targets, classes, network.widths, groups, only_depths=deepest)
                for own, network, deepest in zip(vectors, networks, depths, strict=True)
            ]
            return cls(probes, calibrating_factors([own.held_out for own in probes], targets)[0], beliefs)

        unset = [None] * len(networks)
        panel = fitted(None, unset)
        judged = can_be_judged(panel.held_out, labels, groups)
        for left in reversed(range(_ROUNDS if corrects else 0)):
            evidence = panel.held_out[judged], labels[judged]
            noise = LabelNoise.of(*evidence)
            if panel.beliefs is None and not noise.is_real:
                break
            beliefs = F.one_hot(labels, classes).float()
            beliefs[judged] = noise.beliefs(*evidence)
            panel = fitted(beliefs, [own.probe.depths for own in panel.probes] if left else unset)
        return panel

    @property
    def held_out(self) -> Tensor:
        return torch.stack([say * own.held_out for say, own in zip(self.says, self.probes, strict=True)]).sum(0)

    def votes(self, networks: Sequence[StoredVectors], rows: Tensor) -> Tensor:
        """(networks, rows, classes): each one's logits times its say, so that their sum is the answer."""
        terms = zip(self.says, self.probes, networks, strict=True)
        return torch.stack([say * fit.probe(own.vectors[rows].float()) for say, fit, own in terms])
