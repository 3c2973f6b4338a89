"""What a fit to the labels so far says: which pictures to label next, its guesses, and how good it is."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill.labelling.label_file import Label
from fewdistill_core.answers import Answers, Share
from fewdistill_core.curation.doubt import doubts
from fewdistill_core.curation.picking import unsureness, worth_labelling
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.fit import fit
from fewdistill_core.fitting.folds import can_be_answered
from fewdistill_core.tasks import ONE_LABEL

QUEUED = 12
_COMPARED = 1200  # candidates, as every two of them are
_MOST_GUESSES = 200  # accepted ones in a fit: they add little, and would slow it
_SUSPICIOUS = 3  # times as likely as the label, another class must be
_LEAST_SCORED = 5


@dataclass(frozen=True)
class Advice:
    queue: list[int]  # the most useful first
    classes: list[str] = field(default_factory=list)
    probabilities: Tensor | None = None  # by picture; zeros where there is no guess
    accuracy: Share | None = None
    scored: int = 0
    doubted: dict[int, str] = field(default_factory=dict)  # with the likelier class, the worst first

    def guess(self, row: int) -> tuple[str, float] | None:
        if self.probabilities is None or not self.probabilities[row].any():
            return None
        confidence, number = self.probabilities[row].max(0)
        return self.classes[number], confidence.item()


def advise(networks: Sequence[Features], labels: dict[int, Label], open_rows: Tensor, copies: Tensor) -> Advice:
    """`labels` and `open_rows`, which could be offered, are of embedded pictures."""
    # Choosing among the depths would take most of the time.
    networks = [Features(vectors, [vectors.shape[1]]) for vectors, _ in networks]
    advice = _fitted(networks, labels, open_rows, copies)
    known = torch.tensor(list(labels), dtype=torch.int64)
    candidates = open_rows[~torch.isin(copies[open_rows], copies[known])]
    firsts = dict(zip(reversed(copies[candidates].tolist()), reversed(candidates.tolist()), strict=True))
    candidates = torch.tensor(list(firsts.values()), dtype=torch.int64) if firsts else open_rows
    order = torch.randperm(len(candidates), generator=torch.Generator().manual_seed(len(labels)))
    if not len(candidates := candidates[order[:_COMPARED]]):
        return advice
    weights = (
        torch.ones(len(candidates))
        if advice.probabilities is None
        else unsureness(advice.probabilities[candidates])
    )
    vectors, labelled = (networks[0].vectors[rows].float() for rows in (candidates, known))
    return replace(advice, queue=candidates[worth_labelling(vectors, labelled, weights, QUEUED)].tolist())


def _fitted(
    networks: Sequence[Features], labels: dict[int, Label], open_rows: Tensor, copies: Tensor
) -> Advice:
    guessed = [row for row, label in labels.items() if label.is_guess]
    rows = [row for row, label in labels.items() if not label.is_guess] + guessed[
        :: len(guessed) // _MOST_GUESSES + 1
    ]
    classes = sorted({labels[row].name for row in rows})
    if len(classes) < 2:
        return Advice([])
    numbers = torch.tensor([classes.index(labels[row].name) for row in rows])
    known, groups = torch.tensor(rows), copies[rows]
    examples = Examples.labelled(len(classes), numbers, numbers, groups)
    panel = fit(ONE_LABEL, [features.at(known) for features in networks], examples).panel
    probabilities = torch.zeros(len(copies), len(classes))
    probabilities[open_rows] = F.softmax(panel.answers([features.at(open_rows) for features in networks]), 1)
    can_score = can_be_answered(numbers, groups) & torch.tensor([not labels[row].is_guess for row in rows])
    answers = Answers(panel.held_out, numbers, groups, groups, panel.held_out.argmax(1) == numbers)[can_score]
    doubt, guesses, _ = doubts(panel.held_out, numbers, groups, _SUSPICIOUS)
    worst = doubt.argsort(descending=True)[: int(doubt.count_nonzero())].tolist()
    accuracy = answers.accuracy if len(answers) >= _LEAST_SCORED and len(answers.labels.unique()) > 1 else None
    return Advice(
        [], classes, probabilities, accuracy, len(answers), {rows[at]: classes[guesses[at]] for at in worst}
    )
