"""Fitting a student's head, and the losses' own linear maps, without a step of training."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from fewdistill_core.batches import NO_LABEL
from fewdistill_core.losses.judgement import Judgement
from fewdistill_core.losses.loss import Lesson, Loss
from fewdistill_core.networks import Outputs
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.sources import Targets, TrainingSet
from fewdistill_core.sources.calibration import class_balance
from fewdistill_core.sources.panel import Panel
from fewdistill_core.sources.self_training import LABELLED_WEIGHT
from fewdistill_core.sources.source import StoredVectors


@torch.no_grad()
def standardised_anew(head: DepthHead, lesson: Lesson) -> Lesson:
    """The head measures its input. The lesson comes back as the head then reads it."""
    assert lesson.student.embedding is not None
    head.measure(features := lesson.student.embedding * head.std + head.mean)
    return replace(lesson, student=replace(lesson.student, embedding=head.standardised(features)))


@torch.no_grad()
def fit_head(head: DepthHead, lesson: Lesson, losses: Sequence[Loss] = ()) -> None:
    """To the sources' answers, if there are any. `losses` fit their own linear maps too."""
    standardised, factors = lesson.student.embedding, lesson.judgement.weights
    assert standardised is not None
    weights = usual_weights(lesson.labels) * (1 if factors is None else factors.cpu())
    if (logits := lesson.pooled_logits()) is not None:
        fit_to_answers(head, standardised, logits, weights)
    head.fit_plain(standardised)
    for loss in losses:
        loss.start(lesson, lambda linear, targets: head.regress(linear, standardised, targets, weights))


@torch.no_grad()
def fit_to_labels(head: DepthHead, lesson: Lesson, training: TrainingSet | None) -> Judgement:
    """For a student with no source to learn from. Its own probe then judges the labels."""
    assert lesson.student.embedding is not None
    features = StoredVectors("student", (lesson.student.embedding * head.std + head.mean).cpu(), head.widths)
    labels, rows = lesson.labels.cpu(), lesson.rows
    places = groups = (labels != NO_LABEL).nonzero()[:, 0]
    if training and training.lineage is not None and rows is not None:
        groups = training.lineage[rows[places], 0]
    corrects = bool(training and training.corrects)
    panel = Panel.fit([features], places, labels[places], groups, head.linear.out_features, corrects)
    head.adopt(*panel.probes[0].probe.folded())
    return Judgement.of_labels(panel.beliefs, None if rows is None else rows[places])


def fit_to_answers(head: DepthHead, standardised: Tensor, logits: Tensor, weights: Tensor) -> None:
    head.regress(head.linear, standardised, logits - logits.mean(1, keepdim=True), weights)


def usual_weights(labels: Tensor) -> Tensor:
    weights, is_labelled = torch.ones(len(labels)), labels.cpu() != NO_LABEL
    weights[is_labelled] = LABELLED_WEIGHT * class_balance(labels.cpu()[is_labelled]).float()
    return weights


def joined(lessons: Iterable[Lesson]) -> Lesson:
    """As one batch, without the maps."""
    parts = [
        replace(
            own,
            student=replace(own.student, maps=[]),
            targets={n: replace(t, maps=[]) for n, t in own.targets.items()},
        )
        for own in lessons
    ]

    def stacked(tensors: Iterable[Tensor | None]) -> Tensor | None:
        present = [tensor.float() for tensor in tensors if tensor is not None]
        return torch.cat(present) if present else None

    first = parts[0]
    targets = {
        name: Targets(
            stacked(own.targets[name].logits for own in parts),
            stacked(own.targets[name].embedding for own in parts),
        )
        for name in first.targets
    }
    student = Outputs(first.student.logits, [], stacked(own.student.embedding for own in parts))
    labels = torch.cat([own.labels for own in parts])
    rows = None if first.rows is None else torch.cat([cast(Tensor, own.rows) for own in parts])
    return replace(first, labels=labels, student=student, targets=targets, rows=rows)
