"""Fitting a head on patches from images' labels alone, without masks.

An image's cues are its scores: its peak anomaly, its peak similarity to each class, and a probe's logits.
A `MemoryHead` adds two for the whole picture. The usual images are those that count as normal.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fewdistill_core.fitting.examples import Examples
from fewdistill_core.fitting.folds import folds_of
from fewdistill_core.fitting.probe import fit_probe
from fewdistill_core.fitting.thresholds import centre_and_spread
from fewdistill_core.networks.memory_head import REMEMBERED, WHOLE_CUES, MemoryHead
from fewdistill_core.networks.patches import EXEMPLARS, Patches, PatchHead, peak

_SHRINKAGE = 0.05  # of the mean eigenvalue, added to each
_TELLING_SHARE = 0.005  # of an image's places, that are taken for its evidence
_ROUNDS = 3  # of finding those places again
_FOLDS, _FEWER_FOLDS, _MANY_VALUES = 10, 5, 10**7
_SUSPECT, _MOST_SUSPECTS = 3.5, 0.15  # deviations above the usual images, and the share that may be so
_CHUNK = 16  # images
_POOL, _PROJECTED = 20_000, 64  # patches among which the memory is chosen, and their width for that
# Beyond the usual looks, in the order of `look_of`: how much brighter, tinted or flatter a picture may be.
_MARGINS = torch.tensor([1.3, 1.08, 1.08, 2, 2.5]).log()


class Cues(NamedTuple):
    """The training images' out-of-fold cues."""

    held_out: Tensor  # each image's, from a fit without its group
    drifted: Tensor  # the same for any copies of the usual images
    usual: Tensor  # the features of the usual images


@torch.no_grad()
def fit_cues(
    head: PatchHead, patches: Patches, examples: Examples, is_usual: Tensor, copies: Patches | None = None
) -> Cues:
    """Set the head's cues, and return the images' own.

    What is normal is fitted to the `is_usual` images, and the classes' directions to the rest. Where all are
    usual, a plain head uses all for both. `copies` holds one drifted version of each image.
    """
    count, classes, groups = len(is_usual), examples.classes, examples.groups
    has_evidence = is_usual if is_usual.all() and not isinstance(head, MemoryHead) else ~is_usual
    if isinstance(head, MemoryHead):
        is_usual = is_usual & ~_suspects(head, patches.features, is_usual)
    every = Patches.joined([patches, copies]) if copies else patches
    originals = torch.arange(len(every.look)) % count
    folds = folds_of(classes, groups, _FOLDS if every.features.numel() < _MANY_VALUES else _FEWER_FOLDS)

    def fit_without(withheld: Tensor) -> None:
        usual, evidence = (is_usual & ~withheld)[originals], (has_evidence & ~withheld)[originals]
        views = len(originals) // count
        _fit_maps(head, every.features[usual], every.features[evidence], classes[originals][evidence], views)
        if isinstance(head, MemoryHead):
            _fit_whitening(head.whiten_mean, _means(every.features[usual])[..., None, None])
            _fit_band(head, every.look[usual])

    cues = torch.zeros(len(originals), head.linear.in_features)
    distances = torch.zeros(len(originals), *head.level.shape[1:])
    for answered, withheld in folds:
        fit_without(withheld)
        parts = (every.at(rows) for rows in answered[originals].nonzero()[:, 0].split(_CHUNK))
        cues[answered[originals]] = torch.cat(
            [head.cues(Patches(part.features.float(), part.look)) for part in parts]
        )
        if isinstance(head, MemoryHead):
            distances[answered[originals]] = head.distances(
                _residuals(head, every.features[answered[originals]])
            )
    fit_without(torch.zeros_like(is_usual))
    if isinstance(head, MemoryHead):
        # A remembered patch is at distance zero, so each place's level comes from out-of-fold distances.
        for answered, withheld in folds:
            _fit_levels(head, distances[(is_usual & ~withheld)[originals]])
            cues[answered[originals], :1] = peak(
                (distances[answered[originals]] - head.level) / head.spread[:, :1]
            )
        _fit_levels(head, distances[is_usual[originals]])
    probed = _fit_probe(head, _means(every.features), classes[originals], groups[originals])
    cues[:, 1 + head.outputs : 1 + 2 * head.outputs] = probed
    return Cues(cues[:count], cues[count:][is_usual[originals[count:]]], patches.features[is_usual])


