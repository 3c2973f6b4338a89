"""A probe: a linear map of a frozen network's vectors, fitted to the labelled images in closed form."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import accumulate
from operator import itemgetter
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fewdistill_core.features.extraction import Features
from fewdistill_core.fitting.calibration import calibrating_factors, class_balance, likeliest, spread
from fewdistill_core.fitting.discriminant import discriminant
from fewdistill_core.fitting.folds import fit_to_calibrate, folds_of, groups_per_class
from fewdistill_core.fitting.ridge import Ridge

_RIDGES = torch.logspace(-3, 2, 21).tolist()  # per embedding dimension
_MANY_CLASSES = 30
_FOLDS = 50
_SHALLOW, _DEEP = 0.03, 0.5  # a discriminant's shrinkage
_MUTED = 1e12  # the deviation of a column that is not read
_EVEN = 0.1  # the deviation of classes' log sizes below which they count as equally large
# Where held-out images cannot choose: the penalty, the training logits' spread, and the weight of log rarity.
_USUAL_RIDGE, _USUAL_SPREAD, _USUAL_LIFT = 1.0, 2.5, 0.75
_AMPLE = 20  # images, beyond which a class's lead over a class of one hardly grows


@dataclass(frozen=True)
class Probe:
    """A linear classifier on the standardised embeddings of the deepest few depths."""

    mean: Tensor
    std: Tensor
    weight: Tensor  # (D, classes)
    bias: Tensor
    depths: int

    def standardised(self, embeddings: Tensor) -> Tensor:
        """The columns of those depths."""
        return (embeddings[:, -len(self.mean) :] - self.mean) / self.std

    def __call__(self, embeddings: Tensor) -> Tensor:
        with torch.autocast(embeddings.device.type, enabled=False):
            return self.standardised(embeddings) @ self.weight + self.bias

    def folded(self) -> tuple[Tensor, Tensor]:
        """The weight and the bias that give its logits from those columns as they come."""
        weight = self.weight / self.std[:, None]
        return weight, self.bias - self.mean @ weight

    def to(self, device: torch.device) -> "Probe":
        mean, std, weight, bias = (part.to(device) for part in (self.mean, self.std, self.weight, self.bias))
        return Probe(mean, std, weight, bias, self.depths)


class FittedProbe(NamedTuple):
    """A linear probe, with its out-of-fold logits."""

    probe: Probe
    held_out: Tensor  # each image's logits from a fit that leaves it and its group out

    def scaled(self, scale: float | Tensor, offset: Tensor) -> "FittedProbe":
        probe = replace(self.probe, weight=scale * self.probe.weight, bias=scale * self.probe.bias + offset)
        return FittedProbe(probe, scale * self.held_out + offset)

    def at_usual_scale(self, embeddings: Tensor, offset: Tensor) -> "FittedProbe":
        """Scale it by the embeddings that it was fitted to, for want of held-out evidence."""
        return self.scaled(_USUAL_SPREAD / spread(self.probe(embeddings.float())), offset)

    def tensors(self) -> dict[str, Tensor]:
        return {**vars(self.probe), "depths": torch.tensor(self.probe.depths), "held_out": self.held_out}

    @classmethod
    def blank(cls, width: int, images: int, classes: int) -> "FittedProbe":
        probe = Probe(
            torch.zeros(width), torch.ones(width), torch.zeros(width, classes), torch.zeros(classes), 1
        )
        return cls(probe, torch.zeros(images, classes))

    @classmethod
    def from_tensors(cls, saved: Mapping[str, Tensor]) -> "FittedProbe":
        probe = Probe(saved["mean"], saved["std"], saved["weight"], saved["bias"], int(saved["depths"]))
        return cls(probe, saved["held_out"])


def ridge_probes(
    features: Features,
    targets: Tensor,
    classes: Tensor,
    groups: Tensor,
    counts: Tensor | None,
    depths: int | None,
) -> Iterator[FittedProbe]:
    """Regressions of (images, outputs) targets on the last `depths` depths, or on each number of them.

    The deepest tells objects apart, and earlier ones textures. 0 stands for the first alone, as the
    others would drown a colour. Classes weigh the same, and a row `counts` times.
    Where no held-out image can choose among them, there is only the deepest.
    """
    has_evidence = fit_to_calibrate(classes, groups).any()
    depths = 1 if depths is None and not has_evidence else depths
    variance, mean = torch.var_mean(features.vectors.double(), 0, correction=0)
    floor = max(0.01, 1 / len(classes))  # a few images show each column's variance poorly
    std = torch.cat([(part + floor * part.mean() + 1e-12).sqrt() for part in variance.split(features.widths)])
    standardised, folds = (features.vectors - mean) / std, folds_of(classes, groups, _FOLDS)
    weights = class_balance(classes) * (1 if counts is None else counts / counts.double().mean())
    spans = {count: (width, width) for count, width in enumerate(accumulate(reversed(features.widths)), 1)}
    spans |= {0: (len(mean), features.widths[0])} if len(spans) > 1 else {}
    for count, (width, read) in spans.items():
        if depths in (None, count):
            ridge = Ridge(standardised[:, -width:][:, :read], targets.double(), weights)
            penalties = [share * read for share in _RIDGES]
            penalty = ridge.best_penalty(penalties, folds) if has_evidence else _USUAL_RIDGE * read
            (slopes, intercept), unread = ridge.fitted(penalty), (0, width - read)
            scales = mean[-width:].float(), F.pad(std[-width:][:read], unread, value=_MUTED).float()
            probe = Probe(*scales, F.pad(slopes.T, unread).T.float(), intercept.float(), count)
            yield FittedProbe(probe, ridge.held_out(penalty, folds).float())


def fit_probe(
    embeddings: Tensor,
    labels: Tensor,
    classes: int,
    widths: list[int] | None = None,
    groups: Tensor | None = None,
    counts: Tensor | None = None,
    only_depths: int | None = None,
) -> FittedProbe:
    """The best of those regressions as a calibrated classifier or, for many classes, a better discriminant.

    `labels` may be rows of probabilities.
    """
    features = Features(embeddings, widths or [embeddings.shape[1]])
    groups = torch.arange(len(labels)) if groups is None else groups
    targets = labels if labels.ndim == 2 else F.one_hot(labels, classes).float()
    hard_labels, sizes = likeliest(labels), targets.sum(0).clamp(min=1)
    judges, class_groups = fit_to_calibrate(hard_labels, groups), groups_per_class(hard_labels, groups, classes)
    # With more features than images, a fit passes through every image whatever it weighs, and still slights
    # small classes on new ones. A bias by rarity makes up for that.
    rarity = sizes.log().mean() - sizes.log()
    unjudged_rarity = _rarity_of_unjudged(sizes, class_groups)

    def calibrated(fitted: FittedProbe) -> tuple[float, FittedProbe]:
        terms = [fitted.held_out, rarity.expand_as(fitted.held_out)][: 1 + bool(rarity.std() > _EVEN)]
        (scale, *lift), loss = calibrating_factors([term[judges] for term in terms], labels[judges])
        offset = sum(lift) * rarity + max(0, _USUAL_LIFT - sum(lift)) * unjudged_rarity
        return loss, fitted.scaled(scale, offset)

    def as_discriminant(probe: Probe, shrinkage: float) -> FittedProbe:
        read = probe.standardised(embeddings)[:, probe.std < _MUTED / 2]
        slopes, intercept, held_out = discriminant(read, hard_labels, classes, groups, shrinkage)
        weight = F.pad(slopes, (0, 0, 0, len(probe.std) - len(slopes)))
        return FittedProbe(replace(probe, weight=weight, bias=intercept), held_out)

    regressions = ridge_probes(features, targets, hard_labels, groups, counts, only_depths)
    if not judges.any():
        return next(regressions).at_usual_scale(embeddings, _USUAL_LIFT * unjudged_rarity)
    can_discriminate = class_groups.max() > 2  # or a fold would leave no variance within any class
    # Where classes lie in a row, as stages of a colour do, a regression loses the middle ones.
    probes = (
        as_discriminant(fitted.probe, _SHALLOW) if can_discriminate and not fitted.probe.depths else fitted
        for fitted in regressions
    )
    best = min(map(calibrated, probes), key=itemgetter(0))
    if can_discriminate and classes >= _MANY_CLASSES and best[1].probe.depths:
        best = min(best, calibrated(as_discriminant(best[1].probe, _DEEP)), key=itemgetter(0))
    return best[1]


def _rarity_of_unjudged(sizes: Tensor, groups: Tensor) -> Tensor:
    """Return, for each class of one group, how much rarer it is than the smallest of the others, in logs.

    No held-out image speaks for such a class, so their evidence alone would never lift it.
    """
    smallest = min([_AMPLE, *sizes[groups > 1].tolist()])
    return (smallest / sizes).log().clamp(min=0) * (groups == 1)
