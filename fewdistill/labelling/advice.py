"""What a fit to the labels so far says: which pictures to label next, its guesses, and how good it is."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from datamodules.entries import AT_RANDOM, PICKED
from fewdistill.labelling.journal import Label
from fewdistill_core.answers import Answers, Share
from fewdistill_core.curation.doubt import doubted_cells, doubts
from fewdistill_core.curation.picking import worth_labelling
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.ensemble import Ensemble, fit_ensemble
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.label_sets import joined, toggled
from fewdistill_core.tasks import ONE_LABEL, Task
from fewdistill_core.tasks.label_figures import mean_average_precision

QUEUED = 12
_COMPARED = 1200  # candidates, as every two of them are
_SUSPICIOUS = 3  # times as likely as the label, another class must be
_LEAST_SCORED = 5
_SURE = 0.6  # the confidences are low, as they are calibrated on hard pictures


@dataclass(frozen=True)
class Advice:
    """The queue of pictures to label, the guesses, and the estimated accuracy."""

    queue: list[int]  # the most useful first
    classes: list[str] = field(default_factory=list)
    probabilities: Tensor | None = None  # by picture; zeros where there is no guess
    accuracy: Share | None = None  # with several labels, the mean average precision
    scored: int = 0
    doubted: dict[int, str] = field(default_factory=dict)  # with the likelier label, the worst first
    is_several: bool = False
    has_picked: bool = False  # some labels are of picked pictures, and so do not score it

    def guess(self, row: int) -> tuple[str, float] | None:
        if self.probabilities is None or not (probabilities := self.probabilities[row]).any():
            return None
        if self.is_several:
            return joined(compress(self.classes, probabilities > 0.5)), self._sureness()[row].item()
        return self.classes[probabilities.argmax()], probabilities.max().item()

    def surest(self, name: str) -> list[int]:
        """The pictures whose guess is sure, and is or holds that class."""
        if self.probabilities is None or name not in self.classes:
            return []
        confidences = self.probabilities[:, self.classes.index(name)]
        confidences, rows = (confidences.minimum(self._sureness()) if self.is_several else confidences).sort(
            descending=True
        )
        return rows[confidences >= _SURE].tolist()

    def _sureness(self) -> Tensor:
        """Of each picture's least sure label."""
        assert self.probabilities is not None
        return self.probabilities.maximum(1 - self.probabilities).amin(1)


def advise(
    networks: Sequence[Features],
    labels: dict[int, Label],
    open_rows: Tensor,
    copies: Tensor,
    task: Task = ONE_LABEL,
    sample: Sequence[int] = (),
    held_out: Collection[int] = (),
) -> Advice:
    """Fit a model to the labels that a person gave. All rows must be of embedded pictures.

    `open_rows` have no label. Those in `sample` are never picked, and those `held_out` teach nothing.
    """
    # Choosing among the depths would take most of the time.
    networks = [Features(vectors, [vectors.shape[1]]) for vectors, _ in networks]
    fit = _Fit.to(labels, held_out, task, networks, copies)
    advice = fit.advice(labels, open_rows) if fit else Advice([])
    known = torch.tensor([row for row in labels if row not in held_out], dtype=torch.int64)
    open_rows = open_rows[~torch.isin(open_rows, torch.tensor(sample, dtype=torch.int64))]
    candidates = open_rows[~torch.isin(copies[open_rows], copies[known])]
    firsts = dict(zip(reversed(copies[candidates].tolist()), reversed(candidates.tolist()), strict=True))
    candidates = torch.tensor(list(firsts.values()), dtype=torch.int64) if firsts else open_rows
    order = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(len(labels)))
    if not len(candidates := candidates[order[:_COMPARED]]):
        return advice
    # Picks that heeded the pictures that came at random would leave a gap wherever one of those is held out.
    heeded = {row: label for row, label in labels.items() if label.offered != AT_RANDOM and row not in held_out}
    picker = _Fit.to(heeded, (), task, networks, copies)
    weights = (
        task.uncertainty(task.decide(picker.logits(candidates))) if picker else torch.ones(len(candidates))
    )
    vectors, labelled = (networks[-1].vectors[rows].float() for rows in (candidates, list(heeded)))
    return replace(advice, queue=candidates[worth_labelling(vectors, labelled, weights, QUEUED)].tolist())


