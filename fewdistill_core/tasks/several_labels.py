"""Each image has any number of labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fewdistill_core.answers import Answers
from fewdistill_core.batches import NO_LABEL
from fewdistill_core.errors import require
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.binary import (
    binary_ensemble_weights,
    binary_probe,
    known_losses,
    platt,
    thresholds_of,
)
from fewdistill_core.fitting.ensemble import Ensemble
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.probe import FittedProbe
from fewdistill_core.fitting.self_training import joined_directions, self_trained_labels, spread_as
from fewdistill_core.label_sets import NONE, present_in, unknown_in
from fewdistill_core.tasks import label_figures
from fewdistill_core.tasks.judging import stored_splits
from fewdistill_core.tasks.task import Task
from fewdistill_core.verdict import Reason, Verdict

_USUAL_THRESHOLD = 0.3  # without held-out images: half of the F1 that one example of each label gives


class SeveralLabels(Task):
    """Targets are rows of 1, 0 and NO_LABEL. An image's class is its rarest label, so that splits and folds
    share each rare label out.
    """

    decision, unknown, figure = "several", NO_LABEL, "mean_average_precision"
    right, can_cascade = "right in every label", True

    def classes_of(self, labels: Sequence[str], trained: Sequence[str]) -> list[str]:
        counts = Counter(name for cell in trained for name in present_in(cell))

        def rarest(cell: str) -> str:
            return min(counts.keys() & present_in(cell), key=lambda name: (counts[name], name), default=NONE)

        return list(map(rarest, labels))

    def class_among(self, label: str, classes: Sequence[str]) -> str:
        return label if label in classes else classes[0]

    def agrees(self, answer: str, label: str, classes: Sequence[str]) -> bool:
        mistaken = set(present_in(answer)) ^ set(present_in(label))
        return not mistaken.intersection(classes).difference(unknown_in(label))

    def outputs(self, classes: Sequence[str], labels: Sequence[str]) -> list[str]:
        names = sorted({name for cell in labels for name in present_in(cell)})
        require(names, "No training image has a label, so there is nothing to learn.")
        return names

    def targets(self, labels: Sequence[str], outputs: Sequence[str]) -> np.ndarray:
        targets, columns = (
            np.zeros((len(labels), len(outputs)), np.int64),
            {name: at for at, name in enumerate(outputs)},
        )
        for row, cell in enumerate(labels):
            for names, value in ((unknown_in(cell), NO_LABEL), (present_in(cell), 1)):
                targets[row, [columns[name] for name in names if name in columns]] = value
        return targets

    def memberships(self, targets: Tensor, outputs: int) -> Tensor:
        return targets

    def probe(
        self, features: Features, examples: Examples, corrected_labels: Tensor | None, depths: int | None
    ) -> FittedProbe:
        return binary_probe(features, examples, depths)

    def says(self, votes: Sequence[Tensor], targets: Tensor) -> tuple[list[float], float]:
        return binary_ensemble_weights(votes, targets)

    def self_trained(
        self, answers: Tensor, ensemble: Ensemble, networks: Sequence[Features], examples: Examples
    ) -> Tensor:
        known, unlabelled = examples.is_counted.nonzero()[:, 0], examples.is_unlabelled.nonzero()[:, 0]
        directions = joined_directions(ensemble.inputs(networks), examples.outputs)
        return self_trained_labels(answers, directions, known, examples.targets[known], unlabelled)

    def for_regression(self, answers: Tensor) -> Tensor:
        """How far beyond doubt a label is absent should not steer the head."""
        return spread_as(answers.sigmoid(), answers)

    def losses(self, logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return known_losses(logits.float(), targets).sum(1), (targets >= 0).float().mean(1)

    def soft_losses(self, logits: Tensor, answers: Tensor, temperature: float) -> Tensor:
        """T² times each label's divergence."""
        ours, theirs = (scores.float() / temperature for scores in (logits, answers))
        wanted = theirs.sigmoid()
        return (known_losses(ours, wanted) - known_losses(theirs, wanted)).sum(1) * temperature**2

    def calibration(self, held_out: Answers) -> dict[str, Any]:
        count = held_out.logits.shape[1]
        if not len(held_out):
            usual = [_USUAL_THRESHOLD] * count
            return {"temperature": [1.0] * count, "offsets": [0.0] * count, "thresholds": usual}
        slopes, offsets = platt(held_out.logits, held_out.targets)
        thresholds = thresholds_of((slopes * held_out.logits + offsets).sigmoid(), held_out.targets)
        return {
            "temperature": (1 / slopes).tolist(),
            "offsets": offsets.tolist(),
            "thresholds": thresholds.tolist(),
        }

    def thresholds(self, held_out: Answers) -> dict[str, Any]:
        return {"thresholds": thresholds_of(held_out.logits.sigmoid(), held_out.targets).tolist()}

    def lead(self, ours: Answers, theirs: Answers) -> list[float] | None:
        compared = label_figures.compared(ours, theirs.logits)
        return [compared["gain"], *compared["gain_interval"]] if compared else None

    def decide(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def uncertainty(self, outputs: Tensor) -> Tensor:
        return (1 - (2 * outputs - 1).abs()).mean(1)

    def hits(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Every known label is right."""
        return ((targets < 0) | ((logits > 0) == (targets == 1))).all(1)

    def as_shipped(self, answers: Answers, student: Mapping[str, Any]) -> Answers:
        margins = answers.logits - torch.tensor(student["thresholds"]).logit()
        return replace(answers, hits=self.hits(margins, answers.targets))

    def metrics(self, answers: Answers, split: str) -> dict[str, float]:
        overall = (
            label_figures.average_precisions(answers).nanmean() if len(answers) else torch.tensor(torch.nan)
        )
        return answers.metrics(split) | ({} if overall.isnan() else {f"{split}_{self.figure}": overall.item()})

    def figures(self, answers: Answers, student: Mapping[str, Any]) -> dict[str, Any]:
        return label_figures.figures_of(answers, student["classes"], student["thresholds"])

    def in_brief(self, figures: Mapping[str, Any], title: str) -> list[str]:
        return self.in_words(figures, title)[:1]

    def in_words(self, figures: Mapping[str, Any], title: str) -> list[str]:
        return label_figures.in_words(figures, title)

    def verdict(
        self, saved: Mapping[str, Tensor], outputs: Sequence[str], shortcuts: Sequence[Reason]
    ) -> Verdict:
        return Verdict.of([*label_figures.reasons_from(stored_splits(saved), outputs), *shortcuts])
