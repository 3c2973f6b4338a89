"""A student's answers on labelled images, from fits that saw neither their labels nor their pixels."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from fewdistill_core.batches import NO_LABEL
from fewdistill_core.fitting.folds import folds_of
from fewdistill_core.losses.closed_form import fit_to_answers, usual_weights
from fewdistill_core.losses.loss import Lesson
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.sources import TrainingSet
from fewdistill_core.sources.label_noise import as_probabilities
from fewdistill_core.sources.panel import Panel
from fewdistill_core.sources.self_training import is_worth_self_training, joined_directions, self_trained
from fewdistill_core.sources.source import StoredVectors

_FOLDS, _FEWER_FOLDS, _MANY_IMAGES = 10, 5, 400


class HeldOut(NamedTuple):
    rows: Tensor  # positions in the training split
    logits: Tensor


class Fold(NamedTuple):
    judged: Tensor  # the labelled images that it holds out, if their class has others
    known: Tensor  # the other labelled images
    kept: Tensor  # every image that has none of the held-out pixels
    panel: Panel  # fitted to the known labels


class Folds:
    """A lesson's labelled images, dealt out. Every tensor here is by, or holds, places in the lesson.

    `lesson` has the frozen student's embeddings, and `networks` are those that its sources stand on. Without
    any, the student is its own: its probe gives the answers.
    """

    def __init__(
        self,
        head: DepthHead,
        lesson: Lesson,
        training: TrainingSet,
        networks: Sequence[StoredVectors],
        self_trains: bool = False,
    ) -> None:
        assert lesson.student.embedding is not None and lesson.rows is not None
        assert training.rows is not None and training.lineage is not None
        self.head, self.rows, self.labels = copy.deepcopy(head).cpu(), lesson.rows, lesson.labels.cpu()
        self.embeddings, self.lineage = lesson.student.embedding.cpu(), training.lineage[lesson.rows]
        self.places, self.corrects = torch.isin(lesson.rows, training.rows).nonzero()[:, 0], training.corrects
        self.has_sources, self.real_images = bool(networks), len(training.lineage) - training.remixes
        self.networks = [own._replace(vectors=own.vectors[lesson.rows]) for own in networks] or [
            StoredVectors("student", self.embeddings, head.widths)
        ]
        self.in_pile = (self.labels == NO_LABEL) & (self.rows < self.real_images)
        self.self_trains = self_trains and is_worth_self_training(int(self.in_pile.sum()), len(self.places))
        labels, groups = self.labels[self.places], self.lineage[self.places, 0]
        dealt = folds_of(labels, groups, _FOLDS if len(labels) < _MANY_IMAGES else _FEWER_FOLDS)
        self.each = [self.without(*fold) for fold in dealt if len(labels[~fold.withheld].unique()) > 1]

    def without(self, answered: Tensor, withheld: Tensor) -> Fold:
        """Both are masks of the labelled images."""
        known, asked, held_out = self.places[~withheld], self.places[answered], self.places[withheld]
        labels, classes = self.labels[known], self.head.linear.out_features
        return Fold(
            asked[torch.isin(self.labels[asked], labels)],
            known,
            (~torch.isin(self.lineage, self.lineage[held_out, 0]).any(1)).nonzero()[:, 0],
            Panel.fit(self.networks, known, labels, self.lineage[known, 0], classes, self.corrects),
        )

    @cached_property
    def whole(self) -> Fold:
        """With nothing held out."""
        return self.without(*torch.zeros(2, len(self.places), dtype=torch.bool))

    def answers(self, fold: Fold) -> Tensor:
        """Its panel's, for its kept images."""
        return fold.panel.votes(self.networks, fold.kept).sum(0)

    def improved(self, fold: Fold, answers: Tensor) -> Tensor:
        """The sources' `answers` for its kept images, after self-training if there is any."""
        if not self.self_trains:
            return answers
        panel, classes = fold.panel, answers.shape[1]
        embeddings = [
            fitted.probe.standardised(own.vectors[fold.kept].float())
            for fitted, own in zip(panel.probes, self.networks, strict=True)
        ]
        return self_trained(
            answers,
            joined_directions(embeddings, classes),
            torch.searchsorted(fold.kept, fold.known),
            as_probabilities(self.labels[fold.known], panel.beliefs, classes),
            self.in_pile[fold.kept].nonzero()[:, 0],
        )

    def shifts(self, answers: Tensor | None) -> Tensor:
        """What self-training on every label adds to the sources' `answers`; without any, the whole answer."""
        if answers is None:
            return self.improved(self.whole, self.answers(self.whole))
        return self.improved(self.whole, answers.cpu()) - answers.cpu()

    @torch.no_grad()
    def held_out(self) -> HeldOut:
        """An image whose class lies wholly in its fold gets no answer."""
        logits = torch.full((len(self.rows), self.head.linear.out_features), torch.nan)
        for fold in self.each:
            judged, _, kept, panel = fold
            if self.has_sources or self.self_trains:
                answers = self.improved(fold, self.answers(fold))
                fit_to_answers(self.head, self.embeddings[kept], answers, usual_weights(self.labels[kept]))
                logits[judged] = self.head(self.embeddings[judged])
            else:
                logits[judged] = panel.votes(self.networks, judged).sum(0)
        answered = logits.isfinite().all(1)
        return HeldOut(self.rows[answered], logits[answered])
