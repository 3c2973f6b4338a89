"""Fits on vectors, with no image or network."""

import torch

from fewdistill_core.batches import NO_LABEL
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.examples import Examples

NO_PARENTS = torch.zeros(0, 2).long()


def features(vectors):
    return Features(vectors, [vectors.shape[1]])


def examples(labels, pile=0, parents=NO_PARENTS, groups=None):
    """The labelled images, then the pile, then a remix of each pair of `parents`."""
    groups = torch.arange(len(labels)) if groups is None else groups
    labelled = Examples.labelled(int(labels.max()) + 1, labels, labels, groups)
    return labelled.extended(torch.arange(len(labels)), pile, parents, NO_LABEL)