def _suspects(head: PatchHead, features: Tensor, is_usual: Tensor) -> Tensor:
    """Flag usual images that are outliers under one Gaussian. Remembered, they would hide similar defects."""
    _fit_whitening(head.whiten, features[is_usual])
    scores = peak(PatchHead.distances(head, _fit_position_means(head, features[is_usual], 1)))[:, 0]
    centre, spread = centre_and_spread(scores)
    is_suspect = torch.zeros_like(is_usual)
    is_suspect[is_usual] = scores > max(centre + _SUSPECT * spread, scores.quantile(1 - _MOST_SUSPECTS).item())
    return is_suspect


@torch.no_grad()
def standardise_anomaly(head: MemoryHead, cues: Cues, is_usual: Tensor) -> None:
    """Put the head's two distances, and those cues, in units of the usual images'."""
    centre, spread = centre_and_spread(cues.held_out[is_usual, 0])
    usual_distance = cues.held_out[is_usual, -WHOLE_CUES].median()
    head.level += centre * head.spread[:, :1]
    head.spread[:, :1] *= spread
    for parameter in head.whiten_mean.parameters():
        parameter.div_(usual_distance)
    for rows in (cues.held_out, cues.drifted):
        rows[:, 0] = (rows[:, 0] - centre) / spread
        rows[:, -WHOLE_CUES] /= usual_distance


def _fit_maps(head: PatchHead, usual: Tensor, examples: Tensor, classes: Tensor, views: int) -> None:
    _fit_whitening(head.whiten, usual)
    residuals = _fit_position_means(head, usual, views)
    if isinstance(head, MemoryHead):
        _remember(head.nearness, residuals)
    _fit_levels(head, head.distances(residuals[::views]))
    directions = head.directions.weight.zero_().view(head.outputs, EXEMPLARS, -1)
    for number in classes.unique().tolist():
        evidence = _residuals(head, examples[classes == number])
        anomaly = (head.distances(evidence) - head.level) / head.spread[:, :1]
        directions[number] = _class_directions(evidence, anomaly, residuals)
    head.spread[:, 1:] = _spread(head.directions(residuals))


def _remember(nearness: nn.Conv2d, residuals: Tensor) -> None:
    """Choose patches that leave no usual one far away, by farthest-point sampling as PatchCore does."""
    random, rows = torch.Generator().manual_seed(0), residuals.movedim(1, 3).flatten(0, 2)
    rows = rows[torch.randperm(len(rows), generator=random)[:_POOL]]
    points = rows @ torch.randn(rows.shape[1], _PROJECTED, generator=random)
    lengths, chosen = points.square().sum(1), []
    gaps = lengths.clone()
    for _ in range(REMEMBERED):
        chosen.append(farthest := int(gaps.argmax()))
        gaps = torch.minimum(gaps, torch.addmv(lengths, points, points[farthest], alpha=-2) + lengths[farthest])
    memory = rows[chosen]
    nearness.load_state_dict({"weight": 2 * memory[..., None, None], "bias": -memory.square().sum(1)})


def _fit_band(head: MemoryHead, looks: Tensor) -> None:
    """Set the usual looks. A few odd frames among them widen nothing."""
    low, high = looks.quantile(looks.new_tensor([0.05, 0.95]), 0)
    head.band_centre.copy_((low + high) / 2)
    head.band_reach.copy_((high - low) / 2)
    head.band_margin.copy_(_MARGINS + (high - low) / 2)


def _fit_levels(head: PatchHead, distances: Tensor) -> None:
    head.level.copy_(distances.mean(0))
    head.spread[:, :1] = _spread(distances)


