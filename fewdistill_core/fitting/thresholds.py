"""The score above which a part is rejected, from the scores of held-out images."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

from torch import Tensor

from fewdistill_core.verdict import Reason

_FAR = 1.75  # times the normal quantile of the rate; real good parts have longer tails than a bell curve
_MOST_HIDDEN = 0.1  # of the good images, that may be taken for defects


class Threshold(NamedTuple):
    value: float
    reasons: list[Reason]


@dataclass(frozen=True)
class Goal:
    false_alarms: float | None = None
    catch: float | None = None

    @property
    def allowed(self) -> float:
        """The share of good parts that may be rejected or, with `catch`, of defects that may be missed."""
        return 1 - self.catch if self.catch else self.false_alarms or 0.05

    def threshold(self, good: Tensor, defects: Tensor) -> Threshold:
        """A new image passes the k-th highest of n held-out scores with a chance of k in n + 1."""
        scores = (-defects if self.catch else good).sort(descending=True).values
        rank = math.floor((len(scores) + 1) * self.allowed + 1e-9)
        value, reasons = scores[max(1, rank) - 1].item(), [self._too_few(len(scores))] * (not rank)
        if self.catch:
            return Threshold(-value - 1e-4, reasons)
        limit = max(self.farthest(good), scores[int(_MOST_HIDDEN * len(scores))].item())
        limit = max(limit, defects.quantile(0.25).item()) if len(defects) else limit  # they would score alike
        if value > limit:
            hidden = int((good > limit).sum())
            finding = (
                f"{hidden} of the {len(good)} good training images score far above the others, so the "
                "threshold "
                f"takes them for defects. If they are good, about {hidden / len(good):.0%} of good parts will "
                "be rejected."
            )
            reasons.append(Reason("usable", finding, "Look at them with `fewdistill audit`."))
        return Threshold(min(value, limit), reasons)

    def farthest(self, good: Tensor) -> float:
        """Beyond this, an image among the good ones is likelier a defect."""
        centre, spread = centre_and_spread(good)
        return centre + _FAR * NormalDist().inv_cdf(1 - min(self.allowed, 0.05)) * spread

    def _too_few(self, images: int) -> Reason:
        kind, asked = (
            ("defective", f"a catch of {100 * self.catch:g}%")
            if self.catch
            else ("good", f"{100 * self.allowed:g}% false alarms")
        )
        return Reason(
            "doubtful",
            f"{images} {kind} images are too few for {asked}. Expect about one {kind} part in {images + 1} to "
            "be misjudged.",
            f"That rate needs {math.ceil(1 / self.allowed - 1e-9) - 1:,} or more.",
        )


def centre_and_spread(scores: Tensor) -> tuple[float, float]:
    """A median and a deviation, which a few wild scores do not move."""
    low, centre, high = scores.quantile(scores.new_tensor([0.1, 0.5, 0.85])).tolist()
    return centre, max((high - low) / 2.318, 1e-3)
