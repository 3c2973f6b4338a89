"""Fitting a student's head, and the losses' own linear maps, without a step of training."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from fewdistill_core.batches import NO_LABEL
from fewdistill_core.losses.loss import Lesson, Loss
from fewdistill_core.networks import Outputs
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.sources import Targets
from fewdistill_core.sources.calibration import class_balance
from fewdistill_core.sources.probe import fit_probe

_LABELLED_WEIGHT = 3.0  # of a labelled image, against a remix


@torch.no_grad()
def fit_head(head: DepthHead, lesson: Lesson, losses: Sequence[Loss] = ()) -> Lesson:
    """To the sources' answers or, without any, to the labels. It returns the lesson as the head now reads it.

    With `losses`, it is the start of training: the head measures its input, and they fit themselves too.
    """
    assert lesson.student.embedding is not None
    features, is_labelled = lesson.student.embedding * head.std + head.mean, lesson.labels != NO_LABEL
    if losses:
        head.measure(features)
    standardised, weights = head.standardised(features), _weights(lesson.labels)
    if (logits := lesson.pooled_logits()) is not None:
        fit_to_answers(head, standardised, logits, lesson.labels)
    elif losses:
        labelled, labels = features[is_labelled].cpu(), lesson.labels[is_labelled].cpu()
        probe = fit_probe(labelled, labels, head.linear.out_features, head.widths).probe
        head.adopt(*probe.folded())
    head.fit_plain(standardised)
    for loss in losses:
        loss.start(lesson, lambda linear, targets: head.regress(linear, standardised, targets, weights))
    return replace(lesson, student=replace(lesson.student, embedding=standardised))


def fit_to_answers(head: DepthHead, standardised: Tensor, logits: Tensor, labels: Tensor) -> None:
    head.regress(head.linear, standardised, logits - logits.mean(1, keepdim=True), _weights(labels))


def _weights(labels: Tensor) -> Tensor:
    weights, is_labelled = torch.ones(len(labels)), labels.cpu() != NO_LABEL
    weights[is_labelled] = _LABELLED_WEIGHT * class_balance(labels.cpu()[is_labelled]).float()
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
