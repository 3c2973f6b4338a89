"""Fits on vectors, with no image or network."""

import torch
import torch.nn.functional as F

from fewdistill_core.batches import NO_LABEL
from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.examples import Examples

NO_PARENTS = torch.zeros(0, 2).long()


def features(vectors):
    return Features(vectors, [vectors.shape[1]])


def examples(labels, pile=0, parents=NO_PARENTS, groups=None):
    """The labelled images, then the pile, then a remix of each pair of `parents`."""
    groups = torch.arange(len(labels)) if groups is None else groups
    lineage = torch.cat([groups[:, None].repeat(1, 2), torch.full((pile, 2), -1), groups[parents]])
    classes, rows = F.pad(labels, (0, pile + len(parents)), value=NO_LABEL), torch.arange(len(lineage))
    in_pile = (rows >= len(labels)) & (rows < len(labels) + pile)
    return Examples(int(labels.max()) + 1, classes, classes, lineage, rows < len(labels), in_pile)
