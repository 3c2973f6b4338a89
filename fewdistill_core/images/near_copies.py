"""Which images are one picture, re-compressed, resized, flipped, turned or slightly cropped, or shot again.

A small difference alone proves nothing: two handwritten ones, or two parts under a fixed camera, differ less
than a photo and its JPEG. A copy is also far closer than the other images of its class usually are.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from fewdistill_core.batches import NO_LABEL, to_images
from fewdistill_core.images.alignment import Difference, difference
from fewdistill_core.images.neighbours import NEIGHBOURS, UPRIGHT_VIEWS, VIEWS, nearest, outline_in, outlines

_LEAST_LIKENESS = 0.7  # of outlines, to be worth aligning
_MOST_DIFFERENCE = 0.07
_ACROSS_LABELS = 0.015
_STRANGERS = 0.45  # photos of a class usually differ by more
_ROUNDING = 1e-5
_FELLOWS = 7  # by which the usual difference is measured
_SMALLEST_CLASS = 12  # a smaller one may be the copies of one or two pictures
_CROWD = 6
_BATCH = 256


def near_copies(thumbnails: np.ndarray, labels: np.ndarray, turned: bool = True) -> np.ndarray:
    """A number for each image, which its copies share. `labels` has NO_LABEL where there is none.

    Without `turned`, a copy must be upright.
    """
    if len(thumbnails) < 2:
        return np.arange(len(thumbnails))
    pictures = _Pictures(thumbnails, outlines(thumbnails), len(VIEWS) if turned else UPRIGHT_VIEWS)
    sizes = np.bincount(labels - NO_LABEL)[labels - NO_LABEL]
    kinds = np.where(sizes >= _SMALLEST_CLASS, labels, NO_LABEL)
    everything = np.arange(len(labels))
    pairs = pictures.copies_among(everything, kinds)
    sets = connected(len(labels), pairs)
    if np.bincount(sets).max() > NEIGHBOURS:  # such copies took up each other's places as neighbours
        further = pictures.copies_among(np.unique(sets, return_index=True)[1], kinds)
        pairs = np.concatenate([pairs, further])
        sets = connected(len(labels), pairs)
    for crowd in _crowds(sets, labels):
        pairs = pairs[sets[pairs[:, 0]] != sets[crowd[0]]]
        alone = _Pictures(thumbnails[crowd], pictures.outlines[crowd], pictures.views)
        closer = alone.copies_among(np.arange(len(crowd)), np.full(len(crowd), NO_LABEL))
        pairs = np.concatenate([pairs, crowd[closer]])
    first, second = labels[pairs.T]
    doubted = np.flatnonzero((first != second) & (first != NO_LABEL) & (second != NO_LABEL))
    # Two labels speak for two things that merely look alike.
    return connected(len(labels), np.delete(pairs, doubted[~pictures.are_all_but_equal(pairs[doubted])], 0))


def connected(count: int, pairs: np.ndarray) -> np.ndarray:
    """A number for each of `count` things, shared by those that (pairs, 2) join, directly or through others."""
    return connected_components(coo_array((np.ones(len(pairs)), pairs.T), (count, count)), directed=False)[1]


def _crowds(sets: np.ndarray, labels: np.ndarray) -> Iterable[np.ndarray]:
    """Sets under several labels are one scene, whose small changes are the very thing to learn."""
    for number in np.flatnonzero(np.bincount(sets) >= _CROWD):
        members = np.flatnonzero(sets == number)
        sizes = np.sort(np.bincount(labels[members][labels[members] != NO_LABEL]))
        if sizes[:-1].sum() >= 2:
            yield members


@dataclass(frozen=True)
class _Pictures:
    thumbnails: np.ndarray
    outlines: Tensor
    views: int  # how many of them a copy may be

    def copies_among(self, members: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        """(pairs, 2). `kinds` says whose usual difference each image is judged by; NO_LABEL is everyone's."""
        first, second, views, likeness = (
            column.numpy() for column in nearest(self.outlines[members], self.views)
        )
        order = np.argsort(-likeness, kind="stable")[: (likeness > _LEAST_LIKENESS).sum()]
        pairs = members[np.column_stack([first, second])[order]]
        once = np.unique(np.sort(pairs), axis=0, return_index=True)[1]
        if not len(once):
            return pairs
        differences = self._differences(pairs[once], views[order][once]).strict.numpy()
        is_close = differences < _MOST_DIFFERENCE
        pairs, differences = pairs[once][is_close], differences[is_close]
        if not len(pairs):
            return pairs
        suspects, places = np.unique(pairs, return_inverse=True)
        usual = self._usual_differences(suspects, kinds)[places.reshape(-1, 2)].min(1)
        # The more alike a class's images are anyway, the closer a copy has to be.
        return pairs[
            differences + _ROUNDING < np.maximum(_MOST_DIFFERENCE * (usual / _STRANGERS) ** 5, usual / 100)
        ]

    def are_all_but_equal(self, pairs: np.ndarray) -> np.ndarray:
        return (
            self._differences(pairs, self._likeliest_views(pairs, self.views)).strict.numpy() < _ACROSS_LABELS
        )

    def _likeliest_views(self, pairs: np.ndarray, views: int) -> np.ndarray:
        likeliest = []
        for part in torch.from_numpy(pairs).split(_BATCH):
            first, second = self.outlines[part[:, 0]], self.outlines[part[:, 1], 0]
            likeliest.append(
                torch.stack([(outline_in(first, view) * second).sum(1) for view in range(views)]).argmax(0)
            )
        return torch.cat(likeliest).numpy()

    def _usual_differences(self, images: np.ndarray, kinds: np.ndarray) -> np.ndarray:
        random, fellows = np.random.default_rng(0), np.empty((len(images), _FELLOWS), np.int64)
        for kind in np.unique(kinds[images]):
            pool, asking = np.flatnonzero((kinds == kind) | (kind == NO_LABEL)), kinds[images] == kind
            # Evenly spaced round the pool, so that none is the image itself.
            pool = random.permutation(pool)
            place = np.argsort(pool)[np.searchsorted(np.sort(pool), images[asking])]
            offsets = np.linspace(1, len(pool) - 1, _FELLOWS).round().astype(int)
            fellows[asking] = pool[(place[:, None] + offsets) % len(pool)]
        pairs = np.column_stack([images.repeat(_FELLOWS), fellows.ravel()])
        usual = np.median(
            self._differences(pairs, self._likeliest_views(pairs, UPRIGHT_VIEWS)).shapes.view(-1, _FELLOWS), 1
        )
        for kind in np.unique(kinds[images]):  # by chance, most of an image's fellows can be of its own burst
            is_of_kind = kinds[images] == kind
            usual[is_of_kind] = np.maximum(usual[is_of_kind], np.median(usual[is_of_kind]))
        return usual

    def _differences(self, pairs: np.ndarray, views: np.ndarray) -> Difference:
        differences = torch.empty(2, len(pairs))
        for start in range(0, len(pairs), _BATCH):
            part = slice(start, start + _BATCH)
            moving, fixed = (
                to_images(torch.tensor(self.thumbnails[rows])).contiguous() for rows in pairs[part].T
            )
            differences[:, part] = torch.stack(difference(fixed, moving, VIEWS[views[part]]))
        return Difference(*differences)