def _fit_whitening(whiten: nn.Conv2d, usual: Tensor) -> None:
    """One Gaussian serves all places, as a few images are too few for one at each."""
    mean = usual.mean((0, 2, 3), dtype=torch.float32)
    rows = (part.movedim(1, 3).flatten(0, 2).float() - mean for part in usual.split(_CHUNK))
    covariance = torch.stack([part.T @ part for part in rows]).sum(0).double() / usual[:, 0].numel()
    deviations = (covariance.diag() + 1e-4 * covariance.diag().mean() + 1e-12).sqrt()
    values, vectors = torch.linalg.eigh(covariance / deviations / deviations[:, None])
    weight = (vectors / (values + _SHRINKAGE).sqrt() / deviations[:, None]).T.float()
    whiten.load_state_dict({"weight": weight[..., None, None], "bias": -weight @ mean})


def _fit_position_means(head: PatchHead, usual: Tensor, views: int) -> Tensor:
    """Fit each place's mean, and return the leave-one-out residuals. An image's `views` count once.

    A place's mean counts as far as places differ by more than chance: wholly under a fixed camera, and hardly
    at all on a texture.
    """
    head.usual.zero_()
    whitened, others = _residuals(head, usual), max(1, len(usual) // views - 1)
    variance, mean = torch.var_mean(whitened, 0, correction=0)
    chance, between = variance.mean((1, 2), True) / others, mean.var((1, 2), False, True)
    share = (1 - chance / between.clamp(min=1e-9)).clamp(0, 1)
    head.usual.copy_(share * mean)
    return whitened.mul_(1 + share / others).sub_(share * mean * (1 + 1 / others))


def _spread(maps: Tensor) -> Tensor:
    """Each place's, with the whole picture's added so that a quiet background raises no alarm."""
    variance = maps.var(0, False, True)
    return (
        F.avg_pool2d(variance, 3, 1, 1, count_include_pad=False) + variance.mean((2, 3), True) + 1e-8
    ).sqrt()


def _class_directions(evidence: Tensor, anomaly: Tensor, usual: Tensor) -> Tensor:
    """Return unit directions for one class, by clustering the mean of each image's telling patches.

    Those are first its most anomalous ones, and then also those most like the other images'.
    """
    count, scores = max(1, round(_TELLING_SHARE * anomaly[0].numel())), anomaly
    for _ in range(_ROUNDS):
        places = scores.flatten(2).topk(count).indices.expand(-1, evidence.shape[1], -1)
        telling = evidence.flatten(2).gather(2, places).mean(2)
        shared = F.normalize(telling.mean(0, keepdim=True))[..., None, None]
        scores = anomaly + F.conv2d(evidence, shared) / _spread(F.conv2d(usual, shared))
    telling = F.normalize(telling)
    seeds = telling[torch.arange(EXEMPLARS) % len(telling)]
    clusters = F.normalize(seeds.index_add(0, (telling @ seeds.T).argmax(1), telling))
    return F.normalize(clusters + shared.flatten(1))


def _fit_probe(head: PatchHead, means: Tensor, classes: Tensor, groups: Tensor) -> Tensor:
    """For what changes a whole picture. It returns the held-out logits."""
    present, labels = classes.unique(return_inverse=True)
    weight, bias, held_out = (
        head.probe.weight.zero_(),
        head.probe.bias.zero_(),
        torch.zeros(len(means), head.outputs),
    )
    if len(present) > 1:
        probe, held_out[:, present] = fit_probe(means, labels, len(present), groups=groups)
        weight.T[:, present], bias[present] = probe.folded()
    return held_out


def _means(features: Tensor) -> Tensor:
    return torch.cat([part.float().mean((2, 3)) for part in features.split(_CHUNK)])


def _residuals(head: PatchHead, patches: Tensor) -> Tensor:
    return torch.cat([head.residuals(part.float()) for part in patches.split(_CHUNK)])
