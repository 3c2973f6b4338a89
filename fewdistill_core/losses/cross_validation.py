"""A student's answers on labelled images, from fits that saw neither their labels nor their pixels."""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fewdistill_core.bags import folds_of
from fewdistill_core.losses.closed_form import fit_to_answers
from fewdistill_core.losses.loss import Lesson
from fewdistill_core.networks.head import DepthHead
from fewdistill_core.sources import TrainingSet
from fewdistill_core.sources.probe import fit_probe
from fewdistill_core.sources.source import StoredVectors
from fewdistill_core.sources.weighing import weigh

_FOLDS, _FEWER_FOLDS, _MANY_IMAGES = 10, 5, 400


class HeldOut(NamedTuple):
    rows: Tensor  # positions in the training split
    logits: Tensor


@torch.no_grad()
def cross_validate(
    head: DepthHead, lesson: Lesson, training: TrainingSet, networks: Sequence[StoredVectors]
) -> HeldOut:
    """Repeat all that is fitted in closed form without each fold, and without the remixes made from it.

    `lesson` has the frozen student's embeddings, and `networks` are those that its sources stand on. Without
    any, the head is fitted to the labels. An image whose class lies wholly in its fold gets no answer.
    """
    assert lesson.student.embedding is not None and lesson.rows is not None
    assert training.rows is not None and training.lineage is not None
    head, classes = copy.deepcopy(head).cpu(), head.linear.out_features
    embeddings, lineage = lesson.student.embedding.cpu(), training.lineage[lesson.rows]
    places = torch.isin(lesson.rows, training.rows).nonzero()[:, 0]
    labels, groups = lesson.labels.cpu()[places], lineage[places, 0]
    folds = folds_of(labels, groups, _FOLDS if len(labels) < _MANY_IMAGES else _FEWER_FOLDS)
    logits = torch.full((len(places), classes), torch.nan)
    for inside in (folds == fold for fold in folds.unique()):
        if len(labels[~inside].unique()) < 2:
            continue
        known, own = places[~inside], embeddings[places[inside]]
        if networks:
            kept = ~torch.isin(lineage, groups[inside]).any(1)
            answers = _answers(networks, lesson.rows[known], labels[~inside], groups[~inside], classes)
            fit_to_answers(head, embeddings[kept], answers[lesson.rows[kept]], lesson.labels.cpu()[kept])
            found = head(own)
        else:
            found = fit_probe(embeddings[known], labels[~inside], classes, head.widths, groups[~inside]).probe(
                own
            )
        logits[inside] = found.where(torch.isin(labels[inside], labels[~inside])[:, None], torch.nan)
    answered = logits.isfinite().all(1)
    return HeldOut(lesson.rows[places][answered], logits[answered])


def _answers(
    networks: Sequence[StoredVectors], rows: Tensor, labels: Tensor, groups: Tensor, classes: int
) -> Tensor:
    """The sources' pooled logits for every image, had they known the labels of those rows alone."""
    fitted = [fit_probe(own.vectors[rows].float(), labels, classes, own.widths, groups) for own in networks]
    weights = weigh({str(number): own.held_out for number, own in enumerate(fitted)}, labels).weights.values()
    terms = zip(weights, fitted, networks, strict=True)
    return torch.stack([weight * fit.probe(own.vectors.float()) for weight, fit, own in terms]).sum(0)
