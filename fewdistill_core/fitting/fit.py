"""The one fit, from frozen networks' features to a student's head. Cross-validation repeats it fold by fold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fewdistill_core.batches import NO_LABEL, spread_over
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.folds import fit_to_calibrate, folds_of
from fewdistill_core.fitting.head import regress
from fewdistill_core.fitting.panel import Panel
from fewdistill_core.fitting.probe import FittedProbe
from fewdistill_core.networks.head import DepthHead

_ROUNDS = 4  # of correcting labels
_FOLDS, _FEWER_FOLDS, _MANY_IMAGES = 10, 5, 400


class Objective:
    """The part of a task that the fit uses."""

    def probe(
        self, features: Features, examples: Examples, beliefs: Tensor | None, depths: int | None
    ) -> FittedProbe:
        """Fitted to the targets or, if there are any, to the `beliefs` that `corrected` gave."""
        raise NotImplementedError

    def says(self, votes: Sequence[Tensor], targets: Tensor) -> tuple[list[float], float]:
        """The factors by which to add up several teachers' held-out answers, and the loss of that sum."""
        raise NotImplementedError

    def corrected(self, panel: Panel, examples: Examples) -> Tensor | None:
        """What to believe in place of the targets; None to let them stand."""
        return None

    def self_trained(
        self, answers: Tensor, panel: Panel, networks: Sequence[Features], examples: Examples
    ) -> Tensor:
        return answers

    def for_regression(self, answers: Tensor) -> Tensor:
        """Without what means nothing in them."""
        return answers


@dataclass(frozen=True)
class Recipe:
    corrects: bool = False  # labels that look wrong
    self_trains: bool = False  # on the unlabelled images, if there are enough


class Fit(NamedTuple):
    panel: Panel
    answers: Tensor | None = None  # for every image, which the head learnt; None where it is a probe itself
    head: DepthHead | None = None


class HeldOut(NamedTuple):
    rows: Tensor
    logits: Tensor


def fit(
    task: Objective,
    networks: Sequence[Features],
    examples: Examples,
    recipe: Recipe = Recipe(),
    student: Features | None = None,
    answers: Tensor | None = None,
) -> Fit:
    """Fit a probe to each network, correct the labels, self-train, and teach the `student`'s head the answers.

    Without `networks`, the student is its own teacher. Other teachers' `answers` take the probes' place.
    """
    teachers = [student] if student and not networks else networks
    counted = examples.is_counted
    panel = _panel(task, [features.at(counted) for features in teachers], examples[counted], recipe.corrects)
    if student is None:
        return Fit(panel)
    head = DepthHead(student.widths, examples.outputs)
    head.measure(student.vectors.float())
    self_trains = recipe.self_trains and is_worth_self_training(int(examples.in_pile.sum()), int(counted.sum()))
    if not (networks or self_trains or answers is not None):
        head.adopt(*panel.probes[0].scaled(panel.says[0], torch.zeros(())).probe.folded())
        return Fit(panel, None, head)
    answers = panel.answers(teachers) if answers is None else answers
    if self_trains:
        answers = task.self_trained(answers, panel, teachers, examples)
    regress(
        head.linear,
        head.standardised(student.vectors),
        task.for_regression(answers),
        examples.weights,
        head.penalty,
    )
    return Fit(panel, answers, head)


def is_worth_self_training(unlabelled: int, labelled: int) -> bool:
    """A small pile says less of where images gather than the labelled ones do."""
    return unlabelled >= labelled


def folds_in(examples: Examples) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows that each fold answers, and the rows that hold none of the pixels that it withholds.

    An image whose class lies wholly in its fold gets no answer.
    """
    rows = examples.is_counted.nonzero()[:, 0]
    classes, groups = examples.classes[rows], examples.groups[rows]
    sample = examples.classes != NO_LABEL
    sample[spread_over((~sample).nonzero()[:, 0])] = True
    for answered, withheld in folds_of(classes, groups, _FOLDS if len(rows) < _MANY_IMAGES else _FEWER_FOLDS):
        is_kept = sample & ~torch.isin(examples.lineage, groups[withheld]).any(1)
        known = examples.classes[is_kept & examples.is_counted]
        if len(known) > 1 and len(known.unique()) >= min(2, len(classes.unique())):
            yield rows[answered & torch.isin(classes, known)], is_kept.nonzero()[:, 0]


@torch.no_grad()
def cross_validated(
    task: Objective, networks: Sequence[Features], examples: Examples, recipe: Recipe, student: Features
) -> HeldOut | None:
    """The student's answers on labelled images, from fits that saw neither their labels nor their pixels."""
    rows, logits = [], []
    for answered, kept in folds_in(examples):
        head = fit(
            task, [features.at(kept) for features in networks], examples[kept], recipe, student.at(kept)
        ).head
        assert head
        rows.append(answered)
        logits.append(head(head.standardised(student.vectors[answered])))
    if not sum(map(len, rows)):
        return None
    ordered, order = torch.cat(rows).sort()
    return HeldOut(ordered, torch.cat(logits)[order])


def _panel(task: Objective, networks: Sequence[Features], examples: Examples, corrects: bool) -> Panel:
    """Probes and beliefs improve each other in turn. The depths are chosen in the first round and the last."""
    judges = fit_to_calibrate(examples.classes, examples.groups)

    def fitted(beliefs: Tensor | None, depths: Sequence[int | None]) -> Panel:
        probes = [
            task.probe(features, examples, beliefs, count)
            for features, count in zip(networks, depths, strict=True)
        ]
        targets = examples.targets if beliefs is None else beliefs
        return Panel(
            probes, task.says([probe.held_out[judges] for probe in probes], targets[judges])[0], beliefs
        )

    panel = fitted(None, unset := [None] * len(networks))
    for left in reversed(range(_ROUNDS if corrects else 0)):
        if (beliefs := task.corrected(panel, examples)) is None:
            break
        panel = fitted(beliefs, [probe.probe.depths for probe in panel.probes] if left else unset)
    return panel
