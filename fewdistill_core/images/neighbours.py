"""For each thumbnail, the few others that could be the same picture, without comparing every pair."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.batches import to_images
from fewdistill_core.images.alignment import blurred, warped

NEIGHBOURS = 4
_SIDE = 8  # of an outline
_CHUNK = 1024
_SEARCHED_WHOLE = 4096  # more images are divided into cells
_PER_CELL = 256
_CELLS_TRIED = 3
_CROPS = [(1, 0, 0), (0.85, 0, 0), *((0.85, x, y) for x in (-0.11, 0.11) for y in (-0.11, 0.11))]
_UPRIGHT = torch.tensor(
    [[[way * side, 0, x], [0, side, y], [0, 0, 1]] for side, x, y in _CROPS for way in (1, -1)]
)
_TURN = torch.tensor([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])  # as `rot90` does
# Each image asks as it is and as it would look cropped, both ways round, and then turned by right angles.
VIEWS = torch.cat([_UPRIGHT @ _TURN.matrix_power(turns) for turns in range(4)])
UPRIGHT_VIEWS = len(_UPRIGHT)


def outlines(thumbnails: np.ndarray) -> Tensor:
    """(images, upright views, features): unit vectors of broad shapes and colours; the border counts least."""
    taper = torch.hann_window(_SIDE + 2, periodic=False)[1:-1].sqrt()
    described = torch.empty(len(thumbnails), UPRIGHT_VIEWS, 3 * _SIDE**2, dtype=torch.float16)
    for start in range(0, len(thumbnails), _CHUNK):
        images = to_images(torch.tensor(thumbnails[start : start + _CHUNK])).contiguous()
        images = images - images.mean((1, 2, 3), keepdim=True)
        images = blurred(images, 2 * _SIDE, 0.95) - 0.9 * blurred(images, 2 * _SIDE, 2.7)
        for number, view in enumerate(_UPRIGHT):
            seen = warped(images, view.expand(len(images), 3, 3), _SIDE) * taper * taper[:, None]
            described[start : start + _CHUNK, number] = F.normalize(seen.flatten(1))
    return described


def outline_in(described: Tensor, view: int) -> Tensor:
    """(images, features) in one of `VIEWS`, given `outlines`."""
    turns, upright = divmod(view, UPRIGHT_VIEWS)
    return described[:, upright].float().view(-1, 3, _SIDE, _SIDE).rot90(turns, (2, 3)).flatten(1)


def nearest(described: Tensor, asked_views: int) -> tuple[Tensor, ...]:
    """Likely matches in the first so many views, given `outlines`: image, match, view and likeness."""
    count, plain = len(described), described[:, 0].float()
    centres = _cell_centres(plain)
    members = _by_cell(_closest_cells(plain, centres, 1), len(centres))
    likeness, others, views = (
        torch.full((count, NEIGHBOURS), -1, dtype=kind) for kind in (torch.float32, torch.int64, torch.int64)
    )
    for view in range(asked_views):
        queries = outline_in(described, view)
        askers = _by_cell(_closest_cells(queries, centres, _CELLS_TRIED), len(centres))
        for inside, asking in zip(members, askers, strict=True):
            for rows in asking.split(_CHUNK) if len(inside) and len(asking) else ():
                best = (queries[rows] @ plain[inside].T).topk(min(NEIGHBOURS + 1, len(inside)))
                scores = torch.cat([likeness[rows], best.values], 1)
                nearest = torch.cat([others[rows], inside[best.indices]], 1)
                seen_as = torch.cat([views[rows], torch.full_like(best.indices, view)], 1)
                # Of two views that find one image, the better stays.
                beaten = (
                    (nearest[:, :, None] == nearest[:, None]) & (scores[:, :, None] < scores[:, None])
                ).any(2)
                likeness[rows], kept = scores.masked_fill(beaten | (nearest == rows[:, None]), -1).topk(
                    NEIGHBOURS
                )
                others[rows], views[rows] = nearest.gather(1, kept), seen_as.gather(1, kept)
    real = likeness > 0
    return real.nonzero()[:, 0], others[real], views[real], likeness[real]


def _cell_centres(points: Tensor) -> Tensor:
    """A few rounds of k-means on a sample."""
    cells = 1 if len(points) <= _SEARCHED_WHOLE else len(points) // _PER_CELL
    sample = points[torch.randperm(len(points), generator=torch.Generator().manual_seed(0))[: 40 * cells]]
    centres = sample[:cells]
    for _ in range(5):
        centres = F.normalize(centres.index_add(0, _closest_cells(sample, centres, 1)[:, 0], sample))
    return centres


def _closest_cells(points: Tensor, centres: Tensor, count: int) -> Tensor:
    return torch.cat(
        [(part @ centres.T).topk(min(count, len(centres))).indices for part in points.split(_CHUNK)]
    )


def _by_cell(cells: Tensor, count: int) -> tuple[Tensor, ...]:
    """The rows that name each cell."""
    flat = cells.flatten()
    return (flat.argsort(stable=True) // cells.shape[1]).split(flat.bincount(minlength=count).tolist())