@dataclass(frozen=True)
class _Fit:
    """An ensemble of probes, with the pictures that taught it."""

    task: Task
    networks: Sequence[Features]
    copies: Tensor
    taught: list[int]
    outputs: list[str]
    examples: Examples
    ensemble: Ensemble

    @classmethod
    def to(
        cls,
        labels: dict[int, Label],
        held_out: Collection[int],
        task: Task,
        networks: Sequence[Features],
        copies: Tensor,
    ) -> "_Fit | None":
        """Fit it to those labels, or return None while they hold fewer than two classes."""
        # Accepted guesses came from the other labels, and would give those away when they are held out.
        taught = [row for row, label in labels.items() if not label.is_guess and row not in held_out]
        written = [labels[row].name for row in taught]
        classes, numbers = np.unique(task.classes_of(written, written), return_inverse=True)
        if len(classes) < 2:
            return None
        outputs = task.outputs(classes.tolist(), written)
        targets = torch.tensor(task.targets(written, outputs))
        examples = Examples.labelled(len(outputs), targets, torch.tensor(numbers), copies[taught])
        ensemble = fit_ensemble(task, [features.at(torch.tensor(taught)) for features in networks], examples)
        return cls(task, networks, copies, taught, outputs, examples, ensemble)

    def logits(self, rows: Tensor) -> Tensor:
        return self.ensemble.logits([features.at(rows) for features in self.networks])

    def advice(self, labels: dict[int, Label], open_rows: Tensor) -> Advice:
        """Return its guesses, its accuracy and the labels that it doubts. The queue is still empty."""
        task, outputs, held_out = self.task, self.outputs, self.ensemble.held_out
        probabilities = torch.zeros(len(self.copies), len(outputs))
        probabilities[open_rows] = task.decide(self.logits(open_rows))
        targets, groups = self.examples.targets, self.examples.groups
        answers = Answers(
            held_out, self.examples.classes, groups, groups, task.hits(held_out, targets), targets
        )
        answers = answers[torch.tensor([labels[row].offered != PICKED for row in self.taught])]
        accuracy = None
        if len(answers) >= _LEAST_SCORED:
            accuracy = answers.accuracy if task.has_classes else mean_average_precision(answers)
        untaught = labels.keys() - set(self.taught)
        others = [row for row in untaught if not task.has_classes or labels[row].name in outputs]
        logits = torch.cat([held_out, self.logits(torch.tensor(others, dtype=torch.int64))])
        names = {row: labels[row].name for row in self.taught + others}
        doubted = _doubted(task, names, logits, outputs, self.copies)
        is_several, has_picked = not task.has_classes, len(answers) < len(self.taught)
        return Advice([], outputs, probabilities, accuracy, len(answers), doubted, is_several, has_picked)


def _doubted(
    task: Task, names: dict[int, str], logits: Tensor, outputs: list[str], copies: Tensor
) -> dict[int, str]:
    """The likelier label of each picture whose own looks wrong by logits that never saw it, the worst first."""
    rows, targets = list(names), torch.tensor(task.targets(list(names.values()), outputs))
    if task.has_classes:
        doubt, guesses, _ = doubts(logits, targets, copies[rows], _SUSPICIOUS)
        likelier = [outputs[guess] for guess in guesses]
    else:
        doubt = (cells := doubted_cells(logits, targets, copies[rows], _SUSPICIOUS)).amax(1)
        likelier = [
            toggled(names[row], compress(outputs, own)) for row, own in zip(rows, cells.tolist(), strict=True)
        ]
    worst = doubt.argsort(descending=True)[: int(doubt.count_nonzero())].tolist()
    return {rows[at]: likelier[at] for at in worst}
